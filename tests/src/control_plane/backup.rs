//! Backing up and restoring a control plane's etcd with etcdctl.

use std::fs;

use anyhow::Result;

use super::{Component, ControlPlane};
use crate::process;

impl ControlPlane {
    /// Saves a snapshot, in place of any earlier one.
    pub fn back_up(&self) {
        let mut etcdctl = self.tool("etcdctl");
        etcdctl.arg(format!("--endpoints=http://{}", self.etcd_ports[0].address()));
        process::run(etcdctl.args(["snapshot", "save"]).arg(self.directory.join("etcd.snapshot"))).success();
    }

    /// Stops every component, restores the snapshot of [`ControlPlane::back_up`], and starts them again.
    pub fn restore(&self) -> Result<()> {
        let components = [Component::Etcd, Component::ApiServer, Component::ControllerManager];
        components.into_iter().rev().for_each(|component| self.stop_component(component));
        fs::remove_dir_all(self.directory.join("etcd"))?;
        let (mut etcdctl, peers) = (self.tool("etcdctl"), format!("http://{}", self.etcd_ports[1].address()));
        etcdctl.current_dir(self.directory.path()).args([
            "snapshot",
            "restore",
            "etcd.snapshot",
            "--data-dir=etcd",
        ]);
        etcdctl.args([
            format!("--initial-cluster=default={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
        ]);
        process::run(&mut etcdctl).success();
        components.into_iter().try_for_each(|component| self.start_component(component))
    }
}
