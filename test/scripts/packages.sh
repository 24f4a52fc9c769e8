# shellcheck shell=bash
# Finds PostgreSQL and the tools, and installs from Debian whatever is missing.

set -euo pipefail

# shellcheck disable=SC2034 # for the scripts that source this one
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
PG_CONFIG=${PG_CONFIG:-pg_config}
missing=()

die()
{
	printf '%s\n' "$@" >&2
	exit 1
}

extension_version()
{
	sed -n "s/^default_version = '\(.*\)'/\1/p" "$checkout/replicate.control"
}

checksum()
{
	cksum <<<"$*" | cut -d' ' -f1
}

default_work_dir()
{
	echo "/tmp/replicate-$EUID-$(checksum "$checkout")"
}

# copy_source FOLDER: copies the project, without what a build in the checkout has left.
copy_source()
{
	tar -C "$checkout" -c --exclude='*.o' --exclude='*.bc' --exclude=__pycache__ \
		Makefile replicate.control README.md CHANGELOG.md LICENSE src sql expected test docs |
		tar -C "$1" -x --no-same-owner
}

# sources PATTERN: the files of src/ and test/ with such a name, from the checkout.
sources()
{
	find src test -name "$1" | sort
}

as_root()
{
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# want PACKAGE COMMAND...: note the package as missing unless the command succeeds.
want()
{
	"${@:2}" &>/dev/null || missing+=("$1")
}

has_header()
{
	gcc -E -include "$1" - </dev/null
}

# has_pg_file OPTION [PATH]: is there such a file under what pg_config names?
has_pg_file()
{
	local base
	base=$("$PG_CONFIG" "$1") && [[ -e $base${2:+/$2} ]]
}

# The major version of PG_CONFIG, or else the one that Debian ships.
debian_major()
{
	"$PG_CONFIG" --version 2>/dev/null | grep -oP '^PostgreSQL \K\d+(?=.*(Debian|Ubuntu))' ||
		apt-cache depends postgresql | grep -m1 -oP 'Depends: postgresql-\K\d+'
}

want_postgres()
{
	[[ $PG_CONFIG == pg_config ]] || command -v "$PG_CONFIG" >/dev/null ||
		die "PG_CONFIG names \"$PG_CONFIG\", which is not a program."
	want gcc command -v gcc
	want libc6-dev has_header stdio.h
	want liblz4-dev has_header lz4.h
	# The server's own headers include these.
	want libkrb5-dev has_header gssapi/gssapi.h
	want libssl-dev has_header openssl/ssl.h
	want postgresql-MAJOR has_pg_file --bindir initdb
	want postgresql-server-dev-MAJOR has_pg_file --includedir-server postgres.h
	((EUID != 0)) || want postgresql-common id postgres
}

install_missing()
{
	local turn
	((${#missing[@]})) || return 0
	if ! command -v apt-get >/dev/null || { ((EUID != 0)) && ! command -v sudo >/dev/null; }; then
		die "Install these Debian packages, or their equivalents: ${missing[*]//-MAJOR/-<version>}"
	fi
	# apt fails if another run is using it.
	exec {turn}<"$checkout/Makefile"
	flock "$turn"
	as_root apt-get update -qq
	[[ ${missing[*]} != *MAJOR* ]] || missing=("${missing[@]//MAJOR/$(debian_major)}")
	echo "Installing ${missing[*]}"
	as_root env DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq -y --no-install-recommends "${missing[@]}" {turn}<&- >/dev/null
	exec {turn}<&-
	missing=()
	hash -r
}
