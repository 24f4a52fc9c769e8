#!/bin/bash
# make bench: runs a program of test/bench. Besides the variables of sandbox.sh:
#
#   ARGS  the program and its arguments; by default, race

source "$(dirname "$0")/sandbox.sh"

want python3 python3 -c 'import ctypes'
[[ ${ARGS:-} != mend* || $ARGS == *--no-comparator* ]] ||
	want postgresql-comparator command -v pg_comparator
enter_sandbox

cd "$checkout" || exit
# shellcheck disable=SC2086 # ARGS holds words and patterns
set -- ${ARGS:-race}
[[ -x test/bench/$1 ]] ||
	die "ARGS must begin with one of: $(find test/bench -type f -executable -printf '%f\n' | sort | xargs)"
python3 -B "test/bench/$1" "${@:2}"
