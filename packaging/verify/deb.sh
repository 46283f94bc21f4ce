#!/usr/bin/env bash
# Runs the static binary in a root that has no libraries, and installs the package in a minimal Debian.
set -euo pipefail
source packaging/verify/roots.sh
source packaging/verify/assert.sh

rm -rf "$work/empty"
mkdir -p "$work"/empty/{dev,tmp}
mknod "$work/empty/dev/random" c 1 8
mknod "$work/empty/dev/urandom" c 1 9
cp target/dist/hookhold "$work/empty/"
expect "the binary runs the demo with no libraries" \
  prints 'lost 0' on_loopback env TMPDIR=/tmp chroot "$work/empty" /hookhold demo

cached_root minimal
copy_root minimal deb
quietly in_root "$work/deb" apt-get update
expect "apt installs the package" in_root "$work/deb" apt-get install -y /verify/hookhold.deb
on_loopback in_root "$work/deb" bash /verify/deb-in-root.sh
