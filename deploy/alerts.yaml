groups:
  - name: argotether
    rules:
      - alert: ArgotetherNotReady
        expr: argotether_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Target {{ $labels.target }} cannot reach Argo CD. /readyz says why."
      - alert: ArgotetherWriteOutcomeUnknown
        expr: increase(argotether_writes_unknown_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A write to {{ $labels.target }} may or may not have happened. The log says how to check."
      - alert: ArgotetherLinkFlapping
        expr: increase(argotether_outages_total[15m]) > 10
        labels: {severity: info}
        annotations:
          summary: "Target {{ $labels.target }} keeps losing its link."
      - alert: ArgotetherQueueStuck
        expr: argotether_queued_syncs > 0
        for: 20m
        labels: {severity: info}
        annotations:
          summary: "Syncs for {{ $labels.target }} have been waiting for 20 minutes. `argotether status` says for what."
