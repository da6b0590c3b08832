//! The objects that `kubeadm init` and `kubeadm token create` would make.

use serde_json::{Value, json};

use super::{CLUSTER_INFO, ControlPlane};
use crate::clock::{self, DAY};
use crate::http::Message;
use crate::{pki, process, wait};

/// The group of kubeadm's tokens.
pub const TOKEN_GROUP: &str = "system:bootstrappers:kubeadm:default-node-token";
/// Tokens of this group may ask for a certificate, but nothing approves their requests.
pub const MANUAL_GROUP: &str = "system:bootstrappers:manual";

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

impl ControlPlane {
    /// A new bootstrap token that works at once and lasts a day.
    pub fn token(&self) -> String {
        self.token_in(TOKEN_GROUP)
    }

    pub fn token_in(&self, group: &str) -> String {
        let token = format!("{}.{}", pki::random_hex(6), pki::random_hex(16));
        self.create_token(&token, group);
        token
    }

    pub fn create_token(&self, token: &str, group: &str) {
        let (id, secret) = token.split_once('.').expect("a token of two parts");
        let object = json!({
            "metadata": {"name": format!("bootstrap-token-{id}")},
            "type": "bootstrap.kubernetes.io/token",
            "stringData": {
                "token-id": id,
                "token-secret": secret,
                "expiration": clock::format(clock::now() + DAY),
                "usage-bootstrap-authentication": "true",
                "usage-bootstrap-signing": "true",
                "auth-extra-groups": group,
            },
        });
        self.create("/api/v1/namespaces/kube-system/secrets", &object);
        wait::until("the new token to be accepted", || self.accepts(token));
        if self.options.bootstrap_signer {
            let signature = format!("jws-kubeconfig-{id}");
            wait::until("cluster-info to be signed", || {
                self.get(CLUSTER_INFO)["data"][&signature].is_string()
            });
        }
    }

    /// Waits until the signatures in `cluster-info` are those of its last edit. Signing a new token renews them all.
    pub fn wait_for_signatures(&self) {
        self.token();
    }

    /// Creates the object at `path`, or replaces it. Returns its resourceVersion.
    pub fn put(&self, path: &str, object: &Value) -> Value {
        let ((collection, name), mut object) = (path.rsplit_once('/').expect("a path"), object.clone());
        object["metadata"]["name"] = name.into();
        let reply = self.try_admin(Message::request("PUT", path).with_json(&object)).expect("a reply");
        let mut stored =
            if reply.status == 404 { self.create(collection, &object) } else { reply.success().json() };
        stored["metadata"]["resourceVersion"].take()
    }

    pub fn put_secret(&self, namespace: &str, name: &str, data: &[(&str, &str)]) -> Value {
        let path = format!("/api/v1/namespaces/{namespace}/secrets/{name}");
        self.put(&path, &json!({"stringData": Value::from_iter(data.iter().copied())}))
    }

    /// Makes `namespace`, with a RoleBinding `reader` that lets `user` get and watch its Secrets and ConfigMaps.
    pub fn allow_reading(&self, namespace: &str, user: &str) {
        let rbac = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}");
        let rule =
            json!({"apiGroups": [""], "resources": ["secrets", "configmaps"], "verbs": ["get", "watch"]});
        let binding = json!({"roleRef": {"kind": "Role", "name": "reader"}, "subjects": [{"kind": "User", "name": user}]});
        self.put(&format!("/api/v1/namespaces/{namespace}"), &json!({}));
        self.put(&format!("{rbac}/roles/reader"), &json!({"rules": [rule]}));
        self.put(&format!("{rbac}/rolebindings/reader"), &binding);
    }

    /// The server's cache goes on accepting a recently used token for 10 s.
    pub fn delete_token(&self, token: &str) {
        self.delete(&format!("/api/v1/namespaces/kube-system/secrets/bootstrap-token-{}", &token[..6]));
    }

    pub fn accepts(&self, token: &str) -> bool {
        self.request_with(token, Message::get("/api")).expect("reach the API server").status != 401
    }

    /// What the real `kubeadm token create --print-join-command` prints.
    pub fn kubeadm_join_line(&self) -> String {
        let mut kubeadm = self.tool("kubeadm");
        // Without a version in a configuration file, kubeadm may ask the internet for one.
        let api = if self.options.version == crate::Version::OLDEST { "v1beta3" } else { "v1beta4" };
        let configuration = format!(
            "apiVersion: kubeadm.k8s.io/{api}\nkind: ClusterConfiguration\nkubernetesVersion: v{}\n---\n\
             apiVersion: kubeadm.k8s.io/{api}\nkind: InitConfiguration\n\
             localAPIEndpoint: {{advertiseAddress: 192.0.2.1}}\n\
             nodeRegistration: {{name: rig, criSocket: \"unix:///nonexistent\"}}\n",
            self.options.version.0
        );
        let file = self.directory.write(format!("kubeadm-{}.yaml", pki::random_hex(8)), configuration);
        kubeadm.args(["token", "create", "--print-join-command", "--config"]).arg(file);
        process::run(kubeadm.arg("--kubeconfig").arg(self.admin_kubeconfig())).success().stdout.trim().into()
    }

    /// Gives `group` the cluster role `role`.
    pub fn bind(&self, role: &str, group: &str) {
        let binding = json!({
            "metadata": {"name": format!("{role}:{group}")},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "Group", "name": group}],
        });
        self.create(&format!("{RBAC}/clusterrolebindings"), &binding);
    }

    pub(super) fn create_kubeadm_objects(&self) {
        let data = json!({"kubeconfig": self.kubeconfig().cluster_info()});
        let cluster_info = json!({"metadata": {"name": "cluster-info"}, "data": data});
        self.create("/api/v1/namespaces/kube-public/configmaps", &cluster_info);
        if self.options.rbac {
            self.publish_cluster_info();
            self.bind("system:node-bootstrapper", TOKEN_GROUP);
            self.bind("system:node-bootstrapper", MANUAL_GROUP);
        }
        if self.options.auto_approve {
            let requests = "system:certificates.k8s.io:certificatesigningrequests";
            self.bind(&format!("{requests}:nodeclient"), TOKEN_GROUP);
            self.bind(&format!("{requests}:selfnodeclient"), "system:nodes");
        }
    }

    fn publish_cluster_info(&self) {
        let name = "kubeadm:bootstrap-signer-clusterinfo";
        let rule = json!({"apiGroups": [""], "resources": ["configmaps"], "resourceNames": ["cluster-info"], "verbs": ["get"]});
        let role = json!({"metadata": {"name": name}, "rules": [rule]});
        let binding = json!({
            "metadata": {"name": name},
            "roleRef": {"kind": "Role", "name": name},
            "subjects": [{"kind": "User", "name": "system:anonymous"}],
        });
        self.create(&format!("{RBAC}/namespaces/kube-public/roles"), &role);
        self.create(&format!("{RBAC}/namespaces/kube-public/rolebindings"), &binding);
    }
}
