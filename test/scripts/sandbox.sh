# shellcheck shell=bash
# Builds the extension and installs it into a private copy of PostgreSQL.
#
#   PG_CONFIG      the installation to copy, which is only read
#   WORK_DIR       where everything goes; runs that share it take turns
#   REPLICATE_DEB  the full path of a Debian package to install instead of building
#
#   WORK_DIR/source  a copy of the checkout, which the servers' user may be unable to read
#   WORK_DIR/pg-*    objects and installation, one per PostgreSQL, kept for the next run
#   WORK_DIR/run     the servers' data and logs, kept until the next run

source "$(dirname "${BASH_SOURCE[0]}")/packages.sh"

# Servers refuse to run as root. They must not inherit the lock, which they might outlive.
as_server_user()
{
	local switch=()
	((EUID != 0)) || switch=(setpriv --reuid=postgres --regid=postgres --init-groups)
	"${switch[@]}" env HOME="$run" TMPDIR=/tmp "$@" {lock}>&-
}

claim_work_dir()
{
	work=$(realpath -m "${WORK_DIR:-$(default_work_dir)}")
	run=$work/run
	mkdir -p "$work"
	[[ -O $work ]] || die "$work belongs to another user: set WORK_DIR to a folder of your own."
	exec {lock}>"$work/lock"
	flock -n "$lock" || { echo "Waiting for another run in $work" && flock "$lock"; }

	rm -rf "$run" "$work/source"
	mkdir "$run" "$work/source"
	((EUID != 0)) || chown postgres: "$run"
	as_server_user test -w "$run" ||
		die "The user postgres cannot reach $work: set WORK_DIR to a folder that it can."

	copy_source "$work/source"
	chmod -R a+rX "$work/source"
}

# An interrupted test leaves its servers running.
stop_servers()
{
	local file
	find "$run" -name postmaster.pid | while read -r file; do
		as_server_user pg_ctl -s -D "${file%/*}" -m immediate stop || true
	done
}

# copy_postgres ROOT: copy the installation, with its paths, to below ROOT.
copy_postgres()
{
	local root=$1 prefix folder
	prefix=$(dirname "$("$PG_CONFIG" --bindir)")
	rm -rf "$root"
	if [[ -d $prefix/conda-meta ]]; then
		# conda writes the prefix into the programs, so a plain copy would use the original's files.
		micromamba create -q -y --always-copy -p "$root$prefix" --clone "$prefix"
	else
		"$PG_CONFIG" --bindir --pkglibdir --sharedir | while read -r folder; do
			mkdir -p "$root$folder"
			cp -RL "$folder/." "$root$folder"
		done
	fi
	[[ $("$root$prefix/bin/pg_config" --pkglibdir) == "$root"/* ]] ||
		die "The PostgreSQL in $prefix does not work from a copy: set PG_CONFIG to another."
	touch "$root/complete"
}

# install_copy PG_CONFIG: installs the extension into a private copy, and sets $bindir to that one's.
install_copy()
{
	local PG_CONFIG=$1 home

	home=$work/pg-$(checksum "$checkout" "$("$PG_CONFIG" --version --bindir --configure)")
	[[ -e $home/root/complete ]] || copy_postgres "$home/root"
	echo "Building for $("$PG_CONFIG" --version) in $work"
	mkdir -p "$home/build"
	make -s -j"$(nproc)" -C "$home/build" -f "$work/source/Makefile" install \
		PG_CONFIG="$PG_CONFIG" DESTDIR="$home/root"
	chmod -R a+rX "$home/root"
	bindir=$home/root$("$PG_CONFIG" --bindir)
}

# install_package FILE: the same, but the extension's files are those of a Debian package alone.
install_package()
{
	local root=$work/packaged

	copy_postgres "$root"
	find "$root" \( -name 'replicate.*' -o -name 'replicate--*' \) -delete
	echo "Unpacking ${1##*/} in $work"
	dpkg-deb --extract "$1" "$root"
	chmod -R a+rX "$root"
	bindir=$root$("$PG_CONFIG" --bindir)
}

# Leaves the private installation first on PATH, and $run as the current folder.
enter_sandbox()
{
	local name

	want_postgres
	install_missing
	PG_CONFIG=$(realpath -s "$(command -v "$PG_CONFIG")")
	umask 022
	claim_work_dir
	if [[ -n ${REPLICATE_DEB:-} ]]; then
		install_package "$REPLICATE_DEB"
	else
		install_copy "$PG_CONFIG"
	fi
	PATH=$bindir:$PATH

	# Nothing may lead a client to the user's own cluster, or depend on the user's locale.
	for name in $(compgen -e); do
		[[ $name != PG[A-Z]* ]] || unset "$name"
	done
	unset LANGUAGE "${!LC_@}"
	export LANG=C.UTF-8
	cd "$run" || exit
	trap stop_servers EXIT
}
