//! What happens to any cluster in ten years: its CA changes, its API server moves, and its etcd is restored.

use keylet_kube::api::endpoints::short_id;
use keylet_kube::transport::url::ServerUrl;

use super::cluster::Record;
use super::incident::{DAY, HOUR, random_span};
use super::invariants::{Checked, Violation, require};
use super::world::World;
use crate::fixtures::Authority;

impl World {
    /// Replaces the cluster's CA as `keylet trust` does: publish, see the box report it, switch, withdraw the old.
    pub fn change_ca(&mut self) -> Checked {
        let new = self.next_ca();
        log::info!("publishing a new CA");
        let mut cluster = self.cluster.borrow_mut();
        cluster.published_cas = cluster.published_cas.with(Some(new.bundle()));
        drop(cluster);
        self.run_without_lapse(self.now() + self.longest_check_in_gap())?;
        let pin = new.bundle().certificates()[0].pin.short();
        require(self.has_reported("ca", &pin), Violation::CaNotAdopted)?;
        let mut cluster = self.cluster.borrow_mut();
        (cluster.published_cas, cluster.ca) = (new.bundle().clone(), new);
        Ok(())
    }

    /// The box is switched off, and meanwhile the CA changes up to three times, each time with a link.
    pub fn sleep_through_ca_changes(&mut self) {
        self.switch_off();
        self.stats.linked_ca_changes += 1;
        // The links that were published before lead up to a CA that the box has since replaced.
        self.cluster.borrow_mut().links.clear();
        for _ in 0..self.random.u8(1..=3) {
            let new = self.next_ca();
            log::info!("a new CA, with a link");
            let mut cluster = self.cluster.borrow_mut();
            let link = cluster.ca.link_to(&new);
            cluster.links.extend([link, new.bundle().certificates()[0].clone()]);
            (cluster.published_cas, cluster.ca) = (new.bundle().clone(), new);
        }
        let mut cluster = self.cluster.borrow_mut();
        cluster.has_links_in_chain = self.random.bool();
        cluster.rebuild();
    }

    /// Moves the API server as `keylet endpoint` does: publish, see the box prove it, and close the old address.
    ///
    /// The bootstrap kubeconfigs go on naming the first address. The box hears of the closing only at the next move.
    pub fn move_server(&mut self) -> Checked {
        self.stats.moves += 1;
        let new: ServerUrl = format!("moved-{}.example:6443", self.stats.moves).parse().unwrap();
        log::info!("publishing {new}");
        let mut cluster = self.cluster.borrow_mut();
        let old = cluster.open_server.clone();
        cluster.endpoints.servers = vec![new.clone()];
        cluster.endpoints.removed = cluster.closed_servers.iter().rev().cloned().collect();
        cluster.endpoints.removed.extend(self.random.bool().then(|| old.clone()));
        cluster.open_server = new.clone();
        drop(cluster);
        self.run_without_lapse(self.now() + self.longest_check_in_gap())?;
        require(self.has_reported("ep", &short_id(&new)), Violation::AddressNotLearned)?;
        self.cluster.borrow_mut().closed_servers.push(old);
        Ok(())
    }

    /// Restores a backup from before the box enrolled. The administrator lists the box some time after it is seen waiting.
    pub fn restore_backup_without_the_box(&mut self) -> Checked {
        if self.identity().and_then(|own| Some(own.leaf()?.not_after)) < Some(self.now() + DAY * 7) {
            return Ok(());
        }
        log::info!("etcd is restored");
        (self.stats.restores, self.checker.excuses_renewal) = (self.stats.restores + 1, true);
        let (start, mut cluster) = (self.now(), self.cluster.borrow_mut());
        (cluster.recovery_key, cluster.lease, cluster.node) = (None, None, None);
        cluster.csrs.clear();
        cluster.recovery_token += u32::from(self.random.bool());
        cluster.record = if self.config.is_device { Record::Lost } else { Record::Present };
        drop(cluster);
        self.run_until(start + self.longest_check_in_gap() + DAY)?;
        require(self.last_wrong.identity < start, Violation::Stranded)?;
        require(self.last_wrong.check_in < self.now(), Violation::NotTakenBack)?;
        let cluster = self.cluster.borrow();
        let has_recovery =
            cluster.recovery_key.is_some() && self.has_reported("rt", &cluster.recovery_token()[..6]);
        require(has_recovery || !cluster.offers_recovery, Violation::RecoveryNotSetUp)
    }

    /// The recovery token is replaced, the box takes the new one and is switched off, and a restore brings the old one back.
    pub fn restore_backup_with_the_former_token(&mut self) -> Checked {
        if self.cluster.borrow().offers_recovery {
            self.stats.restores += 1;
            self.cluster.borrow_mut().recovery_token += 1;
            self.run_without_lapse(self.now() + self.longest_check_in_gap())?;
            self.switch_off();
            log::info!("etcd is restored, with the former recovery token");
            self.cluster.borrow_mut().recovery_token -= 1;
        }
        Ok(())
    }

    /// Cuts the power, for what may be longer than the certificate lasts.
    fn switch_off(&mut self) {
        let lifetime = self.cluster.borrow().lifetime;
        let down =
            if self.random.bool() { lifetime + DAY } else { random_span(HOUR..lifetime, &mut self.random) };
        self.cut_power(down);
        self.suspend_until(self.now() + down);
    }

    fn next_ca(&mut self) -> Authority {
        self.stats.ca_changes += 1;
        Authority::new(1 + self.stats.ca_changes)
    }

    fn has_reported(&self, member: &str, value: &str) -> bool {
        self.reported(member).as_str().is_some_and(|values| values.contains(value))
    }
}
