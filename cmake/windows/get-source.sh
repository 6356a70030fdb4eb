#!/bin/sh
# Unpacks Debian's source of a package, with its patches, from the mirrors that apt is set up with.
# Usage: get-source.sh PACKAGE FOLDER
set -eu
mkdir -p "$(dirname "$2")"
work=$(mktemp -d "$(realpath "$2").XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/cache" "$work/package"

# The lists are its own, so that the system's settings stay as they are.
apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' 'Created-By: Packages' 'Component: main' |
  grep " $(. /etc/os-release && echo "$VERSION_CODENAME")\(-security\)\?$" | sort -u |
  sed 's|.*|deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] & main|' >"$work/sources.list"
private_apt() {
  apt-get -qq -o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts=- -o Dir::Cache="$work/cache" \
    -o Dir::State::lists="$work/lists" -o APT::Sandbox::User="$(id -un)" "$@"
}
private_apt update
(cd "$work/package" && private_apt source --only-source "$1" >/dev/null)
mv "$work"/package/*/ "$2"
