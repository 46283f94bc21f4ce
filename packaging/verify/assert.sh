# shellcheck shell=bash
# The assertions that the checks share.

# Usage: expect DESCRIPTION COMMAND...
expect() {
  local output
  if ! output=$("${@:2}" 2>&1); then
    printf 'FAILED: %s\n%s\n' "$1" "$output" >&2
    exit 1
  fi
  echo "ok: $1"
}

fails() {
  ! "$@"
}

# Usage: prints PATTERN COMMAND...
prints() {
  local output
  output=$("${@:2}" 2>&1) || true
  echo "$output"
  grep -qE -- "$1" <<<"$output"
}

# Repeats a command until it succeeds, for up to two minutes.
eventually() {
  local deadline=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    if ((SECONDS > deadline)); then
      "$@"
      return
    fi
    sleep 0.2
  done
}

# Starts the app that the packaged config forwards to. It is a second relay, which verifies each signature and
# lists what it has received, so the root needs no other program.
start_app() {
  mkdir -p /var/tmp/app
  cat >/var/tmp/app/hookhold.toml <<'END'
ingest.listen = "127.0.0.1:3000"
admin.listen = "127.0.0.1:3001"
sources.omnara = { kind = "omnara", secrets = ["file:/etc/hookhold/omnara.secret"] }
targets.unused.kind = "pull"
END
  hookhold serve --config /var/tmp/app/hookhold.toml 2>/var/tmp/app/log &
}

# Usage: send_event WEBHOOK_ID
send_event() {
  prints '^200 OK' hookhold send --config /etc/hookhold/hookhold.toml --id "$1"
}

# Usage: app_received WEBHOOK_ID
app_received() {
  hookhold show "$1" --admin http://127.0.0.1:3001
}
