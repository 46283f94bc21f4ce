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

# It changes whenever the socket is closed and opened again.
socket_run() {
  systemctl show --value --property InvocationID hookhold.socket
}

has_restarted_since() {
  [[ $(property MainPID) != "$1" ]] && systemctl is-active hookhold
}

# Posts events from a sender that never retries, until /var/tmp/stop exists. Lists each with its result in /var/tmp/sent.
send_steadily() {
  local count=0
  until [[ -e /var/tmp/stop ]]; do
    count=$((count + 1))
    if send_event "$1-$count" >/dev/null; then echo "accepted $1-$count"; else echo "refused $1-$count"; fi
  done >>/var/tmp/sent
}

has_sent() {
  (($(wc -l </var/tmp/sent) >= $1))
}

all_are_stored() {
  local missing
  missing=$(comm -23 <(cut -d ' ' -f 2 /var/tmp/sent | sort) <(hookhold events --limit 1000 --json | grep -oE 'load[0-9]-[0-9]+' | sort))
  [[ -z $missing ]]
}

# Usage: refuses_nothing DESCRIPTION COMMAND...
refuses_nothing() {
  local pid
  pid=$(property MainPID)
  rm -f /var/tmp/stop
  : >/var/tmp/sent
  for _ in 1 2; do
    senders=$((senders + 1))
    send_steadily "load$senders" &
  done
  eventually has_sent 4
  expect "$@"
  expect "that restarts the relay" eventually has_restarted_since "$pid"
  eventually has_sent $(($(wc -l </var/tmp/sent) + 4))
  touch /var/tmp/stop
  wait
  expect "none of $(wc -l </var/tmp/sent) requests was refused meanwhile" fails grep refused /var/tmp/sent
  expect "all of them are stored" all_are_stored
}

first_boot() {
  senders=0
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
  expect "that closes the socket" eventually fails systemctl is-active hookhold.socket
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
  local socket
  socket=$(socket_run)
  kill -KILL "$pid"
  expect "a sender is answered although the relay has just been killed" send_event after-kill
  expect "the socket stayed open" test "$(socket_run)" = "$socket"
  expect "systemd restarts a killed relay" eventually has_restarted_since "$pid"
  refuses_nothing "restart succeeds" systemctl restart hookhold
  refuses_nothing "the package installs over itself" dpkg -i /verify/hookhold.deb
  expect "the socket stayed open through both" test "$(socket_run)" = "$socket"

  sed 's/^\[store\]/ingest.listen = "127.0.0.1:9090"\n&/' /var/tmp/valid.toml >"$config"
  expect "start fails when the config and the socket disagree" fails systemctl restart hookhold
  expect "that closes the socket" eventually fails systemctl is-active hookhold.socket
  expect "the package installs over that config" dpkg -i /verify/hookhold.deb
  expect "that moves the socket" eventually send_event after-move
  rm -r /etc/systemd/system/hookhold.socket.d
  cp /var/tmp/valid.toml "$config"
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
