#!/bin/bash
# make test: runs the pg_regress and TAP tests. Besides the variables of sandbox.sh:
#
#   TESTS           files of sql/ and test/t/; by default, all of them
#   JOBS            TAP tests to run at once; by default, 2
#   REPLICATE_SEED  the seed of the randomized tests; each logs the one it used
#   REPLICATE_OTHER_PG_CONFIG
#                   another major version, for the tests across versions

source "$(dirname "$0")/sandbox.sh"

# Some builds lack PostgreSQL's Perl modules; Debian's drive every supported version.
tap_modules()
{
	local folder
	for folder in "$(dirname "$("$PG_CONFIG" --pgxs)")"/../test/perl \
		/usr/lib/postgresql/*/lib/pgxs/src/test/perl; do
		[[ -e $folder/PostgreSQL/Test/Cluster.pm ]] && echo "$folder" && return
	done
	return 1
}

run_regress()
{
	as_server_user "$PG_REGRESS" --bindir= --inputdir="$work/source" --outputdir="$run/regress" \
		--temp-instance="$run/regress/instance" --temp-config="$work/source/test/publisher.conf" \
		--encoding=UTF8 --no-locale --load-extension=replicate "$@" && return
	head -n 200 "$run/regress/regression.diffs" || true
	echo "Output and logs of pg_regress: $run/regress" >&2
	return 1
}

# Gives the private installation a version to update to and from.
install_next_version()
{
	local folder version
	folder=$("$bindir/pg_config" --sharedir)/extension
	version=$(extension_version)
	install -m 644 "$work/source/test/upgrade/to_next.sql" "$folder/replicate--$version--next.sql"
	install -m 644 "$work/source/test/upgrade/from_next.sql" "$folder/replicate--next--$version.sql"
}

longest_first()
{
	local name
	grep -v '^#' "$checkout/test/longest" | while read -r name; do
		printf '%s\n' "$@" | grep -Fx "test/t/$name.pl" || true
	done
	printf '%s\n' "$@" | grep -vwFf "$checkout/test/longest" || true
}

# The modules of PostgreSQL 15 take TESTDIR; later ones, the other two.
run_tap()
{
	(cd "$work/source" && as_server_user TESTDIR="$run" TESTDATADIR="$run/tmp_check" \
		TESTLOGDIR="$run/tmp_check/log" \
		prove -I "$(tap_modules)" -I test/lib --timer --jobs "${JOBS:-2}" "$@") && return
	echo "Logs of the TAP tests (regress_log_*) and their servers: $run/tmp_check/log" >&2
	return 1
}

cd "$checkout" || exit
regress=()
tap=()
for file in ${TESTS:-sql/*.sql test/t/*.pl}; do
	[[ -f $file ]] || die "There is no test \"$file\"."
	case $file in
		*.sql) regress+=("$(basename "$file" .sql)") ;;
		*.pl) tap+=("test/t/${file##*/}") ;;
		*) die "\"$file\" is not a test: name files of sql/ or test/t/." ;;
	esac
done
((${#regress[@]} + ${#tap[@]})) || die "TESTS names no test."
mapfile -t tap < <(longest_first "${tap[@]}" | grep .)

want perl command -v prove
want libipc-run-perl perl -MIPC::Run -e1
want postgresql-server-dev-MAJOR tap_modules
# Its service does not start, for want of a configuration file, which the package does not bring.
[[ ${tap[*]} != *_monitoring.pl* ]] ||
	want prometheus-sql-exporter command -v prometheus-sql-exporter
enter_sandbox
install_next_version
PG_REGRESS=$(dirname "$("$PG_CONFIG" --pgxs)")/../test/regress/pg_regress
export PG_REGRESS

# Unlike a subscriber, a distributor needs the extension.
if [[ -n ${REPLICATE_OTHER_PG_CONFIG:-} && ${tap[*]} == *_distributor_versions.pl* ]]; then
	install_copy "$REPLICATE_OTHER_PG_CONFIG"
	export REPLICATE_OTHER_INSTALL=${bindir%/*}
fi

status=0
((${#regress[@]} == 0)) || run_regress "${regress[@]}" || status=1
((${#tap[@]} == 0)) || run_tap "${tap[@]}" || status=1
exit $status
