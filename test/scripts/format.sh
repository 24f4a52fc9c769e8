#!/bin/bash
# make format: lays out the C and Perl code.

source "$(dirname "$0")/packages.sh"

want clang-format command -v clang-format
want perltidy command -v perltidy
install_missing

cd "$checkout" || exit
sources '*.[ch]' | xargs clang-format -i
sources '*.p[lm]' | xargs perltidy -b -bext=/
