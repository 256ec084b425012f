# docs/cluster.md lists these. After a change, run: promtool test rules alerts_test.yaml
groups:
  - name: roundhouse
    rules:
      - alert: RoundhouseDown
        expr: up{job="roundhouse"} == 0 or absent(up{job="roundhouse"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: /metrics does not answer. The server is down, or the scrape's API key is wrong.

      - alert: RoundhouseModelFailed
        expr: max by (model) (roundhouse_failed) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} failed to load. /status has the cause."

      # A model that sleeps has no replica either, but nobody waits for it.
      - alert: RoundhouseNoReplica
        expr: >
          sum by (model) (roundhouse_replicas) == 0
          and sum by (model) (roundhouse_queued_requests + roundhouse_running_requests) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests wait for {{ $labels.model }}, and no replica comes up."

      - alert: RoundhouseErrors
        expr: >
          sum by (model) (rate(roundhouse_requests_total{outcome=~"model_unavailable|model_fault|internal_error|remote_error"}[5m]))
          / sum by (model) (rate(roundhouse_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: RoundhouseOverloaded
        expr: >
          sum by (model) (rate(roundhouse_requests_total{outcome=~"overloaded|queue_timeout"}[5m]))
          / sum by (model) (rate(roundhouse_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} turns away {{ $value | humanizePercentage }} of its requests. Raise max_replicas."

      - alert: RoundhouseSlowFirstToken
        expr: >
          histogram_quantile(0.95, sum by (model, le) (rate(roundhouse_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests to {{ $labels.model }} wait more than 10 s for a first token."

      # One loss stays in the window for 15 minutes, so it takes several to fire this.
      - alert: RoundhouseReplicasDying
        expr: sum by (model) (increase(roundhouse_failovers_total[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps losing replicas that have requests."

      - alert: RoundhouseKVCacheShort
        expr: sum by (model) (rate(roundhouse_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Sequences of {{ $labels.model }} keep giving up their KV. Raise kv_cache_gb."

      - alert: RoundhouseAdapterCacheShort
        expr: sum by (model) (rate(roundhouse_adapter_evictions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps evicting adapters. Raise adapter_cache_gb."
