#!/usr/bin/env bash
# Installs those of the named Debian packages that are missing. On other systems it only names them.
set -euo pipefail

if ! command -v apt-get >/dev/null; then
  echo "Assuming that this system has its equivalents of: $*"
  exit 0
fi

# apt fails if it is already running, so calls of this script take turns.
exec 9<"$0"
flock 9

missing=()
for package in "$@"; do
  dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

as_root=()
[ "$(id -u)" -eq 0 ] || as_root=(sudo)
echo "Installing ${missing[*]}"
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
