rule_files: [../../../monitoring/alerts.yml]
tests:
  - name: an idle mirror raises nothing, and an outage pages once the RPO has passed a minute
    interval: 1m
    input_series:
      - {series: 'kmirror_mirror_rpo_seconds{job="k",instance="a",mirror="dr"}', values: "0.4x10 60+60x10"}
      - {series: 'kmirror_mirror_rpo_seconds{job="k",instance="b",mirror="dr"}', values: "0.4x21"}
      - {series: 'kmirror_mirror_lost_records_total{job="k",instance="a",mirror="dr"}', values: "0x15 7x6"}
    alert_rule_test:
      - {eval_time: 12m, alertname: KmirrorRPOHigh}
      - {eval_time: 12m, alertname: KmirrorRecordsLost}
      - eval_time: 15m
        alertname: KmirrorRPOHigh
        exp_alerts:
          - exp_labels: {job: k, mirror: dr, severity: critical}
            exp_annotations: {summary: A failover of mirror dr now would lose 5m 0s of writes.}
      - eval_time: 17m
        alertname: KmirrorRecordsLost
        exp_alerts:
          - exp_labels: {job: k, mirror: dr, severity: critical}
            exp_annotations: {summary: The source of mirror dr deleted records before they were copied.}
  - name: a cluster whose brokers are all down pages
    interval: 1m
    input_series:
      - {series: 'kmirror_controller_active{job="k",instance="a"}', values: "1x5 stale"}
    alert_rule_test:
      - {eval_time: 5m, alertname: KmirrorDown}
      - eval_time: 8m
        alertname: KmirrorDown
        exp_alerts:
          - exp_labels: {job: k, severity: critical}
            exp_annotations: {summary: "No broker answers, so nothing is copied and nothing can fail over."}
  - name: internal topics that stay on one node of several warn
    interval: 1m
    input_series:
      - {series: 'kmirror_unreplicated_internal_partitions{job="k",instance="a"}', values: "50x40"}
      - {series: 'kmirror_unreplicated_internal_partitions{job="k",instance="b"}', values: "50x40"}
    alert_rule_test:
      - {eval_time: 20m, alertname: KmirrorInternalTopicsUnreplicated}
      - eval_time: 35m
        alertname: KmirrorInternalTopicsUnreplicated
        exp_alerts:
          - exp_labels: {job: k, severity: warning}
            exp_annotations:
              summary: "50 partition(s) of group offsets, transactions or mirror state are on one node only. Reassign them."
