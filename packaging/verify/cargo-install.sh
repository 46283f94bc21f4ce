#!/usr/bin/env bash
# Installs the last commit from a git URL, and the working tree from its packaged crate. Each must run the demo
# with no source in sight. Both are debug builds, which share their dependencies with `cargo test`.
set -euo pipefail
source packaging/verify/assert.sh

scratch=$(mktemp -d)
checkout=$PWD
install=(cargo install --locked --debug --target-dir "$checkout/target")

expect "cargo installs from a git URL" "${install[@]}" --root "$scratch/git" --git "file://$checkout" hookhold
expect "cargo packages the crate" cargo package --locked --allow-dirty --no-verify --target-dir "$scratch"
mkdir "$scratch/source"
tar -xf "$scratch"/package/hookhold-*.crate -C "$scratch/source" --strip-components 1
expect "cargo installs the packaged crate" "${install[@]}" --root "$scratch/crate" --path "$scratch/source"

# run.sh gives this script its own mount namespace, so these mounts hide the sources only from it.
cd "$scratch"
for source in "$checkout" "${CARGO_HOME:-$HOME/.cargo}" "$scratch/source"; do
  mount -t tmpfs tmpfs "$source"
done
for origin in git crate; do
  expect "the binary from the $origin source runs the demo" prints 'lost 0' "$origin/bin/hookhold" demo
done
umount "$scratch/source"
rm -rf "$scratch"
