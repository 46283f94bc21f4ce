#!/usr/bin/env bash
# Boots a minimal Debian in qemu, where systemd-in-guest.sh installs the package and exercises its unit.
# qemu runs from a root of its own, so that it cannot conflict with this machine's packages. It needs no KVM.
set -euo pipefail
source packaging/verify/roots.sh

cached_root qemu qemu-system-x86
if [[ ! -e $work/qemu/vmlinuz ]]; then
  # This kernel has its disk driver and ext4 built in, so it boots without an initramfs.
  # shellcheck disable=SC2016
  quietly in_root "$work/qemu" sh -ec '
    apt-get update
    apt-get download "$(apt-cache depends linux-image-cloud-amd64 | sed -n "s/.*Depends: //p")"
    dpkg-deb -x linux-image-*.deb /kernel
    mv /kernel/boot/vmlinuz-* /vmlinuz
    rm -r linux-image-*.deb /kernel'
fi

cached_root with-systemd systemd ca-certificates
copy_root with-systemd guest
cat >"$work/guest/etc/systemd/system/verify.service" <<'END'
[Unit]
After=hookhold.service
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
ExecStart=/bin/bash /verify/systemd-in-guest.sh
StandardOutput=file:/dev/ttyS1

[Install]
WantedBy=multi-user.target
END
quietly in_root "$work/guest" systemctl enable verify.service
quietly in_root "$work/guest" systemctl mask getty.target
rm -f "$work/qemu/disk" "$work/qemu/checks.log"
quietly mke2fs -t ext4 -d "$work/guest" "$work/qemu/disk" 2G

# The guest goes on with its second half after the second boot.
for boot in first second; do
  in_root "$work/qemu" timeout 900 qemu-system-x86_64 -nodefaults -display none -no-reboot -m 1G -nic none \
    -kernel /vmlinuz -append 'root=/dev/nvme0n1 rw init=/lib/systemd/systemd console=ttyS0 panic=-1 quiet' \
    -drive file=/disk,format=raw,if=none,id=disk -device nvme,drive=disk,serial=disk \
    -serial file:/console.log -serial file:/checks.log
  cat "$work/qemu/checks.log"
  if ! grep -q "^The $boot boot passed" "$work/qemu/checks.log"; then
    echo "The guest failed. Its console is in $work/qemu/console.log" >&2
    exit 1
  fi
done
