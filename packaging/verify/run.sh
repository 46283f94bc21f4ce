#!/usr/bin/env bash
# Installs and runs what the project ships, each in a clean Debian root.
#
# Usage: packaging/verify/run.sh [deb] [systemd] [image] [cargo-install]    (default: all four)
# Run it as root on x86-64 Debian, after packaging/build.sh. It installs debootstrap, buildah and iproute2 if they
# are missing, and keeps its files in target/verify.
set -euo pipefail
cd "$(dirname "$0")/../.."

checks=("$@")
((${#checks[@]})) || checks=(deb systemd image cargo-install)
for check in "${checks[@]}"; do
  if [[ ! $check =~ ^(deb|systemd|image|cargo-install)$ ]]; then
    echo "usage: $0 [deb] [systemd] [image] [cargo-install]" >&2
    exit 2
  fi
done
if ((EUID != 0)) || [[ ! -x target/dist/hookhold ]]; then
  echo "run packaging/build.sh first, and then run this as root" >&2
  exit 2
fi

missing=()
for pair in buildah:buildah debootstrap:debootstrap ip:iproute2 mke2fs:e2fsprogs; do
  command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
if ((${#missing[@]})); then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
fi

for check in "${checks[@]}"; do
  printf '\n== %s\n' "$check"
  # In private namespaces, no mount and no process outlives its check.
  unshare --mount --pid --fork --kill-child --mount-proc bash "packaging/verify/$check.sh"
done
printf '\nPassed: %s\n' "${checks[*]}"
