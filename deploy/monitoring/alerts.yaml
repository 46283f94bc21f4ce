# Scrape the admin listener's /metrics as the job "hookhold".
groups:
  - name: hookhold
    rules:
      - alert: HookholdDown
        expr: up{job="hookhold"} == 0 or absent(up{job="hookhold"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "hookhold cannot be scraped"
          description: "Omnara stops retrying an event after ten minutes. Start the relay."

      - alert: HookholdNotReady
        expr: hookhold_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "hookhold is refusing events"
          description: "Omnara stops retrying an event after ten minutes. `hookhold status` shows the cause."

      - alert: HookholdCannotStore
        expr: sum by (job, source) (rate(hookhold_requests_refused_total{reason="unavailable"}[2m])) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "Events from {{ $labels.source }} are refused with 503"
          description: "The store is overloaded, full or unavailable. See `hookhold rejections`."

      - alert: HookholdRefusingSender
        expr: sum by (job, source, reason) (rate(hookhold_requests_refused_total{reason=~"bad_signature|expired_timestamp|missing_signature|payload_too_large"}[2m])) > 0
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "Requests to {{ $labels.source }} are refused with {{ $labels.reason }}"
          description: "If these requests come from your real sender, fix the cause and run `hookhold recover`. See `hookhold rejections`."

      - alert: HookholdStoreNearlyFull
        expr: hookhold_store_nearly_full == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The store is nearly full"
          description: "When the store is full, events from every source are refused. `hookhold status` shows each target's backlog."

      - alert: HookholdReloadFailed
        expr: hookhold_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "hookhold failed to reload, and is using its previous config"
          description: "The new config is invalid, so a restart would fail. The relay's log shows the error."

      - alert: HookholdCertificateFailing
        expr: hookhold_certificate_failing == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "hookhold cannot obtain or renew its certificate"
          description: "Senders cannot connect without a valid certificate. `hookhold status` shows the cause and the expiry."

      # A deploy of up to five minutes does not fire this.
      - alert: HookholdTargetDown
        expr: max by (job, target) (hookhold_target_health{health="down"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.target }} is down"
          description: "Its events are stored, and are sent when it answers again. `hookhold status` shows the error."

      - alert: HookholdTargetFailing
        expr: max by (job, target) (hookhold_target_health{health=~"failing|slow"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.target }} is failing or hanging"
          description: "Its events are stored, and are being retried. `hookhold status` shows the error."

      - alert: HookholdBacklog
        expr: max by (job, target) (hookhold_oldest_pending_seconds) > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.target }} is over 15 minutes behind"
          description: "Its events are still stored. `hookhold status` shows why they have not been delivered."

      - alert: HookholdDeadDeliveries
        expr: max by (job, target) (hookhold_deliveries_dead) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.target }} has dead deliveries"
          description: "See `hookhold events --state dead`, then replay or cancel them."

      # A gap that is never filled stays in the gauge, so this alerts on a sustained increase, not on the value.
      - alert: HookholdTimelineGaps
        expr: max by (job, source) (hookhold_gap_events - min_over_time(hookhold_gap_events[1h])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Timelines of {{ $labels.source }} have new gaps that Omnara no longer retries"
          description: "See `hookhold gaps`. Backfill can recover the missing events."

      - alert: HookholdBackfillFailing
        expr: max by (job, source) (hookhold_backfill_failing) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Backfill of {{ $labels.source }} is failing"
          description: "Run `hookhold backfill` to see the error."
