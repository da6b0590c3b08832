# Run once in a new guest, before systemd has ever started, as an image builder's chroot would be.
busybox mkdir -p /usr/local/bin
busybox --install -s /usr/local/bin
# dpkg insists on finding this, and keylet's package has no library to register.
ln -s true /usr/local/bin/ldconfig

echo 0123456789abcdef0123456789abcdef >/etc/machine-id
: >/etc/fstab
systemd-sysusers
echo operators:x:2000: >>/etc/group

# Under emulation these would take most of a minute at each boot, and none bears on keylet.
rm /lib/systemd/system-generators/*
cd /lib/systemd/system
rm -r getty.target.wants multi-user.target.wants timers.target.wants
for unit in sysinit.target.wants/* sockets.target.wants/*; do
    case ${unit#*/} in
    systemd-journald.service | systemd-journald.socket | systemd-tmpfiles-setup.service) ;;
    *) rm "$unit" ;;
    esac
done
ln -sf multi-user.target default.target

if [ -e /packages/keylet.deb ]; then
    dpkg --install /packages/keylet.deb
else
    # The box build is one file, and needs nothing else.
    cp /packages/keylet /usr/bin
fi
