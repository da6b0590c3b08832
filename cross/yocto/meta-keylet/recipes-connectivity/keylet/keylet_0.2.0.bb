# nooelint: oelint.var.mandatoryvar.HOMEPAGE,oelint.var.suggestedvar.BUGTRACKER,oelint.var.bbclassextend
# The project has no web address to give, and a binary for the target has no native variant.

# Packages the static binary that `cargo xtask dist` has built. Copy target/dist to files/ beside
# this recipe. The recipe is linted, and has never been built.

SUMMARY = "Kubernetes identity agent for small Linux boxes"
DESCRIPTION = "keylet enrols a box with a bootstrap token, renews its client certificate through the \
               CertificateSigningRequest API and hands the identity to local programs."
SECTION = "net"
CVE_PRODUCT = "keylet"
# This is keylet's own licence. The file third-party-licences has the terms of what is linked in.
LICENSE = "Apache-2.0"
LIC_FILES_CHKSUM = "file://usr/share/doc/keylet/LICENSE;md5=3b83ef96387f14655fc854ddc3c6bd57"

KEYLET_ARM_TRIPLE = "${@bb.utils.contains_any('TUNE_FEATURES', 'armv7a armv7ve', 'armv7', 'arm', d)}-unknown-linux-musleabihf"
KEYLET_TRIPLE = "${@d.getVar('KEYLET_ARM_TRIPLE') if d.getVar('TARGET_ARCH') == 'arm' else d.getVar('TARGET_ARCH') + '-unknown-linux-musl'}"

SRC_URI = "file://keylet-${PV}-${KEYLET_TRIPLE}.tar.gz \
           file://${KEYLET_TRIPLE}/box/keylet \
           "

S = "${WORKDIR}/keylet-${PV}-${KEYLET_TRIPLE}"

inherit systemd useradd

COMPATIBLE_HOST = "(aarch64|arm|x86_64)-.*-linux.*"

# The box build is the default. Add "cluster" for the full build.
PACKAGECONFIG ??= ""
PACKAGECONFIG[cluster] = ""

SYSTEMD_SERVICE:${PN} = "keylet.service"

USERADD_PACKAGES = "${PN}"
GROUPADD_PARAM:${PN} = "--system tss"
USERADD_PARAM:${PN} = "--system --user-group --groups tss --no-create-home --home-dir ${localstatedir}/lib/keylet --shell /bin/false keylet"

do_configure[noexec] = "1"
do_compile[noexec] = "1"

# The units and scripts name /usr/bin/keylet and /etc/keylet, which are the usual values of these variables.
do_install() {
    if ${@bb.utils.contains('PACKAGECONFIG', 'cluster', 'true', 'false', d)}; then
        install -D -m 0755 ${S}/usr/bin/keylet ${D}${bindir}/keylet
    else
        install -D -m 0755 ${WORKDIR}/${KEYLET_TRIPLE}/box/keylet ${D}${bindir}/keylet
    fi
    install -D -m 0644 -t ${D}${sysconfdir}/keylet ${S}/etc/keylet/config.yaml
    install -D -m 0644 -t ${D}${nonarch_base_libdir}/udev/rules.d ${S}/usr/lib/udev/rules.d/*

    if ${@bb.utils.contains('DISTRO_FEATURES', 'systemd', 'true', 'false', d)}; then
        install -D -m 0644 -t ${D}${systemd_system_unitdir} ${S}/usr/lib/systemd/system/*
        install -D -m 0644 -t ${D}${nonarch_libdir}/tmpfiles.d ${S}/usr/lib/tmpfiles.d/*
    else
        install -D -m 0755 -t ${D}${sbindir} ${S}/usr/share/doc/keylet/examples/busybox/keylet-service
    fi

    install -D -m 0644 -t ${D}${mandir}/man1 ${S}/usr/share/man/man1/*
    install -d ${D}${docdir}
    cp -R --no-preserve=ownership ${S}/usr/share/doc/keylet ${D}${docdir}
}

FILES:${PN} += "${nonarch_libdir}/tmpfiles.d ${systemd_system_unitdir}"
CONFFILES:${PN} = "${sysconfdir}/keylet/config.yaml"

# The binary arrives stripped, and was not linked with this distribution's flags.
# nooelint: oelint.vars.insaneskip
INSANE_SKIP:${PN} += "already-stripped ldflags"
