# Prometheus rules for a scrape job named `stoker`. Every gateway reports the same replicas and
# engines, so those figures are joined with max, and each gateway's own traffic with sum.
groups:
  - name: stoker
    rules:
      - alert: StokerDown
        expr: up{job="stoker"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: Check the process, its log, and the scrape job's key.

      - alert: StokerModelDown
        expr: >-
          max by (model) (stoker_replicas_ready) == 0
          and max by (model) (stoker_replicas_min) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no ready replica"
          description: "`stoker status` gives the cause, and `stoker logs` the engine's words."

      - alert: StokerTooFewReplicas
        expr: >-
          max by (model) (stoker_replicas_ready) > 0
          < max by (model) (stoker_replicas_min)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has fewer replicas than its minimum"
          description: "`stoker status` says what the missing ones wait for."

      - alert: StokerErrors
        expr: >-
          sum by (model) (rate(stoker_errors_total[5m]))
          / sum by (model) (rate(stoker_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail"
          description: Read `stoker logs`. If this began with an upgrade, run `stoker rollback`.

      - alert: StokerRetries
        expr: >-
          sum by (model) (rate(stoker_retries_total[10m]))
          / sum by (model) (rate(stoker_requests_total[10m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Engines of {{ $labels.model }} keep failing requests, which are retried"
          description: Its events name the replicas that fail.

      - alert: StokerQueue
        expr: sum by (model) (stoker_requests_queued) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model }} keep waiting for a slot"
          description: Allow more replicas with `stoker scale`, or raise max_concurrent.

      - alert: StokerSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
          sum by (model, le) (rate(stoker_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One stream in twenty of {{ $labels.model }} waits over 10 s to begin"
          description: Look at its queue and its KV cache, then add replicas.

      - alert: StokerEngineSilent
        expr: max by (model, replica) (stoker_engine_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The engine of replica {{ $labels.replica }} does not answer scrapes"
          description: It is frozen, overloaded or out of reach. Read `stoker logs`.

      - alert: StokerKvCacheFull
        expr: max by (model, replica) (vllm:kv_cache_usage_perc) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of replica {{ $labels.replica }} stays full"
          description: vLLM will preempt requests. Add replicas, or lower max_concurrent.
