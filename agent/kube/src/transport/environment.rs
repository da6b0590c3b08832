//! `HTTPS_PROXY` and `NO_PROXY`.

use std::sync::OnceLock;

use crate::yaml::Value;

static IN_USE: OnceLock<ProxyVariables> = OnceLock::new();

/// The first may hold a password.
pub struct ProxyVariables {
    pub(super) https_proxy: Option<String>,
    pub(super) no_proxy: Option<String>,
}

impl ProxyVariables {
    pub fn get() -> &'static Self {
        let variable = |names: [&str; 2]| {
            names.into_iter().find_map(|name| std::env::var(name).ok().filter(|text| !text.is_empty()))
        };
        IN_USE.get_or_init(|| Self {
            https_proxy: variable(["HTTPS_PROXY", "https_proxy"]),
            no_proxy: variable(["NO_PROXY", "no_proxy"]),
        })
    }

    pub fn to_node(&self) -> Value {
        Value::map([
            ("httpsProxy", self.https_proxy.clone().into()),
            ("noProxy", self.no_proxy.clone().into()),
        ])
    }

    /// Uses those of another process in place of this one's. It must come before the first route is chosen.
    pub fn take_from(node: &Value) {
        let text = |member| node.text_at(member).map(str::to_owned);
        let _ = IN_USE.set(Self { https_proxy: text("httpsProxy"), no_proxy: text("noProxy") });
    }
}
