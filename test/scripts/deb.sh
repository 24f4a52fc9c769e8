#!/bin/bash
# make deb: makes Debian packages. It takes the variable of archive.sh.

source "$(dirname "$0")/archive.sh"

want_debian_tools
install_missing
mkdir -p "${DIST_DIR:=.}"
make_debs "$DIST_DIR"
