//! Tests the amd64 package, installed by dpkg in a private Debian root.

use std::fs;
use std::process::Command;

use keylet_tests::{ControlPlane, Sandbox, Scratch, process};

use super::{Release, manual};

const NODE: &str = "amd64-package";

/// The root has no /sys of the host's: the serial number in it is a plain file.
const INSTALL: &str = "
    busybox mkdir -p /usr/local/bin /sys/devices/virtual/dmi/id
    busybox --install -s /usr/local/bin
    ln -s true /usr/local/bin/ldconfig
    (umask 277; echo SERIAL-1 >/sys/devices/virtual/dmi/id/product_serial)
    dpkg --install /keylet.deb
    test \"$(stat -c '%G %a' /sys/devices/virtual/dmi/id/product_serial)\" = 'keylet 440'
    test -L /etc/systemd/system/multi-user.target.wants/keylet.service
    zcat /usr/share/man/man1/keylet-join.1.gz | grep -q discovery
    for shell in bash-completion/completions/keylet zsh/vendor-completions/_keylet fish/vendor_completions.d/keylet.fish
    do grep -q rotate /usr/share/$shell; done
    for part in rustls- ring- musl; do grep -q ^$part /usr/share/doc/keylet/third-party-licences; done
    keylet config check
    sed -n 's/^#\\([a-z-]\\|  \\)/\\1/p' /etc/keylet/config.yaml >/uncommented.yaml
    grep -q ^outputs: /uncommented.yaml
    echo operators:x:2000: >>/etc/group
    keylet config check --config /uncommented.yaml
";

/// The last line lets an ordinary user remove the root afterwards.
const CHECK: &str = "
    keylet rotate
    keylet status
    test -z \"$(find /var/lib/keylet ! -user keylet)\"
    cp /var/lib/keylet/pki/kubelet-client-current.pem /identity.pem
    chown -R 0:0 /var/lib/keylet /sys
";

pub fn installs_and_joins(release: &Release, plane: &ControlPlane) {
    let directory = Scratch::new("root");
    let root = directory.join("root");
    process::run(Command::new("cp").arg("-a").arg(&release.amd64_root).arg(&root)).success();
    fs::copy(&release.amd64_package, root.join("keylet.deb")).expect("copy the package");

    let join = crate::join_arguments(plane, &plane.endpoint());
    let script = format!("{INSTALL}\nkeylet {join} --node-name {NODE}\n{CHECK}");
    let enter = r#"cd "$1"; mount --rbind /proc proc; touch dev/null; mount --bind /dev/null dev/null
        exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin chroot . /bin/sh -exc "$2""#;
    Sandbox::with_users().sh(enter, &[&root.to_string_lossy(), &script]);
    crate::assert_accepted(plane, &crate::read(root.join("identity.pem")), NODE);
    manual::assert_installed(&root);
}
