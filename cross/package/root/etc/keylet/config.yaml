# keylet's configuration. Every key is optional, and a flag on the command line beats this file.
# After an edit: keylet config check && sudo systemctl reload keylet

# The name to enrol under; it is fixed from then on. Placeholders: {hostname}, which is the
# default, {serial} and {mac:INTERFACE}.
#nodeName: gw-{serial}

# Where to look for a token whenever there is no usable identity. The file need not exist.
#bootstrapKubeconfig: /etc/keylet/bootstrap.kubeconfig

# API servers to try in turn, in place of the one that was joined. The identity is kept.
#servers: [https://api.example.com:6443]

# When to renew: a share of the time that the certificate had left when issued, or a duration (7d).
#renewAfter: 50%

# The lifetime to ask for. Without it the cluster's signer decides.
#expirationSeconds: 2592000

# How often to report to the cluster and look for a new CA, or off.
#checkIn: 6h

# What to do when the state turns up on a board with another serial: warn, refuse or enroll.
#onHardwareChange: warn

# Where the box's keys are made: file, or tpm so that a copy of this disk is useless. A key in
# a TPM cannot be handed out through outputs.
#keyStore: file
#tpmDevice: /dev/tpmrm0

# Where to keep metrics for node_exporter. The directory needs the drop-in that is named below.
#metricsFile: /var/lib/prometheus/node-exporter/keylet.prom

# Show the box as a Node. Each Node takes one of the cluster's pod address ranges: 256 use up a /16.
#node:
#  register: true
#  heartbeat: 15s
#  labels: {site: depot-7}
#  taints: ["site=depot-7:NoSchedule"]

# Copies of the identity for other programs, and a command to run after each change. A group, or
# a directory outside /run/keylet and /var/lib/keylet, needs the drop-in from
# /usr/share/doc/keylet/examples/outputs.conf.
#outputs:
#- dir: /run/keylet/admin
#  group: operators
#  onChange: [/usr/local/bin/reload-tool]

# Further certificates: an identity for one program alone, and one to serve TLS with. Each takes
# group and onChange as an output does.
#certificates:
#- app: telemetry
#  dir: /var/lib/keylet/telemetry
#- signerName: kubernetes.io/kubelet-serving
#  dir: /var/lib/keylet/serving

# Service-account tokens, kept fresh in files. Without app, the box's own identity asks for them.
#tokens:
#- serviceAccount: edge/telemetry
#  app: telemetry
#  audience: broker
#  file: /run/keylet/broker.token

# Secrets and ConfigMaps, with a file for each key. {name} is the box's name. Each takes group and
# onChange as an output does. Without refresh, a change arrives at the next check-in.
#volumes:
#- secret: edge/{name}
#  dir: /var/lib/keylet/secret
#  refresh: watch

# A local API endpoint that always uses the current identity. Its group needs the drop-in too.
#localProxy:
#  listen: unix:/run/keylet/api.sock
#  group: operators

# Who is told of enrolments, rotations and problems. Each entry may have a caBundle.
#webhooks:
#- url: http://127.0.0.1:9000/events
#- service: {namespace: ops, name: alerts, port: 443, path: /keylet}

# The way to webhooks that are Services. Nothing else goes through it.
#serviceTunnel: socks5://127.0.0.1:1080
