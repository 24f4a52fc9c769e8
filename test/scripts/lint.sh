#!/bin/bash
# make lint: runs every linter, and compiles with warnings as errors.

source "$(dirname "$0")/packages.sh"

want_postgres
want clang-format command -v clang-format
want clang-tidy command -v clang-tidy
want libperl-critic-perl command -v perlcritic
want shellcheck command -v shellcheck
want flake8 command -v flake8
install_missing

failed=()

check()
{
	echo "$1"
	"$@" || failed+=("$1")
}

# With assertions on, so that what they state is checked and used.
clang_tidy()
{
	printf '%s\n' src/*.c src/*/*.c | xargs -P "$(nproc)" -I{} clang-tidy --quiet {} -- \
		-D_GNU_SOURCE -DUSE_ASSERT_CHECKING -Isrc -isystem "$("$PG_CONFIG" --includedir-server)" \
		-isystem "$("$PG_CONFIG" --includedir)" 2> >(grep -v 'warnings\? generated' >&2)
}

# From a copy, because make would take the objects of a build in the checkout as up to date.
compile()
{
	cp -R Makefile replicate.control src "$scratch"
	make -s -B -j"$(nproc)" -C "$scratch" all PG_CONFIG="$PG_CONFIG" COPT=-Werror with_llvm=no
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$checkout" || exit

check clang-format --dry-run --Werror src/*.[ch] src/*/*.[ch]
check clang_tidy
check compile
check perlcritic --quiet test/lib test/t
check shellcheck test/scripts/*.sh .ci/*
check flake8 test/bench/*

((${#failed[@]} == 0)) || die "Failed: ${failed[*]}"
