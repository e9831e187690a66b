# Prometheus alert rules for Rescind. They expect one scrape job for each cluster, with every node in it.
groups:
  - name: rescind
    rules:
      - alert: RescindRollbackStopped
        expr: max by (job) (rescind_transactions{state="stopped"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} rollback(s) stopped, and keep their rows locked"
          description: Something outside Rescind changed their rows. Settle them in the dashboard, or with `rescind tx resolve`.

      - alert: RescindTransactionInDoubt
        expr: max by (job) (rescind_transactions{state="in_doubt"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} transaction(s) of another cluster keep their databases from taking writes"
          description: Decide each in the dashboard, or with `rescind tx commit` or `rescind tx rollback`.

      - alert: RescindShedding
        expr: sum by (job) (rate(rescind_shed_total[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: New transactions are being refused as overload
          description: The cluster is at one of its limits. `rescind status` shows whether unfinished ones pile up.

      - alert: RescindNoLeader
        expr: max by (job) (rescind_raft_is_leader) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: The cluster has no leader, so no transaction can begin or end
          description: Bring a majority of the nodes back. `rescind cluster status` says what one node sees.

      - alert: RescindAbsent
        expr: absent(rescind_raft_is_leader)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No Rescind node can be scraped
          description: Every node is down, or Prometheus can't reach them.

      - alert: RescindRollbackHasNoService
        expr: max by (job) (rescind_rollbacks_without_service) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} rollback(s) wait for a service to attach their database"
          description: Start a service that wraps it. If the database is gone for good, use `rescind database abandon`.

      - alert: RescindRollbackSlow
        expr: max by (job) (rescind_oldest_rollback_seconds) > 120
        labels: { severity: warning }
        annotations:
          summary: A rollback was decided {{ $value | humanizeDuration }} ago, and is still being tried
          description: Its database is probably down. `rescind status` gives the last error.

      - alert: RescindConfirmSlow
        expr: max by (job) (rescind_oldest_confirm_seconds) > 120
        labels: { severity: warning }
        annotations:
          summary: A transaction committed {{ $value | humanizeDuration }} ago, and its steps are not finished
          description: A handler is failing, or no service has it. `rescind status` gives the last error.

      - alert: RescindNodeUnreachable
        expr: max by (job) (rescind_raft_unreachable_nodes) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The leader can't reach {{ $value }} node(s)
          description: The cluster still serves, with less to spare. `rescind cluster status` names them.

      - alert: RescindNodeLagging
        expr: max by (job) (rescind_raft_max_lag_entries) > 10000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A node is {{ $value }} log entries behind
          description: Look at its disk and its network.

      - alert: RescindLeaderFlapping
        expr: max by (job) (changes(rescind_raft_term[15m])) > 3
        labels: { severity: warning }
        annotations:
          summary: The cluster held {{ $value }} elections in 15 minutes
          description: Slow disks, starved processors or a lossy network make nodes miss their heartbeats.

      - alert: RescindForcedRollbacks
        expr: |
          sum by (job) (rate(rescind_rollbacks_total{cause=~"deadline|lease_lapsed|deadlock|lock_conflict"}[10m]))
            / sum by (job) (rate(rescind_transactions_total[10m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of transactions end in a rollback that nobody asked for"
          description: "`rescind tx list --state rolled-back` gives the causes, and `rescind locks` the contended rows."
