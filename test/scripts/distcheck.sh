#!/bin/bash
# make distcheck: builds a Debian package from the archive, which runs "make install" there, and
# runs the tests on the package's files. It takes WORK_DIR, TESTS and JOBS, as test.sh does.

source "$(dirname "$0")/archive.sh"

# The archive has all that a clone has, but for the settings of tools.
check_contents()
{
	git -C "$checkout" ls-files --error-unmatch Makefile &>/dev/null || return 0
	! git -C "$checkout" ls-files | grep -v '^\.' | grep -vxFf <(cd "$1" && find . -type f -printf '%P\n') ||
		die "The archive lacks these files."
}

# The required keys of version 1.0.0 of PGXN's specification, for which Debian has no validator.
check_meta()
{
	(cd "$1" && perl -MJSON::PP -0777 -ne '
		my $meta = decode_json($_);
		my $extension = $meta->{provides}{replicate};
		$meta->{$_} or die "no $_\n" for qw(name version abstract maintainer license meta-spec);
		/^\d+\.\d+\.\d+$/ or die "bad version $_\n" for $meta->{version}, $extension->{version};
		-f or die "no file $_\n" for @$extension{qw(file docfile)};' META.json) ||
		die "META.json is not valid."
}

want_debian_tools
install_missing
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

make_debs "$scratch" >"$scratch/build.log" 2>&1 &
wait $! || die "$(tail -n 20 "$scratch/build.log")"
tar -C "$scratch" -xf "$scratch/$release.tar.gz"
check_contents "$scratch/$release"
check_meta "$scratch/$release"

package=("$scratch/postgresql-$(debian_major)-replicate"_*.deb)
REPLICATE_DEB=${package[0]} make -s -C "$scratch/$release" test PG_CONFIG="$PG_CONFIG" \
	WORK_DIR="${WORK_DIR:-$(default_work_dir)}" TESTS="${TESTS:-test/t/012_shop.pl}"
