#!/usr/bin/env bash
# Builds both Dockerfiles with buildah, and relays an event between the two images with the Compose file's config.
#
# It needs no container engine and no registry: each base image is replaced by a Debian root of the same name.
# Set PREBUILT=1 to take the binary from target/dist, and skip the Dockerfile's build stage.
set -euo pipefail
source packaging/verify/roots.sh
source packaging/verify/assert.sh

export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker TMPDIR=$work/tmp
rm -rf "$work/containers"
mkdir -p "$TMPDIR" "$work/containers"
export CONTAINERS_STORAGE_CONF=$work/containers/storage.conf
printf '[storage]\ndriver = "vfs"\ngraphroot = "%s/graph"\nrunroot = "%s/run"\n' \
  "$work/containers" "$work/containers" >"$CONTAINERS_STORAGE_CONF"

# Usage: base_image DOCKERFILE REPOSITORY ROOT [OPTIONS OF buildah config]
base_image() {
  local container
  container=$(buildah from scratch)
  quietly buildah add "$container" "$work/$3" /
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "${@:4}" "$container"
  quietly buildah commit --rm "$container" "docker.io/library/$(grep -oP "^FROM \K$2:\S+" "$1")"
}

cached_root minimal
cached_root with-python python3-minimal libpython3-stdlib
base_image deploy/Dockerfile debian minimal
base_image deploy/app/Dockerfile python with-python
if [[ ${PREBUILT:-} ]]; then
  options=(--build-context "build=$PWD/target/dist")
else
  cached_root with-compiler gcc libc6-dev
  # The build stage uses this machine's Rust, and trusts the authorities that this machine trusts.
  install -D /etc/ssl/certs/ca-certificates.crt "$work/with-compiler/etc/ssl/certs/ca-certificates.crt"
  base_image deploy/Dockerfile rust with-compiler --env PATH=/opt/rust/bin:/usr/bin --env CARGO_HOME=/usr/local/cargo
  options=(--volume "$(rustc --print sysroot):/opt/rust:ro")
fi
expect "the relay's image builds" buildah build --pull-never "${options[@]}" -f deploy/Dockerfile -t hookhold .
expect "the app's image builds" buildah build --pull-never -t hookhold-example-app deploy/app
on_loopback bash packaging/verify/image-run.sh
rm -rf "$work/containers"
