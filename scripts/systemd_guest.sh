# The half of systemd_vm.sh that runs inside the virtual machine.
set -eux
trap 'journalctl -n 40 --no-pager' ERR
retry() { for _ in $(seq 150); do "$@" && return; sleep 2; done; false; }
documented_commands() {  # The nth code block, without commands that need a network or never end.
    awk -v n="$1" '/^```/ { fence++; next } fence == 2 * n - 1' /opt/onnxd/docs/service.md |
        grep -v -e 'apt install' -e 'journalctl.* -fu'
}

# What `make install` would leave, from the host's packages.
python3 -m venv --without-pip /opt/onnxd/.venv
site=$(echo /opt/onnxd/.venv/lib/*/site-packages)
modprobe 9pnet_virtio
mount -t 9p -o ro,cache=loose,msize=500000 site "$site"
echo /opt/onnxd/daemon > /opt/editable.pth
mount --bind /opt/editable.pth "$site"/__editable__.onnxd*.pth
sed '1i #!/opt/onnxd/.venv/bin/python' /opt/onnxd/daemon/onnxd/__main__.py > /opt/onnxd/.venv/bin/onnxd
chmod +x /opt/onnxd/.venv/bin/onnxd
echo "127.0.0.1 $HOSTNAME" >> /etc/hosts
useradd --create-home --shell /bin/bash user
echo 'user ALL = (ALL) NOPASSWD: ALL' > /etc/sudoers.d/user

runuser -l user -c "set -e; $(documented_commands 1)"
cd /var/lib/onnxd
sed -i -e 's/"standard"/"quick"/' -e 's/^# .providers.cpu./[providers.cpu]/' /etc/onnxd/config.toml
systemctl reload onnxd
echo 'not a model' > /opt/broken.onnx
runuser -u user -- cp /opt/broken.onnx /opt/net.onnx inbox/
retry test -e outbox/net/latest/run.py
runuser -l user -c 'onnxd status' | grep succeeded

runuser -l user -c "set -e; $(documented_commands 3)" | grep '"net"'
predict() { curl -fsi localhost:8000/v1/models/net:predict -d '{"instances": [0, 100]}' "$@"; }
predict | grep -F '[0.0,1.0]'
sudo -u onnxd onnxd submit inbox/net.onnx --wait
serves_second_version() { predict | grep -i 'x-model-version: 2'; }
retry serves_second_version
server=$(systemctl show --value -p MainPID onnxd-serve)
test ! -e "/proc/$server/root/var/lib/onnxd/state/onnxd.db"
runuser -l user -c "set -e; $(documented_commands 4)"
if predict; then false; fi
predict -H "Authorization: Bearer $(sed -n 's/^ONNXD_API_KEY=//p' /etc/onnxd/serve.env)"
systemctl stop onnxd-serve
test "$(systemctl show --value -p Result onnxd-serve)" = success

sudo -u onnxd onnxd prune
if onnxd prune; then false; fi
journalctl -u onnxd -p warning | grep broken.onnx
echo 'mistake = 1' >> /etc/onnxd/config.toml
if systemctl reload onnxd; then false; fi
systemctl is-active onnxd
systemctl stop onnxd
test -z "$(find state outbox ! -user onnxd)"

runuser -l user -c 'mkdir onnxd && cp -r /opt/onnxd/{config.toml,systemd} onnxd && ln -s /opt/onnxd/.venv onnxd'
retry systemctl start "user@$(id -u user)"  # As a login would.
as_user="set -e; export XDG_RUNTIME_DIR=/run/user/$(id -u user); cd onnxd"
runuser -l user -c "$as_user; $(documented_commands 2)
    systemctl --user reload onnxd; cp /opt/broken.onnx inbox/"
retry test -e /home/user/onnxd/outbox/broken/failed-1.txt
echo 'Every step passed.'
