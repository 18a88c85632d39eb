# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one worker stops, then the other
    interval: 1m
    input_series:
      - {series: 'up{job="icelock", instance="a"}', values: 0x40}
      - {series: 'up{job="icelock", instance="b"}', values: 1x20 0x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: IcelockDown}
      - eval_time: 15m
        alertname: IcelockWorkerDown
        exp_alerts:
          - exp_labels: {severity: warning, job: icelock, instance: a}
            exp_annotations:
              summary: a does not answer. The other workers go on.
      - {eval_time: 30m, alertname: IcelockWorkerDown}
      - eval_time: 30m
        alertname: IcelockDown
        exp_alerts:
          - exp_labels: {severity: critical, job: icelock}
            exp_annotations:
              summary: No worker answers. Run `icelock doctor`.

  - name: nothing is scraped
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: IcelockDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No worker answers. Run `icelock doctor`.

  - name: a pass stalls, and faults last
    interval: 1m
    input_series:
      - {series: 'icelock_last_pass_timestamp_seconds{job="icelock", instance="a"}', values: 60x130}
      - {series: 'icelock_last_pass_timestamp_seconds{job="icelock", instance="b"}', values: 0+60x130}
      - {series: 'icelock_last_pass_timestamp_seconds{job="icelock", instance="starting"}', values: 0x130}
      - {series: 'icelock_pass_faults{job="icelock", instance="a"}', values: 1x5 0x30}
      - {series: 'icelock_pass_faults{job="icelock", instance="b"}', values: 2x35}
    alert_rule_test:
      - {eval_time: 110m, alertname: IcelockPassStalled}
      - eval_time: 125m
        alertname: IcelockPassStalled
        exp_alerts:
          - exp_labels: {severity: warning, job: icelock, instance: a}
            exp_annotations:
              summary: a has not finished a pass over the inbox for two hours.
      - eval_time: 20m
        alertname: IcelockFaults
        exp_alerts:
          - exp_labels: {severity: warning, job: icelock, instance: b}
            exp_annotations:
              summary: b keeps meeting faults. Its log says which.

  - name: the ledger is cut back while the worker is replaced
    interval: 1m
    input_series:
      - {series: 'icelock_ledger_entries{job="icelock", instance="a"}', values: 100+1x10 stale}
      - {series: 'icelock_ledger_entries{job="icelock", instance="b"}', values: _x12 50x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: IcelockLedgerShrank}
      - eval_time: 16m
        alertname: IcelockLedgerShrank
        exp_alerts:
          - exp_labels: {severity: critical, job: icelock}
            exp_annotations:
              summary: The ledger has fewer entries than it had. Run `icelock audit verify --checkpoint FILE`.

  - name: a first refusal is told once, and old ones never
    interval: 1m
    input_series:
      - {series: 'icelock_ledger_entries{job="icelock", instance="a"}', values: 100x90}
      - {series: 'icelock_refusals_total{job="icelock", instance="a", feed="orders", check="contract"}', values: 7x90}
      - {series: 'icelock_refusals_total{job="icelock", instance="a", feed="orders", check="scan"}', values: _x40 1x50}
      - {series: 'icelock_refusals_total{job="icelock", instance="b", feed="orders", check="scan"}', values: _x40 1x50}
    alert_rule_test:
      - {eval_time: 5m, alertname: IcelockQuarantined}
      - {eval_time: 35m, alertname: IcelockQuarantined}
      - eval_time: 45m
        alertname: IcelockQuarantined
        exp_alerts:
          - exp_labels: {severity: warning, job: icelock, feed: orders, check: scan}
            exp_annotations:
              summary: A delivery of orders failed the check scan. Run `icelock status`.
      - {eval_time: 75m, alertname: IcelockQuarantined}

  - name: denials are not added up over workers
    interval: 1m
    input_series:
      - {series: 'icelock_ledger_entries{job="icelock", instance="a"}', values: 100x90}
      - {series: 'icelock_denials_total{job="icelock", instance="a", action="export"}', values: 50x39 56x9 62x40}
      - {series: 'icelock_denials_total{job="icelock", instance="b", action="export"}', values: 50x39 56x9 62x40}
    alert_rule_test:
      - {eval_time: 5m, alertname: IcelockManyDenials}
      - {eval_time: 45m, alertname: IcelockManyDenials}
      - eval_time: 55m
        alertname: IcelockManyDenials
        exp_alerts:
          - exp_labels: {severity: warning, job: icelock, action: export}
            exp_annotations:
              summary: 12 denials of export in half an hour. Run `icelock audit search --event denied`.

  - name: what lasts is told, and what passes is not
    interval: 1m
    input_series:
      - {series: 'icelock_forwarding_backlog{job="icelock", instance="a", to="syslog"}', values: 0+1x400}
      - {series: 'icelock_forwarding_backlog{job="icelock", instance="a", to="file"}', values: 3x5 0x400}
      - {series: 'icelock_missing_sequences{job="icelock", instance="a", feed="orders"}', values: 1x400}
      - {series: 'icelock_missing_sequences{job="icelock", instance="a", feed="parcels"}', values: 1x30 0x370}
      - {series: 'icelock_feed_late{job="icelock", instance="a", feed="orders"}', values: 0x400}
      - {series: 'icelock_feed_late{job="icelock", instance="a", feed="parcels"}', values: 1x400}
      - {series: 'icelock_blocked_requests{job="icelock", instance="a", state="approved"}', values: 1x400}
      - {series: 'icelock_blocked_requests{job="icelock", instance="a", state="checking"}', values: 1x20 0x380}
      - {series: 'icelock_queue_age_seconds{job="icelock", instance="a", kind="export"}', values: 259000+60x400}
      - {series: 'icelock_queue_age_seconds{job="icelock", instance="a", kind="import"}', values: 0+60x400}
      - {series: 'icelock_table_small_files{job="icelock", instance="a", table="sales.orders"}', values: 1001x400}
      - {series: 'icelock_table_small_files{job="icelock", instance="a", table="post.parcels"}', values: 1001x60 12x340}
    alert_rule_test:
      - eval_time: 20m
        alertname: IcelockForwardingBehind
        exp_alerts:
          - exp_labels: {severity: warning, job: icelock, to: syslog}
            exp_annotations:
              summary: Ledger entries are not being passed on to syslog.
      - eval_time: 65m
        alertname: IcelockSequenceGap
        exp_alerts:
          - exp_labels: {severity: warning, job: icelock, feed: orders}
            exp_annotations:
              summary: Deliveries of orders are missing. `icelock status` has their numbers.
      - eval_time: 65m
        alertname: IcelockFeedLate
        exp_alerts:
          - exp_labels: {severity: warning, job: icelock, feed: parcels}
            exp_annotations:
              summary: parcels is later than its contract allows.
      - eval_time: 125m
        alertname: IcelockBlocked
        exp_alerts:
          - exp_labels: {severity: warning, job: icelock, state: approved}
            exp_annotations:
              summary: Requests cannot go on. `icelock list --state approved` says why.
      - eval_time: 10m
        alertname: IcelockReviewOverdue
        exp_alerts:
          - exp_labels: {severity: info, job: icelock, kind: export}
            exp_annotations:
              summary: A pending export has waited for three days.
      - eval_time: 365m
        alertname: IcelockSmallFiles
        exp_alerts:
          - exp_labels: {severity: info, job: icelock, table: sales.orders}
            exp_annotations:
              summary: sales.orders has many small files. Check `every` under [maintenance].
