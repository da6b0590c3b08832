//! `approver`: rules on the CSRs that are addressed to keylet.
//!
//! `ask` and `decide` hold every rule and do no I/O. The record is written first, by compare-and-swap,
//! and the approval last, so a crash or a second replica only repeats what has been done.

mod ask;
mod confinement;
mod decide;
mod policy;
mod serving;

use keylet_core::backoff::Backoff;
use keylet_core::limits::{self, controller};
use keylet_core::time::BootTime;
use keylet_kube::api::approval::{self, Pending};
use keylet_kube::api::event::{self, Event};
use keylet_kube::api::{ApiError, Client, bootstrap_token, object, rbac, registry};
use keylet_kube::clock::{Clock, seed};
use keylet_kube::identity::IdentityKind;
use keylet_kube::pki::sha256;
use keylet_kube::transport::Dialer;
use keylet_kube::warnings::WarningSlot;
use keylet_kube::yaml::Value;

use super::{ListWatch, Pass, Reconciler, Reflector, Session, Task, both};
use crate::{AdminError, explain, fleet};
use ask::{Denial, ParsedCsr, RequestKind};
use decide::{Facts, Plan};
pub use policy::Policy;
pub use serving::release;

struct Approver {
    policy: Policy,
    dialer: Dialer,
    other_servers: serving::OtherServers,
    /// The CSRs that could not be dealt with. They wait, so that they hold up no others.
    failed: Vec<String>,
    retry_at: BootTime,
    backoff: Backoff,
    complaint: WarningSlot,
}

pub fn start(session: &Session, policy: Policy) -> Task<'_> {
    let digest = |csr: Value| {
        let is_known = ask::SIGNERS.contains(&csr.get("spec").text_at("signerName")?);
        (is_known
            && approval::is_pending(&csr)
            && object::metadata(&csr, "name").len() <= controller::NAME_BYTES)
            .then(|| object::metadata(&csr, "resourceVersion").into())
    };
    let path = approval::PATH.to_owned();
    let mut feeds =
        vec![ListWatch { path, shape: approval::OUTLINE, capacity: limits::OBJECT_BYTES, digest }];
    feeds.extend(policy.covers_serving().then(serving::node_feed));
    let approver = Approver {
        policy,
        dialer: session.dialer.clone(),
        other_servers: Default::default(),
        failed: Vec::new(),
        retry_at: BootTime::default(),
        backoff: Backoff::new(limits::RETRY_GAP, seed()),
        complaint: WarningSlot::default(),
    };
    both(session.run("approver", feeds, Box::new(approver)), confinement::start(session))
}

impl Reconciler for Approver {
    fn reconcile<'a>(
        &'a mut self,
        client: &'a mut Client,
        seen: &'a [Reflector],
        clock: &'a Clock,
    ) -> Pass<'a> {
        Box::pin(async move {
            let is_retry = clock.now().boot >= self.retry_at;
            if is_retry {
                std::mem::take(&mut self.failed).iter().for_each(|name| seen[0].put_back(name));
            }
            let names = seen[0].take_changed();
            for (done, name) in names.iter().enumerate() {
                match Box::pin(self.handle(client, name, seen)).await {
                    Ok(()) => {}
                    Err(AdminError::Other(problem)) => {
                        self.complaint.set(Some(problem));
                        self.failed.push(name.clone());
                    }
                    Err(AdminError::Api(error))
                        if super::concerns_one_object(&error) || error.is_untrusted() =>
                    {
                        if !error.is_status(409) {
                            self.complaint.set(Some(explain(&error, client)));
                        }
                        self.failed.push(name.clone());
                    }
                    Err(error) => {
                        self.failed.push(name.clone());
                        self.retry_at = clock.now().boot + controller::RETRY_MAX;
                        names[done + 1..].iter().for_each(|name| seen[0].put_back(name));
                        return Err(error);
                    }
                }
            }
            let now = clock.now().boot;
            if self.failed.is_empty() {
                self.backoff.reset();
                self.complaint.set(None);
                return Ok(None);
            }
            if is_retry {
                self.retry_at = now + self.backoff.next_delay(controller::RETRY_MAX);
            }
            Ok(Some(self.retry_at.since(now)))
        })
    }
}

impl Approver {
    async fn handle(&self, client: &mut Client, name: &str, seen: &[Reflector]) -> Result<(), AdminError> {
        let Some(csr) = approval::get(client, name).await? else { return Ok(()) };
        let ruling = match ask::read(&csr, &self.policy) {
            Ok(None) => None,
            Ok(Some(ask)) => self.consider(client, &csr, &ask, seen).await?,
            Err(denial) => Some(Err(denial)),
        };
        let Some(ruling) = ruling else { return Ok(()) };
        let (Ok(message) | Err(message)) = &ruling;
        approval::rule(client, &csr, ruling.is_ok(), message).await?;
        log::info!(
            "approver: {} {name} of {}: {message}",
            if ruling.is_ok() { "approved" } else { "denied" },
            csr.user
        );
        Ok(())
    }

    /// Does all but the ruling itself, and returns its message.
    async fn consider(
        &self,
        client: &mut Client,
        csr: &Pending,
        ask: &ParsedCsr,
        seen: &[Reflector],
    ) -> Result<Option<Result<String, Denial>>, AdminError> {
        let (name, kind) = (&ask.identity.name, &ask.identity.kind);
        let is_enrolment = matches!(ask.want, RequestKind::Enrolment(_));
        let token = match &ask.want {
            RequestKind::Enrolment(id) | RequestKind::Recovery(id) => {
                bootstrap_token::get(client, id).await?
            }
            _ => None,
        };
        // Before the record: whoever sees the Lease that another replica made then sees its record too.
        let usage = if is_enrolment { fleet::name_usage(client, name).await? } else { Default::default() };
        let record = registry::get(client, name).await?;
        let at = self.dialer.clock.now().cluster;
        let facts = Facts { token, usage, record, now: at.seconds() };
        let Plan { grant, record, event } = match decide::decide(csr, ask, &facts) {
            Ok(Some(plan)) => plan,
            other => return Ok(other.err().map(Err)),
        };
        if let (RequestKind::Serving, Some(nodes)) = (&ask.want, seen.get(1))
            && let Some(denial) = serving::claim(
                (client, &self.dialer),
                ask,
                facts.record.as_ref(),
                (nodes, &self.policy, &self.other_servers),
            )
            .await?
        {
            return Ok(Some(Err(denial)));
        }
        if !record.is_null() {
            registry::write(client, name, kind, facts.record.as_ref(), record).await?;
        }
        if is_enrolment && *kind != IdentityKind::Node {
            for manifest in rbac::check_in_objects(&ask.identity) {
                object::create(client, &manifest.collection, &manifest.body).await?;
            }
        }
        let message = format!("{grant} for {name}");
        if let Some(reason) = event {
            // Named after the key, so that a copy of the request makes no second Event.
            let id = u64::from_be_bytes(sha256(&ask.request.key).first_chunk().copied().unwrap_or_default());
            let message = format!("{message}, with the key {}", ask.request.pin());
            let event = Event { is_warning: false, reason, message, at, id };
            match event::create_for_record(client, name, &event).await {
                // The record has it too, and a box must not be stranded for want of an Event.
                Err(error @ ApiError::Status { .. }) => {
                    log::warn!("approver: cannot record an Event: {error}")
                }
                created => created?,
            }
        }
        Ok(Some(Ok(message)))
    }
}
