#!/usr/bin/env bash
# Exercises the packaged unit under systemd. It runs once in each of the guest's two boots.
set -euo pipefail
# shellcheck source=packaging/verify/assert.sh
source /verify/assert.sh
trap '(($? == 0)) || journalctl --no-pager --lines 30 --unit hookhold' EXIT
config=/etc/hookhold/hookhold.toml

property() {
  systemctl show --value --property "$1" hookhold
}

has_restarted_since() {
  [[ $(property MainPID) != "$1" ]] && systemctl is-active hookhold
}

first_boot() {
  expect "the guest has no kill program" test ! -e /bin/kill
  expect "the package installs" dpkg -i /verify/hookhold.deb
  expect "the relay answers as soon as it has been installed" hookhold status
  local pid
  pid=$(property MainPID)
  expect "it runs as the user hookhold" prints '^hookhold$' stat -c %U "/proc/$pid"
  expect "it acknowledges an event" send_event before-crash
  expect "it makes a backup inside its sandbox" hookhold backup /var/tmp/backup.db

  cp "$config" /var/tmp/valid.toml
  printf '[targets.added]\nkind = "pull"\n' >>"$config"
  expect "reload succeeds" systemctl reload hookhold
  expect "reload adds the new target" eventually prints added hookhold status
  echo 'mistake = true' >>"$config"
  expect "reload fails with an invalid config" fails systemctl reload hookhold
  expect "the same process is still running" test "$(property MainPID)" = "$pid"
  cp /var/tmp/valid.toml "$config"
  expect "it still acknowledges events" send_event after-reload

  echo 'mistake = true' >>"$config"
  expect "stop succeeds" systemctl stop hookhold
  expect "the relay exited cleanly" test "$(property Result) $(property ExecMainStatus)" = 'success 0'
  expect "start fails with an invalid config" fails systemctl start hookhold
  expect "systemd does not retry that" test "$(property ActiveState)" = failed
  expect "the journal names the mistake" eventually prints mistake journalctl "_PID=$(property ExecMainPID)"
  sed 's/^\[store\]/admin.listen = "127.0.0.1:8080"\n&/' /var/tmp/valid.toml >"$config"
  expect "start fails when a port is taken" fails systemctl start hookhold
  systemctl stop hookhold
  cp /var/tmp/valid.toml "$config"
  expect "start succeeds with a valid config" systemctl start hookhold
  expect "the relay answers as soon as start returns" hookhold status

  pid=$(property MainPID)
  kill -KILL "$pid"
  expect "systemd restarts a killed relay" eventually has_restarted_since "$pid"
  pid=$(property MainPID)
  expect "the package installs over itself" dpkg -i /verify/hookhold.deb
  expect "that restarts the relay" has_restarted_since "$pid"
  echo "The first boot passed."
}

second_boot() {
  expect "the relay starts at boot" hookhold status
  start_app
  for id in before-crash after-reload; do
    expect "the app receives the event $id" eventually app_received "$id"
  done
  expect "the package is removed" dpkg --remove hookhold
  expect "that stops the relay" fails systemctl is-active hookhold
  echo "The second boot passed."
}

if [[ -e $config ]]; then
  second_boot
else
  first_boot
fi
