//! The control planes that tests share. Each starts on first use and is killed when the test binary
//! ends. A test keeps to its own node names and tokens, and takes a private one to do anything more.

use std::sync::{LazyLock, Mutex};

use keylet_tests::pki::KeyType;
use keylet_tests::{ControlPlane, Options, Version};

/// How long the certificates of [`short_lived`] and [`oldest`] last.
pub const SHORT_LIFETIME_SECONDS: i64 = 30;

/// A name in the serving certificate of [`kubeadm`], which resolves only where a test says so.
pub const SERVER_NAME: &str = "api.keylet.test";

macro_rules! shared {
    ($options:expr) => {{
        static PLANE: LazyLock<ControlPlane> = LazyLock::new(|| private($options));
        &PLANE
    }};
}

/// As kubeadm sets it up: RSA, automatic approval, certificates for a year.
pub fn kubeadm() -> &'static ControlPlane {
    shared!(Options {
        key_type: KeyType::Rsa,
        serving_names: vec![SERVER_NAME.into(), "2001:db8::1".into()],
        ..Options::default()
    })
}

/// A control plane that issues certificates for [`SHORT_LIFETIME_SECONDS`].
pub fn short_lived() -> &'static ControlPlane {
    shared!(Options { signing_duration: format!("{SHORT_LIFETIME_SECONDS}s"), ..Options::default() })
}

/// The oldest release that keylet supports, with short-lived certificates.
pub fn oldest() -> &'static ControlPlane {
    shared!(Options {
        version: Version::OLDEST,
        key_type: KeyType::Rsa,
        signing_duration: format!("{SHORT_LIFETIME_SECONDS}s"),
        ..Options::default()
    })
}

/// A control plane with no approver or signer, so that the test does both.
pub fn manual_signing() -> &'static ControlPlane {
    shared!(Options { auto_approve: false, csr_signer: false, ..Options::default() })
}

/// No anonymous requests, no signed discovery, and a client CA that is not the server's.
pub fn like_k3s() -> &'static ControlPlane {
    shared!(Options {
        anonymous_auth: false,
        bootstrap_signer: false,
        separate_client_ca: true,
        ..Options::default()
    })
}

/// Starts a control plane for one test alone.
pub fn private(options: Options) -> ControlPlane {
    // Starting takes all of two cores, so starting several at once gains nothing and starves the tests.
    static STARTING: Mutex<()> = Mutex::new(());
    let turn = STARTING.lock().unwrap();
    let plane = ControlPlane::start(options);
    drop(turn);
    plane.unwrap_or_else(|error| panic!("{error:#}"))
}
