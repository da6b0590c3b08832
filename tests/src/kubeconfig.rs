//! Kubeconfigs with one cluster and one user.

use std::fmt;

use serde_json::{Value, json};

use crate::pki::{CertifiedKey, base64};

/// A builder for a kubeconfig with one cluster and one user. It displays as block-style YAML.
#[derive(Clone)]
pub struct Kubeconfig {
    cluster: Value,
    user: Value,
}

impl Kubeconfig {
    pub fn new(server: &str, ca_pem: &str) -> Kubeconfig {
        let cluster = json!({"server": server, "certificate-authority-data": base64(ca_pem)});
        Kubeconfig { cluster, user: json!({}) }
    }

    /// Sets a member of the cluster; null removes it.
    pub fn cluster(mut self, key: &str, value: impl Into<Value>) -> Kubeconfig {
        self.cluster[key] = value.into();
        self
    }

    /// Sets a member of the user; null removes it.
    pub fn user(mut self, key: &str, value: impl Into<Value>) -> Kubeconfig {
        self.user[key] = value.into();
        self
    }

    pub fn server(self, url: &str) -> Kubeconfig {
        self.cluster("server", url)
    }

    pub fn ca_file(self, path: &str) -> Kubeconfig {
        self.cluster("certificate-authority-data", Value::Null).cluster("certificate-authority", path)
    }

    pub fn token(self, token: &str) -> Kubeconfig {
        self.user("token", token)
    }

    pub fn pair(self, pair: &CertifiedKey) -> Kubeconfig {
        self.user("client-certificate-data", base64(pair.certificate.pem()))
            .user("client-key-data", base64(pair.key.pem()))
    }

    /// The form in `cluster-info`: one cluster without a name, and no user.
    pub fn cluster_info(&self) -> String {
        let cluster = block(&self.cluster);
        format!("apiVersion: v1\nkind: Config\nclusters:\n- name: \"\"\n  cluster:{cluster}\nusers: null\n")
    }
}

impl fmt::Display for Kubeconfig {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "apiVersion: v1\nkind: Config\ncurrent-context: rig")?;
        writeln!(formatter, "contexts:\n- name: rig\n  context:\n    cluster: rig\n    user: rig")?;
        writeln!(formatter, "clusters:\n- name: rig\n  cluster:{}", block(&self.cluster))?;
        writeln!(formatter, "users:\n- name: rig\n  user:{}", block(&self.user))
    }
}

fn block(object: &Value) -> String {
    let members = object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let lines: String = members.map(|(key, value)| format!("\n    {key}: {value}")).collect();
    if lines.is_empty() { " {}".into() } else { lines }
}
