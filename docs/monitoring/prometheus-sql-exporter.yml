# Queries for prometheus-sql-exporter. List one connection for each database that publishes.
# The exporter takes no NULL, so what is not known is NaN.
jobs:
  - name: replicate
    interval: 15s
    connections:
      - postgres://prometheus@localhost:5432/bank?sslmode=disable
    queries:
      - name: replicate_subscription
        help: The backlog and findings of each subscription
        labels: [subscription, publication]
        values:
          - lag_seconds
          - apply_delay_seconds
          - pending_transactions
          - pending_commands
          - commands_per_second
          - catch_up_seconds
          - skipped
          - drift
          - is_expiring
        allow_zero_rows: true
        query: |
          SELECT subscription, publication, coalesce(lag, 'NaN') AS lag_seconds,
                 coalesce(extract(epoch FROM apply_delay), 0) AS apply_delay_seconds,
                 coalesce(pending_transactions::float8, 'NaN') AS pending_transactions,
                 coalesce(pending_commands::float8, 'NaN') AS pending_commands,
                 coalesce(rate, 0) AS commands_per_second,
                 coalesce(extract(epoch FROM catch_up_in), 'NaN') AS catch_up_seconds, skipped, drift,
                 (warning IS NOT NULL)::int AS is_expiring
            FROM replicate.status JOIN replicate.subscriptions USING (subscription, publication)

      - name: replicate_subscription_state
        help: 1 for the state that a subscription is in, and 0 for the others
        labels: [subscription, publication, state]
        values: [is_current]
        allow_zero_rows: true
        query: |
          SELECT subscription, publication, known AS state, (state = known)::int AS is_current
            FROM replicate.status,
                 unnest('{initializing, replicating, resyncing, paused, retrying, expired,
                          stopped}'::text[]) known

      - name: replicate_capture
        help: The space that replication takes on the publisher
        values: [retained_wal_bytes, queue_bytes]
        query: |
          SELECT coalesce(retained_wal, 0) AS retained_wal_bytes, queue_size AS queue_bytes
            FROM replicate.capture_status

      - name: replicate_capture_state
        help: 1 for the state that capture is in, and 0 for the others
        labels: [state]
        values: [is_current]
        query: |
          SELECT known AS state, (state = known)::int AS is_current
            FROM replicate.capture_status,
                 unnest('{idle, starting, capturing, paused, retrying, stopped}'::text[]) known
