//! Prepared disks and shared assertions for the tests of the store.

use std::path::PathBuf;
use std::sync::Arc;

use keylet::store::{PendingKey, Store, StoreError, StoredCertificate, StoredState};
use keylet_kube::kubeconfig::{KubeconfigSource, write};
use keylet_kube::pki::CertifiedKey;
use keylet_kube::transport::Endpoint;
use keylet_model::disk::{Entry, ModelDisk};
use keylet_model::fixtures::{Authority, layout, store};

/// A certificate with its key, and the endpoint that it belongs to.
pub type Identity = Option<(CertifiedKey, Endpoint)>;

pub fn certificate(cluster: u64, number: u64) -> StoredCertificate {
    Authority::new(cluster).certificate(number)
}

pub fn active_endpoint(cluster: u64) -> Endpoint {
    Authority::new(cluster).endpoint
}

pub fn identity(cluster: u64, number: u64) -> Identity {
    Some((certificate(cluster, number).pair, active_endpoint(cluster)))
}

pub fn identity_in(state: &StoredState) -> Identity {
    let pair = state.current.clone()?.pair;
    Some((pair, state.active_endpoint.clone().expect("a certificate without its cluster")))
}

pub fn load(disk: &Arc<ModelDisk>) -> StoredState {
    store(disk).load().unwrap()
}

/// The pending key of `next` before its certificate is issued.
pub fn new_key(next: &StoredCertificate) -> PendingKey {
    PendingKey { key: next.pair.key().clone(), candidate: None, hardware: next.hardware.clone() }
}

/// The pending key of `next` once its certificate is issued.
pub fn staged(next: &StoredCertificate) -> PendingKey {
    PendingKey { candidate: Some((next.pair.clone(), next.validity)), ..new_key(next) }
}

/// The writes of one enrolment or renewal, in the daemon's order.
pub fn renew(store: &Store, next: &StoredCertificate, active_endpoint: &Endpoint) -> Result<(), StoreError> {
    store.save_pending(&new_key(next))?;
    store.save_pending(&staged(next))?;
    store.promote(next, active_endpoint)?;
    store.repair()
}

/// A box that has had `count` certificates from cluster 1, with every write on disk.
pub fn enrolled(count: u64) -> Arc<ModelDisk> {
    let disk = ModelDisk::new();
    (1..=count)
        .for_each(|number| renew(&store(&disk), &certificate(1, number), &active_endpoint(1)).unwrap());
    disk.cut_power(&mut |_| 1);
    disk
}

/// What a kubelet leaves after its third certificate: every certificate, an absolute link, an inline CA.
pub fn from_kubelet() -> Arc<ModelDisk> {
    let (disk, layout) = (ModelDisk::new(), layout());
    for number in 1..=3 {
        let file = layout.cert_dir.join(format!("kubelet-client-203{number}-01-01-00-00-00.pem"));
        disk.put(&file, certificate(1, number).pair.to_pem().expose());
        disk.set(&layout.current(), Some(Entry::Link(file)));
    }
    let user = write::User::Files { certificate: &layout.current(), key: &layout.current() };
    disk.put(&layout.kubeconfig, write::kubeconfig(&active_endpoint(1), None, &user).expose());
    disk
}

/// The certificate files, oldest first.
pub fn dated_files(disk: &ModelDisk) -> Vec<PathBuf> {
    disk.files().into_keys().filter(|file| file.to_string_lossy().contains("/kubelet-client-20")).collect()
}

pub fn dated_pairs(disk: &ModelDisk) -> Vec<CertifiedKey> {
    let read = |file: &PathBuf| CertifiedKey::from_pem(disk.text(file).unwrap().as_bytes()).unwrap();
    dated_files(disk).iter().map(read).collect()
}

/// Repairs the disk, as the daemon does at its start.
///
/// The identity must stay, kubectl must find it, and then nothing is written.
pub fn assert_repairs(disk: &Arc<ModelDisk>) {
    let (writes, before) = (disk.writes(), load(disk));
    assert_eq!(disk.writes(), writes, "loading writes");
    store(disk).repair().unwrap();
    assert_eq!(disk.writes() > writes, before.needs_repair);

    let (writes, after) = (disk.writes(), load(disk));
    assert!(identity_in(&after) == identity_in(&before), "repair changes the identity");
    assert!(!after.needs_repair, "repair does not converge");
    store(disk).repair().unwrap();
    assert_eq!(disk.writes(), writes, "a second repair writes");
    if after.current.is_some() {
        let access = KubeconfigSource::file(layout().kubeconfig).load(&**disk, &mut Vec::new()).unwrap();
        let for_kubectl = access.login.credential.pair.zip(Some(access.endpoint));
        assert!(for_kubectl == identity_in(&after), "the kubeconfig is not the identity's");
    }
}
