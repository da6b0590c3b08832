#!/busybox sh
# The guest's initramfs: drivers, the network, the root disk.
set -e
/busybox mkdir -p /dev /proc /root
/busybox mount -t proc proc /proc
mount -t devtmpfs devtmpfs /dev
for module in /modules/*.ko; do insmod "$module"; done

ip link set lo up
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up

mount -t ext4 -o noatime /dev/vda /root
mount --move /dev /root/dev
mount --move /proc /root/proc
exec /busybox switch_root /root /sbin/guest-init
