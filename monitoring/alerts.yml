# Prometheus alert rules for kmirror. docs/troubleshooting.md says what to do about each.
groups:
  - name: kmirror-mirrors
    rules:
      - alert: KmirrorRPOHigh
        expr: max by (job, mirror) (kmirror_mirror_rpo_seconds) > 60 # Set this to your recovery point objective.
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A failover of mirror {{ $labels.mirror }} now would lose {{ $value | humanizeDuration }} of writes.
      - alert: KmirrorPartitionsFailed
        expr: sum by (job, mirror) (kmirror_mirror_partitions{state="FAILED"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partition(s) of mirror {{ $labels.mirror }} have failed; kafka-mirrors.sh --describe --unhealthy says why."
      - alert: KmirrorPartitionsUnhealthy
        expr: sum by (job, mirror, cause) (kmirror_mirror_unhealthy_partitions{cause!="records-lost"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partition(s) of mirror {{ $labels.mirror }} have the cause {{ $labels.cause }}."
      - alert: KmirrorRecordsLost
        expr: sum by (job, mirror) (increase(kmirror_mirror_lost_records_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The source of mirror {{ $labels.mirror }} deleted records before they were copied.
      - alert: KmirrorRecordsCut
        expr: sum by (job, mirror) (increase(kmirror_mirror_cut_records_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Mirror {{ $labels.mirror }} has moved records to truncated/.
      - alert: KmirrorSyncStale
        expr: max by (job, mirror, kind) (kmirror_mirror_sync_age_seconds) > 600 # Keep this above mirror.metadata.refresh.interval.ms.
        labels: {severity: warning}
        annotations:
          summary: Mirror {{ $labels.mirror }} has not synced {{ $labels.kind }} for {{ $value | humanizeDuration }}.
      - alert: KmirrorFailoverStuck
        expr: sum by (job, mirror) (kmirror_mirror_partitions{state="STOPPING"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partition(s) of mirror {{ $labels.mirror }} do not yet take writes."
  - name: kmirror-brokers
    rules:
      - alert: KmirrorDown
        expr: count by (job) (last_over_time(kmirror_controller_active[1d])) unless count by (job) (kmirror_controller_active)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No broker answers, so nothing is copied and nothing can fail over.
      - alert: KmirrorNoController
        expr: sum by (job) (kmirror_controller_active) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The cluster has no controller, so nothing can fail over.
      - alert: KmirrorBrokerFenced
        expr: max by (job) (kmirror_brokers{state="fenced"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} broker(s) are down."
      - alert: KmirrorPartitionsOffline
        expr: max by (job) (kmirror_offline_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partition(s) have no leader."
      - alert: KmirrorUnderReplicated
        expr: sum by (job) (kmirror_under_replicated_partitions) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partition(s) have a replica out of sync."
      - alert: KmirrorInternalTopicsUnreplicated
        expr: max by (job) (kmirror_unreplicated_internal_partitions) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} partition(s) of group offsets, transactions or mirror state are on one node only. Reassign them."
      - alert: KmirrorLogsFailed
        expr: kmirror_failed_logs > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} log(s) in {{ $labels.dir }} on {{ $labels.instance }} are offline after a disk error, for lack of room, or damaged."
      - alert: KmirrorLogsDamaged
        expr: kmirror_damaged_logs > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} log(s) in {{ $labels.dir }} on {{ $labels.instance }} are damaged, and no sound copy has been found."
      - alert: KmirrorScrubOverdue
        expr: time() - kmirror_scrub_finished_timestamp_seconds > 15 * 86400 unless kmirror_scrub_finished_timestamp_seconds == 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dir }} on {{ $labels.instance }} has not been checked for damage in 15 days."
      - alert: KmirrorDiskFilling
        expr: kmirror_disk_free_bytes / kmirror_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.dir }} on {{ $labels.instance }} has {{ $value | humanizePercentage }} of its disk left."
