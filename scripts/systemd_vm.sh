#!/usr/bin/env bash
# Boot an emulated Debian, type the commands of docs/service.md into it, and check the services.
# It needs root, debootstrap and qemu-system-x86, and .venv must have the Python of this Debian.
set -euo pipefail
work=${1:?Give a folder for the machine.}
root=$work/root
packages=systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,sudo,procps,bubblewrap
packages+=,python3-venv,linux-image-amd64,curl,openssl
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
[ -e "$root/vmlinuz" ] || debootstrap --variant=minbase --include=$packages "$suite" "$root" "$mirror"

rm -rf "$root/opt/onnxd"
git checkout-index --all --prefix="$root/opt/onnxd/"
.venv/bin/python -m compileall -q "$root/opt/onnxd/daemon"
.venv/bin/python -c 'import onnx, sys; onnx.save(onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 18]> g (float[n] x) => (float[n] y) { y = Tanh(x) }"""
    ), sys.argv[1])' "$root/opt/net.onnx"
cat > "$root/etc/systemd/system/trial.service" <<'END'
[Unit]
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
ExecStart=bash -c 'bash /opt/onnxd/scripts/systemd_guest.sh 2>&1 | cat > /dev/ttyS1'
END
mkfs.ext4 -q -F -d "$root" "$work/disk" 4G

# Under -icount the guest's seconds are instructions, so that slow emulation misses no deadline.
site=$(realpath .venv/lib/*/site-packages)
kernel="root=/dev/vda rw console=ttyS0 mitigations=off systemd.wants=trial.service"
kernel+=" cryptomgr.notests systemd.mask=getty.target systemd.mask=systemd-udev-trigger.service"
timeout 30m qemu-system-x86_64 -m 4G -icount 0 -cpu max,-erms,-fsrm,-la57,-smap \
    -nic none -display none -no-reboot -drive "file=$work/disk,format=raw,if=virtio" \
    -kernel "$root/vmlinuz" -initrd "$root/initrd.img" -append "$kernel" \
    -virtfs "local,path=$site,mount_tag=site,security_model=none,readonly=on" \
    -serial "file:$work/console" -serial "file:$work/log"
cat "$work/log"
grep -q '^Every step passed' "$work/log"
