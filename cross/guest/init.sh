#!/bin/sh
# The guest's first process. It gives the host a root shell, in which a scenario can change the disk
# as an image builder would. When that shell exits, init starts, with a second shell beside it.
# That is systemd, unless the scenario has replaced it.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin
mount -t sysfs sysfs /sys
until set -- /dev/vport*p1; [ -e "$1" ]; do busybox sleep 0.1; done
exec 3<>"$1"

echo ready >&3
sh <&3 >&3 2>&3

echo ready >&3
sh <&3 >&3 2>&3 &
exec /sbin/init 3>&-
