# promtool test rules alerts_test.yaml
# In each case `bad` must fire the alert, and the other models must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="roundhouse"}', values: 1+0x4 0+0x4 stale}
    alert_rule_test:
      - {alertname: RoundhouseDown, eval_time: 6m, exp_alerts: []}
      - alertname: RoundhouseDown
        eval_time: 8m
        exp_alerts: &down
          - exp_labels: {job: roundhouse, severity: critical}
            exp_annotations:
              summary: /metrics does not answer. The server is down, or the scrape's API key is wrong.
      - {alertname: RoundhouseDown, eval_time: 20m, exp_alerts: *down}

  - interval: 1m
    input_series:
      - {series: 'roundhouse_failed{model="bad"}', values: 1+0x15}
      - {series: 'roundhouse_failed{model="busy"}', values: 0+0x15}
      - {series: 'roundhouse_replicas{model="bad"}', values: 0+0x15}
      - {series: 'roundhouse_queued_requests{model="bad"}', values: 3+0x15}
      - {series: 'roundhouse_running_requests{model="bad"}', values: 0+0x15}
      - {series: 'roundhouse_replicas{model="asleep"}', values: 0+0x15}
      - {series: 'roundhouse_queued_requests{model="asleep"}', values: 0+0x15}
      - {series: 'roundhouse_running_requests{model="asleep"}', values: 0+0x15}
      - {series: 'roundhouse_replicas{model="busy"}', values: 1+0x15}
      - {series: 'roundhouse_queued_requests{model="busy"}', values: 9+0x15}
      - {series: 'roundhouse_running_requests{model="busy"}', values: 16+0x15}
    alert_rule_test:
      - alertname: RoundhouseModelFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {model: bad, severity: critical}
            exp_annotations: {summary: bad failed to load. /status has the cause.}
      - alertname: RoundhouseNoReplica
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: bad, severity: critical}
            exp_annotations: {summary: "Requests wait for bad, and no replica comes up."}

  - interval: 1m
    input_series:
      - {series: 'roundhouse_requests_total{model="bad",outcome="ok"}', values: 0+70x15}
      - {series: 'roundhouse_requests_total{model="bad",outcome="model_fault"}', values: 0+10x15}
      - {series: 'roundhouse_requests_total{model="bad",outcome="overloaded"}', values: 0+15x15}
      - {series: 'roundhouse_requests_total{model="bad",outcome="queue_timeout"}', values: 0+5x15}
      - {series: 'roundhouse_requests_total{model="misused",outcome="invalid_request"}', values: 0+50x15}
      - {series: 'roundhouse_requests_total{model="misused",outcome="cancelled"}', values: 0+50x15}
      - {series: 'roundhouse_requests_total{model="idle",outcome="model_fault"}', values: 7+0x15}
    alert_rule_test:
      - alertname: RoundhouseErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: bad, severity: critical}
            exp_annotations: {summary: bad fails 10% of its requests.}
      - alertname: RoundhouseOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: bad, severity: warning}
            exp_annotations: {summary: bad turns away 20% of its requests. Raise max_replicas.}

  - interval: 1m
    input_series:
      - {series: 'roundhouse_time_to_first_token_seconds_bucket{model="bad",le="10.0"}', values: 0+90x15}
      - {series: 'roundhouse_time_to_first_token_seconds_bucket{model="bad",le="30.0"}', values: 0+100x15}
      - {series: 'roundhouse_time_to_first_token_seconds_bucket{model="bad",le="+Inf"}', values: 0+100x15}
      - {series: 'roundhouse_time_to_first_token_seconds_bucket{model="fine",le="10.0"}', values: 0+99x15}
      - {series: 'roundhouse_time_to_first_token_seconds_bucket{model="fine",le="30.0"}', values: 0+100x15}
      - {series: 'roundhouse_time_to_first_token_seconds_bucket{model="fine",le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - alertname: RoundhouseSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: bad, severity: warning}
            exp_annotations: {summary: Over 5% of requests to bad wait more than 10 s for a first token.}

  - interval: 1m
    input_series:
      - {series: 'roundhouse_failovers_total{model="bad"}', values: 0+0x4 16+0x9 32+0x15}
      - {series: 'roundhouse_failovers_total{model="once"}', values: 0+0x4 16+0x25}
      - {series: 'roundhouse_preemptions_total{model="bad"}', values: 0+30x15}
      - {series: 'roundhouse_preemptions_total{model="fine"}', values: 0+1x15}
      - {series: 'roundhouse_adapter_evictions_total{model="bad"}', values: 0+30x15}
      - {series: 'roundhouse_adapter_evictions_total{model="fine"}', values: 0+1x15}
    alert_rule_test:
      - alertname: RoundhouseReplicasDying
        eval_time: 26m
        exp_alerts:
          - exp_labels: {model: bad, severity: warning}
            exp_annotations: {summary: bad keeps losing replicas that have requests.}
      - alertname: RoundhouseKVCacheShort
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: bad, severity: warning}
            exp_annotations: {summary: Sequences of bad keep giving up their KV. Raise kv_cache_gb.}
      - alertname: RoundhouseAdapterCacheShort
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: bad, severity: warning}
            exp_annotations: {summary: bad keeps evicting adapters. Raise adapter_cache_gb.}
