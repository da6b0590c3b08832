# `cargo xtask dist` fills in the version, and supplies the finished files as files.tar.

# Package the files as they are: no stripping, recompressing or debug package.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# Every rpm can read gzip.
%global _binary_payload w9.gzdio
# Record nothing of the building machine or of the time.
%global _buildhost reproducible
%global source_date_epoch_from_changelog 0
%global use_source_date_epoch_as_buildtime 1
%global build_mtime_policy clamp_to_source_date_epoch

Name: keylet
Version: @VERSION@
Release: 1
Summary: Kubernetes identity agent for small Linux boxes
License: Apache-2.0
Source0: files.tar
# The binary is static, and the scripts among the examples need not be runnable.
AutoReqProv: no
Requires: systemd
Requires(post): systemd
Requires(preun): systemd

%description
keylet enrols a box with a bootstrap token, renews its client certificate
through the CertificateSigningRequest API and hands the identity to local
programs. It is one static binary and runs no pods.

%install
tar -xpf %{SOURCE0} --no-same-owner -C %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

# In each scriptlet, $1 is the number of versions that will be installed afterwards.
%post
systemd-sysusers keylet.conf || exit
# In an image builder's chroot this may lack /proc. Every boot runs it again.
systemd-tmpfiles --create keylet.conf || true

# A TPM that is there already would get its group only at the next boot.
if [ -d /run/udev ]; then
    udevadm control --reload || true
    udevadm trigger --subsystem-match=tpmrm || true
fi

# An upgrade leaves a service that the operator has disabled or stopped as it is.
if [ "$1" -eq 1 ]; then
    systemctl --no-reload --quiet preset keylet.service || true
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    if [ "$1" -gt 1 ]; then
        systemctl try-restart keylet.service keylet-controller.service || true
    elif systemctl --quiet is-enabled keylet.service; then
        systemctl start keylet.service || true
    fi
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --no-reload --quiet disable keylet.service keylet-controller.service || true
    if [ -d /run/systemd/system ]; then
        systemctl stop keylet-bootstrap.path keylet-controller.service keylet-wait.service keylet.service || true
    fi
fi

# The identity stays, and so does the user that owns it.
%postun
if [ "$1" -eq 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi

%files
%defattr(-,root,root,755)
%dir /etc/keylet
%config(noreplace) /etc/keylet/config.yaml
/usr/bin/keylet
/usr/lib/systemd/system/*
/usr/lib/systemd/system-preset/*
/usr/lib/sysusers.d/*
/usr/lib/tmpfiles.d/*
/usr/lib/udev/rules.d/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man1/*
%dir /usr/share/doc/keylet
%doc /usr/share/doc/keylet/README.md
%doc /usr/share/doc/keylet/examples
%doc /usr/share/doc/keylet/manual
%license /usr/share/doc/keylet/LICENSE
%license /usr/share/doc/keylet/third-party-licences
