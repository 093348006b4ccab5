# Prometheus alert rules. Give each kvtide service its own `job` label that contains "kvtide".
# Scrape the service's gateways under the same job.
groups:
  - name: kvtide
    rules:
      - alert: KvtideUnreachable
        expr: up{job=~".*kvtide.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }} of {{ $labels.job }}"
          description: >-
            Read the log of that coordinator or gateway, and check that the network policy admits Prometheus.

      - alert: KvtideNotReady
        expr: kvtide_ready == 0
        for: 15m  # loading a large model takes minutes
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} is not accepting requests"
          description: >-
            The coordinator is waiting for workers, the model is still loading, or every rank is down. The
            coordinator's log says which.

      - alert: KvtideStalled
        expr: kvtide_stalled_seconds > 120
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has requests, but none has made progress for two minutes"
          description: >-
            Run `kvtide status` to see what each request waits for. A common cause is a frontend that keeps its leases
            and never releases them.

      - alert: KvtideRankDown
        expr: kvtide_ranks_up < kvtide_ranks_expected and kvtide_ready == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Some ranks of {{ $labels.job }} are down"
          description: >-
            A rank keeps failing to restart, or its node is gone. Read the coordinator's log.

      - alert: KvtideHostTierDown
        expr: kvtide_host_tier_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The host memory cache of {{ $labels.job }} is down on node {{ $labels.node }}"
          description: >-
            The node's ranks must recompute any KV that does not fit on their GPUs. Check whether the host tier's
            process was killed for lack of memory.

      - alert: KvtidePartFailed
        expr: kvtide_faults{part=~"node|disk|store|events|engine|file"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A component of {{ $labels.job }} has failed: {{ $labels.part }}"
          description: >-
            Run `kvtide status` to see which one has failed, and why.

      - alert: KvtideStoreNotShared
        expr: kvtide_store_shares_epochs == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} cannot read the invalidation records in its shared store"
          description: >-
            Until it can, it does not use the KV that was cached earlier. Run `kvtide status` for the cause, and check
            the store's credentials and the head's network route to the store.

      - alert: KvtideQueueNearlyFull
        expr: sum by (job) (kvtide_waiting_requests) > 0.8 * sum by (job) (kvtide_queue_limit)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.job }} is more than 80% full"
          description: >-
            Requests are rejected once it is full. Add ranks or reduce the load. The `cause` label of
            kvtide_waiting_requests says what the requests wait for.

      - alert: KvtideRequestsFailing
        expr: >-
          sum by (job) (rate(kvtide_requests_total{outcome=~"internal|unavailable|resource_exhausted"}[5m]))
          > 0.05 * sum by (job) (rate(kvtide_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} fails or rejects more than 5% of its requests"
          description: >-
            The coordinator's log has the id and the cause of each failed request.

      - alert: KvtideRecomputing
        expr: >-
          sum by (job) (rate(kvtide_recomputed_tokens_total[10m]))
          > 0.1 * sum by (job) (rate(kvtide_generated_tokens_total[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} recomputes more than one token for every ten that it generates"
          description: >-
            Host memory is too small to keep the KV of suspended requests. Raise --host-size, which is hostSize in the
            chart.

      - alert: KvtideCopiesFailing
        expr: increase(kvtide_failed_copies_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "KV copies between GPU and host memory are failing on rank {{ $labels.rank }} of {{ $labels.job }}"
          description: >-
            The KV of each failed copy must be recomputed. Run `kvtide doctor` on that rank's node.

      - alert: KvtideGatewayFailing
        expr: >-
          sum by (job) (rate(kvtide_gateway_requests_total{status=~"500|502|503|504"}[5m]))
          > 0.05 * sum by (job) (rate(kvtide_gateway_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gateways of {{ $labels.job }} answer more than 5% of their requests with a 5xx"
          description: >-
            The gateways' logs have the id and the cause of each failed request.

      - alert: KvtideGatewayCannotReload
        expr: kvtide_gateway_file_faults > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} of {{ $labels.job }} cannot load a changed certificate or key"
          description: >-
            The gateway keeps using the old one, which may expire. Its log has the cause.

      - alert: KvtideGatewayWithoutLeases
        expr: sum by (job) (rate(kvtide_gateway_requests_without_lease_total{reason="service_down"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A gateway of {{ $labels.job }} cannot reach the coordinator"
          description: >-
            The gateway sends requests to random engines without admission control, and accepts only the API keys that
            were verified in the last hour.
