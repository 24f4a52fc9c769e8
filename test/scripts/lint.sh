#!/bin/bash
# make lint: runs every linter.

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

# Includes point one way, down this list.
includes()
{
	local folder above=(none)
	for folder in pull api worker sync conflict capture apply queue publisher remote catalog format; do
		! grep -nFf <(printf '#include "%s"\n' "${above[@]#src/}") "src/$folder"/*.[ch] || return
		above+=("src/$folder"/*.h)
	done
}

cd "$checkout" || exit

mapfile -t c_files < <(sources '*.[ch]')
check clang-format --dry-run --Werror "${c_files[@]}"
check includes
check clang_tidy
check perlcritic --quiet test
check shellcheck test/scripts/*.sh .ci/*
check flake8 test/bench/*

((${#failed[@]} == 0)) || die "Failed: ${failed[*]}"
