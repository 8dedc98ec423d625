# Name this file under `rule_files` in prometheus.yml, and scrape `vnpu metrics --serve` as the job "vnpu".
groups:
  - name: vnpu
    rules:
      - alert: VnpuNotReporting
        expr: up{job="vnpu"} == 0 or time() - vnpu_sample_timestamp_seconds > 120
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} gives no fresh figures."}

      - alert: VnpuCardUnavailable
        expr: vnpu_card_state{state="unavailable"} == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The card {{ $labels.card }} is unavailable. `vnpu card-info` says why."}

      - alert: VnpuCardTooHot
        expr: vnpu_card_temperature_celsius > 90
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The card {{ $labels.card }} is at {{ $value }} °C."}

      # The rules about slices take `owner` from vnpu_slice_info, for Alertmanager to route by.
      - alert: VnpuSliceUnavailable
        expr: (vnpu_slice_state{state="unavailable"} == 1) * on (instance, slice) group_left (card, owner) vnpu_slice_info
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The slice {{ $labels.slice }} is unavailable. `vnpu slice-info` says why."}

      - alert: VnpuWorkerFailed
        expr: (increase(vnpu_slice_worker_failures_total[5m]) > 0) * on (instance, slice) group_left (card, owner) vnpu_slice_info
        labels: {severity: warning}
        annotations: {summary: "The worker of {{ $labels.slice }} crashed or was killed, and its calls failed."}

      - alert: VnpuSliceOutOfMemory
        expr: (increase(vnpu_slice_memory_refusals_total[5m]) > 0) * on (instance, slice) group_left (card, owner) vnpu_slice_info
        labels: {severity: warning}
        annotations: {summary: "The slice {{ $labels.slice }} refused a call for lack of memory."}

      - alert: VnpuSliceUnderServed
        expr: (vnpu_slice_shortfall_ratio > 0.2) * on (instance, slice) group_left (card, owner) vnpu_slice_info
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The slice {{ $labels.slice }} has work, and lacks {{ $value | humanizePercentage }} of its share."}
