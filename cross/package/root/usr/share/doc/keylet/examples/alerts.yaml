# Prometheus rules for keylet's metrics. They compare timestamps with the server's own time, so they
# fire even when the file that node_exporter reads is no longer being written.
groups:
- name: keylet
  rules:
  - alert: KeyletRenewalOverdue
    expr: time() - keylet_certificate_renewal_timestamp_seconds > 3600
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.common_name }} should have been renewed over an hour ago. Run keylet doctor."
  - alert: KeyletCertificateExpired
    expr: time() > keylet_certificate_expiry_timestamp_seconds
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.common_name }} has expired, and needs a bootstrap token."
  - alert: KeyletProblem
    expr: keylet_problem{severity="problem"} == 1
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: "keylet has been held up by {{ $labels.reason }} for an hour. Run keylet status."
  - alert: KeyletWarning
    expr: keylet_problem{severity="warning"} == 1
    for: 6h
    labels: {severity: warning}
    annotations:
      summary: "keylet has warned of {{ $labels.reason }} for six hours. Run keylet status."
  # The file of metricsFile stays as it is when the daemon dies. So this needs `keylet status -o prometheus`
  # to be scraped, or node_exporter to run with --collector.systemd.
  - alert: KeyletNotRunning
    expr: keylet_running == 0 or node_systemd_unit_state{name="keylet.service", state="active"} == 0
    for: 10m
    labels: {severity: critical}
    annotations:
      summary: "The keylet daemon is not running, so nothing is renewed. Run systemctl status keylet."
