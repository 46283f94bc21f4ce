# shellcheck shell=bash
# Makes clean Debian roots, and runs commands in them.

work=$PWD/target/verify
mkdir -p "$work"

# Usage: in_root ROOT COMMAND...
in_root() {
  # shellcheck disable=SC2016
  unshare --mount sh -c 'mount -t proc proc "$1/proc" && mount --rbind /dev "$1/dev" && exec chroot "$@"' - "$1" \
    env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive "${@:2}"
}

# Prints a command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || {
    echo "$output" >&2
    return 1
  }
}

# Usage: cached_root NAME PACKAGE...
# Makes $work/NAME, a minimal Debian 12 with these packages, unless an earlier run has made it.
cached_root() {
  local root=$work/$1
  [[ -d $root ]] && return
  rm -rf "$root.partial"
  if [[ $1 == minimal ]]; then
    quietly unshare --mount debootstrap --variant=minbase bookworm "$root.partial"
    quietly in_root "$root.partial" apt-get update
  else
    cached_root minimal
    cp -a "$work/minimal" "$root.partial"
    quietly in_root "$root.partial" apt-get update
    quietly in_root "$root.partial" apt-get install -y --no-install-recommends "${@:2}"
  fi
  in_root "$root.partial" apt-get clean
  mv "$root.partial" "$root"
}

# Usage: copy_root FROM TO
# Copies a cached root, and puts the package and these scripts in its /verify.
copy_root() {
  rm -rf "${work:?}/$2"
  cp -a "$work/$1" "$work/$2"
  cp -r packaging/verify "$work/$2/verify"
  cp target/dist/*.deb "$work/$2/verify/hookhold.deb"
}

# Runs a command or an exported function in a network that has only a loopback interface.
on_loopback() {
  # shellcheck disable=SC2016
  unshare --net bash -euo pipefail -c 'ip link set lo up; "$@"' - "$@"
}
export -f in_root
