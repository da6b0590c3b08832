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

# How often to make sure that the cluster still accepts the identity, or off.
#checkIn: 6h

# What to do when the state turns up on a board with another serial: warn, refuse or enroll.
#onHardwareChange: warn

# Copies of the identity for other programs, and a command to run after each change. A group, or
# a directory outside /run/keylet and /var/lib/keylet, needs the drop-in from
# /usr/share/doc/keylet/examples/outputs.conf.
#outputs:
#- dir: /run/keylet/admin
#  group: operators
#  onChange: [/usr/local/bin/reload-tool]

# A local API endpoint that always uses the current identity. Its group needs the drop-in too.
#localProxy:
#  listen: unix:/run/keylet/api.sock
#  group: operators
