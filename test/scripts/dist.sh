#!/bin/bash
# make dist: makes the source archive. It takes the variable of archive.sh.

source "$(dirname "$0")/archive.sh"

mkdir -p "${DIST_DIR:=.}"
make_archive "$DIST_DIR"
echo "$DIST_DIR/$release.tar.gz"
