//! The proxy settings in the environment: `HTTPS_PROXY` and `NO_PROXY`.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

static IN_USE: OnceLock<ProxyVariables> = OnceLock::new();

/// The values of `HTTPS_PROXY` and `NO_PROXY`. It is not `Debug`, since the first may hold a password.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyVariables {
    pub(super) https_proxy: Option<String>,
    pub(super) no_proxy: Option<String>,
}

impl ProxyVariables {
    /// The values that this process uses: those of its environment, unless [`ProxyVariables::install`] came
    /// first.
    pub fn get() -> &'static Self {
        let variable = |names: [&str; 2]| {
            names.into_iter().find_map(|name| std::env::var(name).ok().filter(|text| !text.is_empty()))
        };
        IN_USE.get_or_init(|| Self {
            https_proxy: variable(["HTTPS_PROXY", "https_proxy"]),
            no_proxy: variable(["NO_PROXY", "no_proxy"]),
        })
    }

    /// Uses these, such as the daemon's, in place of this process's own. Call it before any route is chosen.
    pub fn install(self) {
        let _ = IN_USE.set(self);
    }
}
