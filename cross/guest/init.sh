#!/bin/sh
# The guest's first process. It gives the host a root shell, in which a scenario can change the disk
# as an image builder would. When that shell exits, systemd boots, with a second shell beside it.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin
mount -t sysfs sysfs /sys
until set -- /dev/vport*p1; [ -e "$1" ]; do busybox sleep 0.1; done
exec 3<>"$1"

echo ready >&3
sh <&3 >&3 2>&3

echo ready >&3
sh <&3 >&3 2>&3 &
exec /lib/systemd/systemd 3>&-
