# Scrape every worker's monitoring port under the job `icelock`. For several sites, give each a job such as `icelock-annex`.
groups:
  - name: icelock-workers
    rules:
      - alert: IcelockDown
        expr: max by (job) (up{job=~"icelock.*"}) == 0 or absent(up{job=~"icelock.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker answers. Run `icelock doctor`.
      - alert: IcelockWorkerDown
        expr: up{job=~"icelock.*"} == 0 and on (job) up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. The other workers go on."
      # Twice the default for `timeout` under [inspection].
      - alert: IcelockPassStalled
        expr: time() - (icelock_last_pass_timestamp_seconds > 0) > 2 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not finished a pass over the inbox for two hours."
      - alert: IcelockFaults
        expr: icelock_pass_faults > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps meeting faults. Its log says which."

  # Every worker reports the same figures for the site, hence `max`.
  - name: icelock-site
    rules:
      - alert: IcelockLedgerShrank
        expr: max by (job) (icelock_ledger_entries) < max by (job) (max_over_time(icelock_ledger_entries[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The ledger has fewer entries than it had. Run `icelock audit verify --checkpoint FILE`.
      - alert: IcelockForwardingBehind
        expr: max by (job, to) (icelock_forwarding_backlog) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Ledger entries are not being passed on to {{ $labels.to }}.
      # Not increase(), which misses a counter's first refusal, since the series begins with it.
      - alert: IcelockQuarantined
        expr: |
          max by (job, feed, check) (icelock_refusals_total)
            > (max by (job, feed, check) (icelock_refusals_total offset 30m)
               or 0 * max by (job, feed, check) (icelock_refusals_total))
          and on (job) icelock_ledger_entries offset 30m
        labels: {severity: warning}
        annotations:
          summary: A delivery of {{ $labels.feed }} failed the check {{ $labels.check }}. Run `icelock status`.
      - alert: IcelockManyDenials
        expr: |
          max by (job, action) (icelock_denials_total)
            - (max by (job, action) (icelock_denials_total offset 30m)
               or 0 * max by (job, action) (icelock_denials_total)) >= 10
          and on (job) icelock_ledger_entries offset 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} denials of {{ $labels.action }} in half an hour. Run `icelock audit search --event denied`."
      - alert: IcelockSequenceGap
        expr: max by (job, feed) (icelock_missing_sequences) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Deliveries of {{ $labels.feed }} are missing. `icelock status` has their numbers.
      - alert: IcelockFeedLate
        expr: max by (job, feed) (icelock_feed_late) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.feed }} is later than its contract allows."
      - alert: IcelockBlocked
        expr: max by (job, state) (icelock_blocked_requests) > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: Requests cannot go on. `icelock list --state {{ $labels.state }}` says why.
      - alert: IcelockReviewOverdue
        expr: max by (job, kind) (icelock_queue_age_seconds) > 3 * 86400
        labels: {severity: info}
        annotations:
          summary: A pending {{ $labels.kind }} has waited for three days.
      # Each partition may rightly keep one small file, so raise this for a table that has more partitions.
      - alert: IcelockSmallFiles
        expr: max by (job, table) (icelock_table_small_files) > 1000
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.table }} has many small files. Check `every` under [maintenance]."
