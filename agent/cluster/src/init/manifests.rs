//! The objects that joining, renewal and the controller need.

use keylet_kube::api::rbac::{Manifest, grant};
use keylet_kube::api::registry;

const SYSTEM: &str = "keylet-system";
const BOXES: &str = "system:nodes keylet:devices keylet:components";
const CONTROLLER: &str = "keylet-system/keylet-controller keylet:controllers";
/// The tokens that may enrol a node of any name.
const OPEN_TOKENS: &str =
    "system:bootstrappers:kubeadm:default-node-token system:bootstrappers:k3s:default-node-token";
const ASK: &str = "create,get,watch certificatesigningrequests@certificates.k8s.io";

/// Namespace, name, subjects and rules, as [`grant`] takes them.
const GRANTS: [[&str; 4]; 15] = [
    // A real kubelet lists as well, which this stock role allows.
    ["", "keylet:join", OPEN_TOKENS, "system:node-bootstrapper"],
    ["", "keylet:join-named", "system:bootstrappers:keylet:named", "system:node-bootstrapper"],
    [
        "",
        "keylet:approve-join",
        OPEN_TOKENS,
        "system:certificates.k8s.io:certificatesigningrequests:nodeclient",
    ],
    [
        "",
        "keylet:approve-renewal",
        "system:nodes",
        "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient",
    ],
    ["", "keylet:renew", BOXES, ASK],
    ["kube-public", "keylet:discovery", "@system:anonymous", "get configmaps cluster-info"],
    ["kube-public", "keylet:trust", BOXES, "get configmaps cluster-info,keylet-trust"],
    [registry::NAMESPACE, "keylet:records", BOXES, "get configmaps"],
    [
        "",
        "keylet:controller",
        CONTROLLER,
        "get,list,watch certificatesigningrequests@certificates.k8s.io\n\
         patch certificatesigningrequests/approval@certificates.k8s.io\n\
         approve signers@certificates.k8s.io kubernetes.io/kube-apiserver-client,\
         kubernetes.io/kube-apiserver-client-kubelet,kubernetes.io/kubelet-serving,keylet.internal/recovery-key\n\
         create subjectaccessreviews@authorization.k8s.io\n\
         get,list,watch nodes",
    ],
    ["kube-system", "keylet:controller", CONTROLLER, "get,list,watch,delete secrets"],
    ["kube-public", "keylet:controller", CONTROLLER, "list,watch,patch configmaps cluster-info"],
    ["kube-node-lease", "keylet:controller", CONTROLLER, "get leases@coordination.k8s.io"],
    [
        "default",
        "keylet:controller",
        CONTROLLER,
        "get services kubernetes\nget endpointslices@discovery.k8s.io kubernetes",
    ],
    [SYSTEM, "keylet:controller", CONTROLLER, "get,create,delete configmaps"],
    [
        registry::NAMESPACE,
        "keylet:controller",
        CONTROLLER,
        // It never patches a Lease, but can grant a box only what it has itself.
        "get,create,patch configmaps\nget,create,patch leases@coordination.k8s.io\n\
         create roles,rolebindings@rbac.authorization.k8s.io\ncreate events",
    ],
];

const RECOVERY_GRANTS: [[&str; 4]; 2] = [
    ["", "keylet:recover", "system:bootstrappers:keylet:recovery", ASK],
    [SYSTEM, "keylet:recovery-token", BOXES, "get secrets recovery-token"],
];
/// Its presence shows that recovery is on.
pub const RECOVERY_BINDING: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/keylet:recover";

/// In an order in which they can be made.
pub fn rights(with_recovery: bool) -> Vec<Manifest> {
    let mut all = vec![
        Manifest::new("v1", "Namespace", "", SYSTEM),
        Manifest::new("v1", "Namespace", "", registry::NAMESPACE),
        Manifest::new("v1", "ServiceAccount", SYSTEM, "keylet-controller"),
    ];
    for [namespace, name, subjects, rules] in
        GRANTS.iter().chain(RECOVERY_GRANTS.iter().filter(|_| with_recovery))
    {
        all.append(&mut grant(namespace, name, subjects, rules));
    }
    all
}
