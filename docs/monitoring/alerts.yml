# Prometheus alert rules for the series of prometheus-sql-exporter.yml.
groups:
  - name: replicate
    rules:
      - alert: ReplicateSubscriptionStopped
        expr: sql_replicate_subscription_state{state="stopped"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Subscription {{ $labels.subscription }} has stopped and needs a person.
          description: replicate.status has the cause in last_error, and the command in hint.

      - alert: ReplicateSubscriptionRetrying
        expr: sql_replicate_subscription_state{state="retrying"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Subscription {{ $labels.subscription }} keeps failing.
          description: replicate.status has the cause in last_error.

      - alert: ReplicateSubscriptionExpiring
        expr: sql_replicate_subscription{col="is_expiring"} == 1
        labels: {severity: warning}
        annotations:
          summary: Subscription {{ $labels.subscription }} is half way to expiry.
          description: replicate.status has the limit in warning. See runbook-disasters.md.

      - alert: ReplicateSubscriptionExpired
        expr: sql_replicate_subscription_state{state="expired"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The queue is no longer kept for subscription {{ $labels.subscription }}.
          description: It is mended when its subscriber returns. See runbook-disasters.md.

      - alert: ReplicateSubscriptionBehind
        expr: >
          sql_replicate_subscription{col="lag_seconds"}
          - ignoring (col) sql_replicate_subscription{col="apply_delay_seconds"} > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Subscription {{ $labels.subscription }} is {{ $value | humanizeDuration }} late.
          description: replicate.status has the reason in waiting_for. See runbook-backlog.md.

      - alert: ReplicateSkipOpen
        expr: sql_replicate_subscription{col="skipped"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Subscription {{ $labels.subscription }} lacks {{ $value }} skipped transactions.
          description: replicate.apply_skipped() makes them good.

      - alert: ReplicateDrift
        expr: sql_replicate_subscription{col="drift"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Subscription {{ $labels.subscription }} differs in {{ $value }} rows.
          description: replicate.diff() lists them, and replicate.resync() mends them.

      - alert: ReplicateCaptureDown
        expr: >
          sql_replicate_capture_state{state="capturing"}
          + ignoring (state) sql_replicate_capture_state{state="idle"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Database {{ $labels.database }} is not capturing, so WAL piles up.
          description: replicate.capture_status has the state, last_error and hint.

      - alert: ReplicateWalRetained
        expr: sql_replicate_capture{col="retained_wal_bytes"} > 10 * 2^30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The slot of {{ $labels.database }} holds {{ $value | humanize1024 }}B of WAL.
          description: Capture is behind, or a transaction has been open for long.

      - alert: ReplicateQueueLarge
        expr: sql_replicate_capture{col="queue_bytes"} > 10 * 2^30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The queue of {{ $labels.database }} takes {{ $value | humanize1024 }}B.
          description: It keeps all that the slowest subscription in replicate.status still needs.

      - alert: ReplicateMetricsStale
        expr: sql_exporter_last_scrape_failed{sql_job="replicate"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The exporter cannot run {{ $labels.query }} in {{ $labels.database }}.
          description: It goes on serving the last values, so the other alerts cannot be trusted.
