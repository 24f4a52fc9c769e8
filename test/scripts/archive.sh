# shellcheck shell=bash
# Makes the source archive, and Debian packages from that.
#
#   DIST_DIR  where they go; by default, the current folder

source "$(dirname "${BASH_SOURCE[0]}")/packages.sh"

release=replicate-$(extension_version)

fill_in()
{
	sed -i -e "s/@VERSION@/$(extension_version)/" \
		-e "s/@DATE@/$(date -uR -d "@${SOURCE_DATE_EPOCH:-$EPOCHSECONDS}")/" "$@"
}

# make_archive FOLDER: leaves FOLDER/$release.tar.gz. PGXN wants META.json at its top.
make_archive()
(
	stage=$(mktemp -d)
	trap 'rm -rf "$stage"' EXIT
	mkdir "$stage/$release"
	copy_source "$stage/$release"
	cp "$checkout/src/package/META.json" "$stage/$release"
	fill_in "$stage/$release/META.json"
	tar -C "$stage" -c --sort=name --owner=0 --group=0 --numeric-owner --mode=a+rX,go-w \
		${SOURCE_DATE_EPOCH:+--mtime="@$SOURCE_DATE_EPOCH"} "$release" |
		gzip -n >"$1/$release.tar.gz"
)

want_debian_tools()
{
	want_postgres
	want build-essential dpkg -s build-essential
	want debhelper command -v dh
	want postgresql-server-dev-all dpkg -s postgresql-server-dev-all
}

# make_debs FOLDER: leaves there the archive, and a package for each PostgreSQL that the system supports.
make_debs()
(
	folder=$(realpath "$1")
	make_archive "$folder"
	stage=$(mktemp -d)
	trap 'rm -rf "$stage"' EXIT
	tar -C "$stage" -xf "$folder/$release.tar.gz"
	cd "$stage/$release" || exit
	cp -R src/package/debian .
	fill_in debian/changelog
	cp LICENSE debian/copyright
	cp debian/control.in debian/control
	pg_buildext updatecontrol >/dev/null
	MAKEFLAGS="-s -j$(nproc)" dpkg-buildpackage --build=binary --no-sign
	cp ../*.deb "$folder"
)
