//! The namespaces, the ServiceAccount and the RBAC that joining, renewal and the controller need.

use keylet_kube::identity::Identity;
use keylet_kube::pki::{CertificateSpec, RecoveryKey, TokenAccount, TpmAnswer};

use super::stock_bindings::BOOTSTRAPPER;
use crate::api::bootstrap_token::{NAMED_GROUP, RECOVERY_GROUP};
use crate::api::grant::{self, cluster_role, cluster_role_binding, role};
use crate::api::manifest::{Kind, Manifest};
use crate::api::rbac::Verb::{Approve, Create, Delete, Get, List, Patch, Watch};
use crate::api::rbac::api_group::{AUTHORIZATION, CERTIFICATES, COORDINATION, CORE, DISCOVERY, RBAC};
use crate::api::rbac::{PolicyRule, Subject};
use crate::api::{SYSTEM_NAMESPACE, controller_lease, record};

/// All of them, in an order in which they can be created. `stock_bindings` depend on the cluster.
pub fn all(stock_bindings: Vec<Manifest>, with_recovery: bool) -> Vec<Manifest> {
    let mut all = vec![
        Manifest::new(Kind::Namespace, None, SYSTEM_NAMESPACE),
        Manifest::new(Kind::Namespace, None, record::NAMESPACE),
        Manifest::new(Kind::ServiceAccount, Some(SYSTEM_NAMESPACE), grant::CONTROLLER_ACCOUNT),
        controller_lease::manifest(),
    ];
    all.extend(stock_bindings);
    all.push(cluster_role_binding("keylet:join-named", &[Subject::group(NAMED_GROUP)], BOOTSTRAPPER));
    all.extend(box_rights());
    all.extend(controller_rights());
    all.extend(account_token_objects());
    if with_recovery {
        all.extend(recovery_rights());
    }
    all
}

fn box_rights() -> Vec<Manifest> {
    let get_config_maps = |names| [PolicyRule::new(&[Get], CORE, &["configmaps"]).named(names)];
    let tokens = ["system:bootstrappers", TokenAccount::GROUP].map(Subject::group);
    [
        cluster_role("keylet:renew", &boxes(), &[request_certificates()]),
        // A box reads the limit on lifetimes there before it has a certificate.
        role("kube-public", "keylet:max-lifetime", &tokens, &get_config_maps(&["keylet-trust"])),
        role("kube-public", "keylet:trust", &boxes(), &get_config_maps(&["cluster-info", "keylet-trust"])),
        role(
            record::NAMESPACE,
            "keylet:records",
            &boxes(),
            &[PolicyRule::new(&[Get], CORE, &["configmaps"])],
        ),
    ]
    .concat()
}

fn controller_rights() -> Vec<Manifest> {
    const NAME: &str = "keylet:controller";
    let subjects = grant::controller_subjects();
    let in_namespace = |namespace, rules: &[PolicyRule]| role(namespace, NAME, &subjects, rules);
    let signers = [
        CertificateSpec::CLIENT_SIGNER,
        CertificateSpec::NODE_SIGNER,
        CertificateSpec::SERVING_SIGNER,
        RecoveryKey::SIGNER,
        TpmAnswer::SIGNER,
    ];
    let cluster_wide = [
        PolicyRule::new(&[Get, List, Watch, Patch], CERTIFICATES, &["certificatesigningrequests"]),
        PolicyRule::new(&[Patch], CERTIFICATES, &["certificatesigningrequests/approval"]),
        PolicyRule::new(&[Approve], CERTIFICATES, &["signers"]).named(&signers),
        PolicyRule::new(&[Create], AUTHORIZATION, &["subjectaccessreviews"]),
        PolicyRule::new(&[Get, List, Watch], CORE, &["nodes"]),
    ];
    let cluster_info = [
        PolicyRule::new(&[List, Watch, Patch], CORE, &["configmaps"]).named(&["cluster-info"]),
        PolicyRule::new(&[Get], CORE, &["configmaps"]).named(&["keylet-trust"]),
    ];
    let api_server_addresses = [
        PolicyRule::new(&[Get], CORE, &["services"]).named(&["kubernetes"]),
        PolicyRule::new(&[Get], DISCOVERY, &["endpointslices"]).named(&["kubernetes"]),
    ];
    let own_objects = [
        PolicyRule::new(&[Get, Create, Delete, Patch], CORE, &["configmaps"]),
        PolicyRule::new(&[Patch], COORDINATION, &["leases"]).named(&[controller_lease::NAME]),
    ];
    let fleet = [
        PolicyRule::new(&[Get, List, Watch, Create, Patch], CORE, &["configmaps"]),
        // The controller never patches a Lease, but RBAC lets it grant a box only the rights that it has itself.
        PolicyRule::new(&[Get, List, Watch, Create, Patch], COORDINATION, &["leases"]),
        PolicyRule::new(&[Create], RBAC, &["roles", "rolebindings"]),
        PolicyRule::new(&[Create], CORE, &["events"]),
    ];
    [
        cluster_role(NAME, &subjects, &cluster_wide),
        in_namespace("kube-system", &[PolicyRule::new(&[Get, List, Watch, Delete], CORE, &["secrets"])]),
        in_namespace("kube-public", &cluster_info),
        in_namespace("kube-node-lease", &[PolicyRule::new(&[Get, List, Watch], COORDINATION, &["leases"])]),
        in_namespace("default", &api_server_addresses),
        in_namespace(SYSTEM_NAMESPACE, &own_objects),
        in_namespace(record::NAMESPACE, &fleet),
    ]
    .concat()
}

/// The namespace of keylet's service-account tokens, their right to submit CSRs, and the controller's to check them.
fn account_token_objects() -> Vec<Manifest> {
    let accounts = [PolicyRule::new(&[Get, List, Delete], CORE, &["serviceaccounts"])];
    let mut all = vec![Manifest::new(Kind::Namespace, None, TokenAccount::NAMESPACE)];
    all.extend(role(TokenAccount::NAMESPACE, "keylet:controller", &grant::controller_subjects(), &accounts));
    all.extend(cluster_role(
        grant::TOKENS_ROLE,
        &[Subject::group(TokenAccount::GROUP)],
        &[request_certificates()],
    ));
    all
}

fn recovery_rights() -> Vec<Manifest> {
    let get_token = PolicyRule::new(&[Get], CORE, &["secrets"]).named(&["recovery-token"]);
    [
        cluster_role(grant::RECOVERY_ROLE, &[Subject::group(RECOVERY_GROUP)], &[request_certificates()]),
        role(SYSTEM_NAMESPACE, "keylet:recovery-token", &boxes(), &[get_token]),
    ]
    .concat()
}

fn boxes() -> [Subject; 3] {
    [Identity::NODES, Identity::DEVICES, Identity::COMPONENTS].map(Subject::group)
}

fn request_certificates() -> PolicyRule {
    PolicyRule::new(&[Create, Get, Watch], CERTIFICATES, &["certificatesigningrequests"])
}
