# Prometheus rules for the metrics of `keylet controller --listen`. Every replica serves the whole fleet, so each
# rule takes the maximum over them. They suit one cluster: for several, add your cluster label to each `by` and `on`.
groups:
- name: keylet-fleet
  rules:
  - alert: KeyletBoxSilent
    expr: max by (box) (keylet_fleet_box_silent) == 1
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.box }} has stopped checking in. Run keylet fleet show {{ $labels.box }}."
  # A box with a short certificate always ends within a week, so this waits for a sign that it is not renewing.
  - alert: KeyletBoxWillBeStranded
    expr: |
      max by (box) (keylet_fleet_box_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
      and on (box) max by (box) (keylet_fleet_box_can_recover) == 0
      and on (box) keylet_fleet_box_problem
    for: 15m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.box }} has a problem and cannot recover, and its certificate ends within a week."
  - alert: KeyletBoxProblem
    expr: max by (box, reason) (keylet_fleet_box_problem{reason!~"Silent|Overdue|Expired"}) == 1
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.box }} has reported {{ $labels.reason }} for an hour."
  - alert: KeyletBoxRecovered
    expr: time() - max by (box) (keylet_fleet_box_last_recovery_timestamp_seconds) < 3600
    labels: {severity: info}
    annotations:
      summary: "{{ $labels.box }} came back with its recovery key. If it should be gone, retire it."
  - alert: KeyletStrangerWaiting
    expr: max(keylet_fleet_boxes{state="waiting"}) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} names that are not on the inventory wait to enrol. Run keylet fleet list."
  - alert: KeyletControllerDown
    expr: absent(keylet_controller_ready == 1)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "No keylet controller is ready, so no device enrols or renews, and no box recovers."
  - alert: KeyletCsrPending
    expr: max(keylet_controller_oldest_pending_csr_age_seconds) > 900
    labels: {severity: warning}
    annotations:
      summary: "A CSR has been pending for over 15 minutes. Run kubectl get csr."
  - alert: KeyletClusterUnsafe
    expr: max(keylet_controller_cluster_unsafe) == 1
    labels: {severity: critical}
    annotations:
      summary: "A token can get a certificate that keylet would refuse. Run keylet cluster check."
