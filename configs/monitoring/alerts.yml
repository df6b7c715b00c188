# Prometheus rules. Adjust the latency and queue thresholds to your model. See also docs/troubleshooting.md.
groups:
  - name: fastdeploy_dp
    rules:
      - alert: DeploymentUnreachable
        expr: up{job="fastdeploy_dp"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: The launcher is gone, or Prometheus has the wrong API key.

      - alert: NoRankReady
        expr: sum by (instance) (fastdeploy_dp:rank_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no ready rank"
          description: Unless the model is still loading, see the last errors in `fastdeploy-dp status`.

      - alert: RequestsFailing
        expr: >-
          sum by (instance) (rate(fastdeploy_dp:request_success_total{finished_reason="error"}[5m]))
          / sum by (instance) (rate(fastdeploy_dp:request_success_total[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the sequences on {{ $labels.instance }} end in an error"
          description: "`fastdeploy-dp logs api-0` has a line for each request, with its error."

      - alert: RankDown
        expr: fastdeploy_dp:rank_ready == 0 unless fastdeploy_dp:rank_disabled == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.instance }} is not ready"
          description: "See `fastdeploy-dp logs {{ $labels.rank }}`."

      - alert: RanksMissing
        # Without --nnodes, the series of a lost worker node's ranks disappear, so RankDown cannot fire for them.
        expr: >-
          count by (instance) (fastdeploy_dp:rank_ready)
          < max_over_time((count by (instance) (fastdeploy_dp:rank_ready))[1h:1m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down to {{ $value }} ranks"
          description: Unless it was scaled down, `fastdeploy-dp logs launcher` names the worker node that left.

      - alert: RankKeepsCrashing
        expr: increase(fastdeploy_dp:rank_crashes_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.instance }} keeps crashing"
          description: "The status page has the causes, and `fastdeploy-dp logs {{ $labels.rank }}` the details."

      - alert: RequestsRejected
        expr: rate(fastdeploy_dp:requests_rejected_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers with 429"
          description: Add ranks, or raise --max-concurrency if longer waits are acceptable.

      - alert: SlowFirstToken
        expr: >-
          histogram_quantile(0.95,
            sum by (instance, le) (rate(fastdeploy_dp:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 on {{ $labels.instance }} waits over {{ $value | humanizeDuration }} for its first token"
          description: Add ranks, or shorten the prompts.

      - alert: KvCacheFull
        expr: fastdeploy_dp:kv_cache_usage_perc > 0.9 and ignoring (rank) sum without (rank) (fastdeploy_dp:num_requests_waiting) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.instance }} queues requests for lack of KV cache"
          description: Give it more cache, or add ranks.
