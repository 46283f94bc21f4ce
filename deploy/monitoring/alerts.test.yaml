# Run with: promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a five-minute deploy, one stray request and an old gap fire no alert
    interval: 1m
    input_series:
      - { series: 'up{job="hookhold"}', values: 1x60 }
      - { series: 'hookhold_ready{job="hookhold"}', values: 1x10 0 1x48 }
      - { series: 'hookhold_oldest_pending_seconds{job="hookhold", target="app"}', values: 0+60x5 0x54 }
      - { series: 'hookhold_target_health{job="hookhold", target="app", health="down"}', values: 1x4 0x55 }
      - { series: 'hookhold_requests_refused_total{job="hookhold", source="omnara", reason="bad_signature"}', values: 0x9 1x50 }
      - { series: 'hookhold_requests_refused_total{job="hookhold", source="omnara", reason="method_not_allowed"}', values: 0+9x60 }
      - { series: 'hookhold_gap_events{job="hookhold", source="omnara"}', values: 7x20 9x8 7x30 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 1h
        exp_samples: []

  - name: a relay that is gone pages while Omnara still retries
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="HookholdDown", severity="critical"}', value: 1 }

  - name: whatever loses events fires while Omnara still retries
    interval: 1m
    input_series:
      - { series: 'up{job="hookhold", instance="a"}', values: 0x5 }
      - { series: 'hookhold_ready{job="hookhold", instance="b"}', values: 0x5 }
      - { series: 'hookhold_requests_refused_total{job="hookhold", source="omnara", reason="unavailable"}', values: 0+1x5 }
      - { series: 'hookhold_requests_refused_total{job="hookhold", source="omnara", reason="bad_signature"}', values: 0+1x5 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="HookholdDown"}', value: 1 }
          - { labels: '{alertname="HookholdNotReady"}', value: 1 }
          - { labels: '{alertname="HookholdCannotStore"}', value: 1 }
          - { labels: '{alertname="HookholdRefusingSender"}', value: 1 }

  - name: a target that is down or failing fires after five minutes
    interval: 1m
    input_series:
      - { series: 'up{job="hookhold"}', values: 1x6 }
      - { series: 'hookhold_target_health{job="hookhold", instance="a", target="app", health="down"}', values: 1x6 }
      - { series: 'hookhold_target_health{job="hookhold", instance="b", target="app", health="down"}', values: 1x6 }
      - { series: 'hookhold_target_health{job="hookhold", target="crm", health="slow"}', values: 1x2 0x3 }
      - { series: 'hookhold_target_health{job="hookhold", target="crm", health="failing"}', values: 0x2 1x3 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="HookholdTargetDown"}', value: 1 }
          - { labels: '{alertname="HookholdTargetFailing"}', value: 1 }

  - name: lasting trouble fires once, however many replicas report it
    interval: 1m
    input_series:
      - { series: 'up{job="hookhold"}', values: 1x30 }
      - { series: 'hookhold_store_nearly_full{job="hookhold"}', values: 1x30 }
      - { series: 'hookhold_certificate_failing{job="hookhold"}', values: 1x30 }
      - { series: 'hookhold_reload_failed{job="hookhold"}', values: 1x30 }
      - { series: 'hookhold_oldest_pending_seconds{job="hookhold", instance="a", target="app"}', values: 0+60x30 }
      - { series: 'hookhold_oldest_pending_seconds{job="hookhold", instance="b", target="app"}', values: 0+60x30 }
      - { series: 'hookhold_deliveries_dead{job="hookhold", target="app"}', values: 2x30 }
      - { series: 'hookhold_gap_events{job="hookhold", source="omnara"}', values: 0x5 3x24 }
      - { series: 'hookhold_backfill_failing{job="hookhold", source="omnara"}', values: 1x30 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="HookholdStoreNearlyFull"}', value: 1 }
          - { labels: '{alertname="HookholdReloadFailed"}', value: 1 }
          - { labels: '{alertname="HookholdCertificateFailing"}', value: 1 }
          - { labels: '{alertname="HookholdBacklog"}', value: 1 }
          - { labels: '{alertname="HookholdDeadDeliveries"}', value: 1 }
          - { labels: '{alertname="HookholdTimelineGaps"}', value: 1 }
          - { labels: '{alertname="HookholdBackfillFailing"}', value: 1 }
