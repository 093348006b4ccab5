# Prometheus alert rules. Each kvtide service needs a `job` of its own, with "kvtide" in its name. Its gateways share it.
groups:
  - name: kvtide
    rules:
      - alert: KvtideUnreachable
        expr: up{job=~".*kvtide.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.job }} cannot be scraped"
          description: Read that coordinator's or gateway's log, and check that the network policy admits Prometheus.

      - alert: KvtideNotReady
        expr: kvtide_ready == 0
        for: 15m  # loading a large model takes minutes
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} takes no requests"
          description: It is waiting for workers, loading the model, or has no rank left. Its log says which.

      - alert: KvtideStalled
        expr: kvtide_stalled_seconds > 120
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has work, and nothing moves"
          description: "`kvtide status` says what each request waits for. Look for leases that were never released."

      - alert: KvtideRankDown
        expr: kvtide_ranks_up < kvtide_ranks_expected and kvtide_ready == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} runs with fewer ranks than it started"
          description: A rank fails to restart, or its node is gone. Read the coordinator's log.

      - alert: KvtideHostTierDown
        expr: kvtide_host_tier_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has no host tier on node {{ $labels.node }}"
          description: Its ranks recompute what they cannot keep. Check the node for kills for lack of memory.

      - alert: KvtidePartFailed
        expr: kvtide_faults{part=~"node|disk|store|events|engine|file"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has a fault in its {{ $labels.part }}"
          description: "`kvtide status` says which one, and why."

      - alert: KvtideStoreNotShared
        expr: kvtide_store_shares_epochs == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} cannot read its store's epochs, so its cache is cold"
          description: "`kvtide status` has the cause. Check the store's credentials, and the head's route to it."

      - alert: KvtideQueueNearlyFull
        expr: sum by (job) (kvtide_waiting_requests) > 0.8 * sum by (job) (kvtide_queue_limit)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is close to turning requests away"
          description: Add ranks or send less. The `cause` label of kvtide_waiting_requests says what is short.

      - alert: KvtideRequestsFailing
        expr: >-
          sum by (job) (rate(kvtide_requests_total{outcome=~"internal|unavailable|resource_exhausted"}[5m]))
          > 0.05 * sum by (job) (rate(kvtide_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} fails or refuses over 5% of its requests"
          description: The log has each failed request's id and cause.

      - alert: KvtideRecomputing
        expr: >-
          sum by (job) (rate(kvtide_recomputed_tokens_total[10m]))
          > 0.1 * sum by (job) (rate(kvtide_generated_tokens_total[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} recomputes over a tenth as many tokens as it generates"
          description: Suspended sequences lose their KV. Raise the host budget.

      - alert: KvtideCopiesFailing
        expr: increase(kvtide_failed_copies_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Copies fail on rank {{ $labels.rank }} of {{ $labels.job }}"
          description: Each costs a recompute. Run `kvtide doctor` on its node.

      - alert: KvtideGatewayFailing
        expr: >-
          sum by (job) (rate(kvtide_gateway_requests_total{status=~"500|502|503|504"}[5m]))
          > 0.05 * sum by (job) (rate(kvtide_gateway_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gateways of {{ $labels.job }} fail over 5% of their requests"
          description: Their logs have each failed request's id and cause.

      - alert: KvtideGatewayCannotReload
        expr: kvtide_gateway_file_faults > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.job }} cannot use a new certificate or key"
          description: The old one stays in force, and may expire. That gateway's log has the cause.

      - alert: KvtideGatewayWithoutLeases
        expr: sum by (job) (rate(kvtide_gateway_requests_without_lease_total{reason="service_down"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A gateway of {{ $labels.job }} cannot reach the coordinator"
          description: It sends requests to engines with no admission, and takes only the keys that it has lately verified.
