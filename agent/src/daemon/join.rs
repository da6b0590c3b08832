//! Enrolling on request. The identity that the box has stays in place until the new one is proven.

use keylet_core::lifecycle::{Lifecycle, Policy};
use keylet_core::limits;
use keylet_platform::disk::{self, RealDisk};
use smol::channel::Sender;
use smol::future::FutureExt;

use super::Agent;
use super::report::Report;
use super::requests::{JoinRequest, Note};
use crate::api::{ApiError, Client};
use crate::clock::local_time;
use crate::config::kubeconfig::Login;
use crate::identity::{self, Fallback, Held, Keeper, Orders};
use crate::join::{Hitch, patiently};
use crate::pki::{BootstrapToken, CertificateSpec};
use crate::problem::{Problem, Reason};
use crate::store::{self, Generation};

impl Agent {
    pub(super) async fn join(
        &mut self,
        request: JoinRequest,
        notes: &Sender<Note>,
    ) -> Result<String, Problem> {
        let Held { current, home, .. } = self.inputs.assignment().held;
        let pending = self.inputs.snapshot.clone()?.pending;
        let token =
            request.credential.token.as_ref().and_then(|token| token.expose().parse::<BootstrapToken>().ok());
        let label =
            token.as_ref().map_or("the credential".to_owned(), |token| format!("the token {}", token.id()));
        let keep = token.filter(|_| request.keep_token);

        attended(notes, self.verify_credential(&request, &label, notes)).await?;
        if let Some(current) =
            current.as_ref().filter(|current| current.pair.leaf().subject == request.name.subject())
            && attended(notes, self.is_accepted(current, &request, notes)).await?
        {
            let (pair, endpoint) = (current.pair.clone(), request.endpoint.clone());
            if home.as_ref() != Some(&endpoint) {
                self.write(move |store| store.move_home(&pair, &endpoint)).await?;
            }
            self.keep_token(keep.as_ref(), &request).await?;
            return Ok(format!("already joined as {}", self.report().identity_line().unwrap_or_default()));
        }

        if current.is_none() {
            // With this a daemon can finish a join whose approval outlasts the command.
            self.keep_token(keep.as_ref(), &request).await?;
        }
        let login = Login { credential: request.credential.clone(), ..Login::default() };
        let orders = Orders {
            spec: CertificateSpec::node(&request.name, self.inputs.settings.expiration_seconds),
            policy: Policy { retry_max: limits::RETRY_MAX_ATTENDED, ..self.inputs.policy() },
            fallbacks: vec![Fallback { label, login }],
            endpoints: vec![request.endpoint.clone()],
            wanted: 0,
            hardware: self.inputs.serials().first().cloned(),
        };
        let held = Held {
            pending: pending.filter(|pending| self.inputs.is_own(pending, &orders)),
            ..Held::default()
        };
        let mut keeper = Keeper::new(self.store.clone(), self.dialer.clone(), orders, held)?;
        let enrolled = attended(notes, self.enrol(&mut keeper, notes)).await;
        keeper.settle().await;
        let line = enrolled?;

        // A token of the cluster that was left must not take the box back there.
        let has_left = home.is_some_and(|home| home.trust != request.endpoint.trust);
        self.write(move |store| {
            let kept = store.layout().kept_token();
            if has_left {
                disk::remove_if_present(&RealDisk, &kept).map_err(store::cannot_write(&kept))?;
            }
            store.repair()
        })
        .await?;
        self.keep_token(keep.as_ref(), &request).await?;
        Ok(format!("joined as {line}"))
    }

    /// Before anything is written, so that a bad token leaves no trace.
    async fn verify_credential(
        &self,
        request: &JoinRequest,
        label: &str,
        notes: &Sender<Note>,
    ) -> Result<(), Problem> {
        let mut client = Client::new(&self.dialer, request.endpoint.clone(), request.credential.clone());
        let grace = local_time().boot + limits::NEW_TOKEN_GRACE;
        let verified = patiently(notes, async || match client.authenticate("").await {
            Err(ApiError::Status { code: 401, .. }) => {
                let problem = identity::rejected_fallback(&request.endpoint, label);
                Err(if local_time().boot < grace { Hitch::Quiet } else { Hitch::Final(problem) })
            }
            result => result.map_err(|error| Hitch::of(&error, &request.endpoint)),
        });
        verified.await
    }

    async fn is_accepted(
        &self,
        current: &Generation,
        request: &JoinRequest,
        notes: &Sender<Note>,
    ) -> Result<bool, Problem> {
        let now = self.dialer.clock.now();
        if now.confirmed && current.term.has_ended(now.cluster) {
            return Ok(false);
        }
        let mut client = Client::new(&self.dialer, request.endpoint.clone(), current.pair.clone().into());
        let user = &current.pair.leaf().subject.common_name;
        let accepted = patiently(notes, async || match client.authenticate(user).await {
            Err(ApiError::Status { code: 401 | 403, .. }) => Ok(false),
            result => result.map(|()| true).map_err(|error| Hitch::of(&error, &request.endpoint)),
        });
        accepted.await
    }

    async fn enrol(&self, keeper: &mut Keeper, notes: &Sender<Note>) -> Result<String, Problem> {
        let is_usable = self.report().state.is_usable();
        let (mut announced, mut candidate_seen) = (None, false);
        keeper.tell(Lifecycle::renew_now);
        loop {
            keeper.step().await;
            let report = Report::of(keeper, None, Vec::new());
            if let Some(line) = report.identity_line() {
                return Ok(line);
            }
            if let Some(name) =
                report.pending_request.as_ref().filter(|name| announced.as_ref() != Some(*name))
            {
                let _ = notes.force_send(Note::Step(format!(
                    "asking for a certificate for {}: {name}",
                    keeper.orders().spec.subject.common_name
                )));
                announced = Some(name.clone());
            }
            let has_candidate =
                keeper.held().pending.as_ref().is_some_and(|pending| pending.candidate.is_some());
            if has_candidate && !std::mem::replace(&mut candidate_seen, true) {
                let _ =
                    notes.force_send(Note::Step("issued; checking that the server accepts it".to_owned()));
            }
            match report.problem.clone() {
                Some(problem) if problem.reason.may_pass() => drop(notes.force_send(Note::Waiting(problem))),
                Some(problem) => return Err(problem),
                None => {}
            }
            if !is_usable {
                self.board.report.set(Some(report));
            }
        }
    }

    async fn keep_token(&self, token: Option<&BootstrapToken>, request: &JoinRequest) -> Result<(), Problem> {
        let Some(token) = token.cloned() else { return Ok(()) };
        let (endpoint, name) = (request.endpoint.clone(), request.name.clone());
        self.write(move |store| store.keep_token(&token, &endpoint, &name)).await
    }
}

/// Gives `work` up when the command that asked for it has gone.
async fn attended<T>(
    notes: &Sender<Note>,
    work: impl Future<Output = Result<T, Problem>>,
) -> Result<T, Problem> {
    let gone = async {
        notes.closed().await;
        Err(Problem::new(Reason::NotRunning, "the join was given up", "run it again"))
    };
    work.or(gone).await
}
