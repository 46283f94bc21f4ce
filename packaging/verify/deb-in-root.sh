#!/usr/bin/env bash
# Checks the installed package, in a root that has no systemd.
set -euo pipefail
# shellcheck source=packaging/verify/assert.sh
source /verify/assert.sh

expect "there is a man page for hookhold" prints '^\.TH hookhold 1' zcat /usr/share/man/man1/hookhold.1.gz
expect "there is one for serve" prints forward zcat /usr/share/man/man1/hookhold-serve.1.gz
expect "bash loads the completions" bash -c 'source /usr/share/bash-completion/completions/hookhold && complete -p hookhold'
expect "zsh has completions" grep -q '^#compdef hookhold' /usr/share/zsh/vendor-completions/_hookhold
expect "fish has completions" grep -q '^complete -c hookhold' /usr/share/fish/vendor_completions.d/hookhold.fish
expect "other users cannot read the config" \
  prints 'Permission denied' setpriv --reuid nobody --regid nogroup --clear-groups cat /etc/hookhold/hookhold.toml

read -ra command < <(sed -n 's/^ExecStart=//p' /usr/lib/systemd/system/hookhold.service)
setpriv --reuid hookhold --regid hookhold --clear-groups "${command[@]}" 2>/var/tmp/relay.log &
relay=$!
expect "the unit's command starts as the user hookhold" eventually hookhold status
expect "it acknowledges an event while the app is down" send_event first
start_app
expect "the app receives the event" eventually app_received first

echo '127.0.0.1 localhost' >/etc/hosts
echo 'hosts: absent [UNAVAIL=return]' >/etc/nsswitch.conf
expect "the system's resolver now needs a module that is absent" fails getent ahostsv4 localhost
expect "the static binary still resolves names" hookhold status --admin http://localhost:8081
kill "$relay"
wait "$relay"

secret=$(</etc/hookhold/omnara.secret)
echo '# An edit.' >>/etc/hookhold/hookhold.toml
expect "the package installs over itself" dpkg -i /verify/hookhold.deb
expect "that keeps the secret" test "$secret" = "$(</etc/hookhold/omnara.secret)"
expect "that keeps an edited config" grep -q 'An edit' /etc/hookhold/hookhold.toml
expect "the package is purged" dpkg --purge hookhold
expect "that removes the config and the secret" test ! -e /etc/hookhold
expect "that keeps the events" test -s /var/lib/hookhold/hookhold.db
