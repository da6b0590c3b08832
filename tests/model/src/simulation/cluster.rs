//! The API server, its approver, signer and cleaner, and the network on the way there.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use keylet_core::limits;
use keylet_core::protocol::{Action, CsrState, Failure, Outcome};
use keylet_core::time::ClusterTime;
use keylet_kube::pki::{Certificate, CertifiedKey, KeyPin, PrivateKey};

use super::weather::{DAY, HOUR, Hazard, SECOND, Weather, YEAR, span};
use crate::fixtures::{self, Authority, EPOCH};

pub struct Cluster {
    pub authority: Authority,
    pub weather: Weather,
    pub lifetime: Duration,
    /// Short certificates are costly to simulate, so a storm has only so many.
    pub short_lives_left: u32,
    random: Rng,
    /// A key's position is its number. It stands in for the public key that a CSR would carry.
    keys: Vec<KeyPin>,
    requests: Vec<Csr>,
    issued: Vec<(Certificate, Standing)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Trusted,
    Foreign,
    BreaksHandshake,
}

struct Csr {
    key: KeyPin,
    approved_at: ClusterTime,
    decided_at: ClusterTime,
    deleted_at: ClusterTime,
    /// `None` for one that is denied.
    certificate: Option<(Range<ClusterTime>, Standing)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Good,
    Expired,
    /// A bootstrap credential with a certificate at which the server hangs up.
    BreaksHandshake,
}

#[derive(Clone, Copy)]
pub enum Caller<'a> {
    Anonymous,
    Token(Token),
    Certificate(&'a CertifiedKey),
}

#[derive(Debug)]
pub enum Answer {
    Plain(Outcome<()>),
    /// A signed CSR's chain.
    Chain(String),
}

#[derive(Debug)]
pub struct Reply {
    pub arrives: ClusterTime,
    pub date: Option<ClusterTime>,
    pub answer: Answer,
}

impl Reply {
    pub fn local(arrives: ClusterTime, outcome: Outcome<()>) -> Self {
        Self { arrives, date: None, answer: Answer::Plain(outcome) }
    }

    pub fn lost(arrives: ClusterTime) -> Self {
        Self::local(arrives, Outcome::Failed(Failure::Network, ()))
    }
}

impl Cluster {
    pub fn new(lifetime: Duration, random: Rng) -> Self {
        let (authority, weather) = (Authority::new(1), Weather::calm());
        let (keys, requests, issued) = Default::default();
        Self { authority, weather, lifetime, short_lives_left: 0, random, keys, requests, issued }
    }

    /// The server's own certificate lasts two years, and is replaced after one.
    pub fn server_validity(now: ClusterTime) -> Range<ClusterTime> {
        let start = EPOCH + YEAR * (now.since(EPOCH).as_secs() / YEAR.as_secs()) as u32;
        start..start + YEAR * 2
    }

    pub fn new_key(&mut self) -> PrivateKey {
        let key = fixtures::key(self.keys.len() as u64);
        self.keys.push(key.pin());
        key
    }

    pub fn rebuild(&mut self) {
        self.requests.clear();
        self.issued.iter_mut().for_each(|(_, standing)| *standing = Standing::Foreign);
    }

    /// Whether `pair` authenticates, the weather aside.
    pub fn accepts(&self, pair: &CertifiedKey, now: ClusterTime) -> bool {
        now < pair.leaf().not_after && self.standing(pair) == Standing::Trusted
    }

    /// How many CSRs wait for an approver or a signer.
    pub fn outstanding(&self, now: ClusterTime) -> usize {
        self.requests.iter().filter(|csr| now < csr.decided_at.min(csr.deleted_at)).count()
    }

    /// `key` is the one whose CSR is meant.
    pub fn serve(&mut self, now: ClusterTime, caller: Caller, action: Action, key: Option<KeyPin>) -> Reply {
        let latency = Duration::from_millis(self.random.u64(5..800));
        let is_cut_off = match caller {
            Caller::Anonymous => false,
            Caller::Token(token) => token == Token::BreaksHandshake,
            Caller::Certificate(pair) => self.standing(pair) == Standing::BreaksHandshake,
        };
        if is_cut_off || self.weather.has(Hazard::Outage) || self.strikes(Hazard::LostRequests) {
            return Reply::lost(now + if self.random.bool() { latency } else { limits::REQUEST_TIMEOUT });
        }
        let (sent, answer) = match (self.refusal(now, caller), action, key) {
            (Some(_), Action::Check(_), _) if matches!(caller, Caller::Anonymous) => (now, done()),
            (Some(failure), ..) => (now, failed(failure)),
            (None, Action::Submit(_), Some(key)) => (now, self.submit(now, key)),
            (None, Action::Read(_), Some(key)) => {
                (now, self.read(now, key).unwrap_or(failed(Failure::status(404))))
            }
            (None, Action::Watch { approved, span, .. }, Some(key)) => self.watch(now, key, approved, span),
            _ => (now, done()),
        };
        if self.strikes(Hazard::LostReplies) {
            return Reply::lost(sent + limits::REQUEST_TIMEOUT);
        }
        let is_wrong = self.strikes(Hazard::WrongDate);
        let date = if is_wrong { sent + span(HOUR..YEAR * 20, &mut self.random) } else { sent };
        Reply { arrives: sent + latency, date: Some(ClusterTime::from_seconds(date.seconds())), answer }
    }

    fn refusal(&mut self, now: ClusterTime, caller: Caller) -> Option<Failure> {
        let is_known = match caller {
            Caller::Anonymous => false,
            Caller::Token(token) => token == Token::Good,
            Caller::Certificate(pair) => self.accepts(pair, now),
        };
        if self.strikes(Hazard::ServerErrors) {
            Some(Failure::status(self.random.u16(500..=504)))
        } else if self.strikes(Hazard::Throttling) {
            Some(Failure::Status { code: 429, retry_after: Some(span(SECOND..DAY, &mut self.random)) })
        } else {
            (!is_known || self.weather.has(Hazard::Unauthorized)).then_some(Failure::status(401))
        }
    }

    fn submit(&mut self, now: ClusterTime, key: KeyPin) -> Answer {
        self.requests.retain(|csr| now < csr.deleted_at);
        if self.requests.iter().any(|csr| csr.key == key) {
            return failed(Failure::status(409));
        }
        let approved_at = self.delayed(now, Hazard::SlowApproval);
        let decided_at = self.delayed(approved_at, Hazard::SlowSigner);
        // Kubernetes deletes a CSR an hour after its decision, or after a day without one.
        let mut deleted_at = if decided_at < now + DAY { decided_at + HOUR } else { now + DAY };
        if self.strikes(Hazard::EagerCleaner) {
            deleted_at = now + span(SECOND / 100..SECOND * 100, &mut self.random);
        }
        let certificate = (!self.strikes(Hazard::Denial)).then(|| self.terms(decided_at));
        self.requests.push(Csr { key, approved_at, decided_at, deleted_at, certificate });
        Answer::Plain(Outcome::Csr(CsrState::Pending))
    }

    fn delayed(&mut self, from: ClusterTime, hazard: Hazard) -> ClusterTime {
        let rest = if self.strikes(hazard) { self.weather.end.since(from) } else { Duration::ZERO };
        from + rest / self.random.u32(1..3) + Duration::from_millis(self.random.u64(5..1000))
    }

    fn terms(&mut self, signed_at: ClusterTime) -> (Range<ClusterTime>, Standing) {
        let mut end = signed_at + self.lifetime;
        if self.short_lives_left > 0 && self.weather.has_any(&[Hazard::ShortLives, Hazard::EndingCa]) {
            self.short_lives_left -= 1;
            end = signed_at + span(SECOND * 2..DAY, &mut self.random);
            if self.weather.has(Hazard::EndingCa) {
                end = self.weather.end;
            }
        }
        let standing = if self.strikes(Hazard::WrongSigner) {
            Standing::Foreign
        } else if self.strikes(Hazard::UnusableCertificates) {
            Standing::BreaksHandshake
        } else {
            Standing::Trusted
        };
        (signed_at - limits::SIGNER_BACKDATE..end, standing)
    }

    fn read(&mut self, now: ClusterTime, key: KeyPin) -> Option<Answer> {
        let csr = self.requests.iter().find(|csr| csr.key == key && now < csr.deleted_at)?;
        let state = match csr.certificate.clone() {
            _ if now < csr.approved_at => CsrState::Pending,
            _ if now < csr.decided_at => CsrState::Approved,
            None => CsrState::Refused(()),
            Some((validity, standing)) => {
                let number = self.keys.iter().rposition(|known| *known == key)?;
                let chain = self.authority.issue(number as u64, validity);
                self.issued
                    .push((Certificate::chain_from_pem(chain.as_bytes()).unwrap().remove(0), standing));
                return Some(Answer::Chain(chain));
            }
        };
        Some(Answer::Plain(Outcome::Csr(state)))
    }

    fn watch(
        &mut self,
        now: ClusterTime,
        key: KeyPin,
        approved: bool,
        span: Duration,
    ) -> (ClusterTime, Answer) {
        let unchanged =
            Answer::Plain(Outcome::Csr(if approved { CsrState::Approved } else { CsrState::Pending }));
        if self.strikes(Hazard::BrokenWatches) {
            return (now, if self.random.bool() { unchanged } else { failed(Failure::Network) });
        }
        let csr = self.requests.iter().find(|csr| csr.key == key && now < csr.deleted_at);
        let change =
            csr.map(|csr| csr.deleted_at.min(if approved { csr.decided_at } else { csr.approved_at }));
        match change.filter(|change| *change < now + span && !self.strikes(Hazard::SilentWatches)) {
            Some(change) => {
                let at = change.max(now);
                (at, self.read(at, key).unwrap_or(Answer::Plain(Outcome::Csr(CsrState::Deleted))))
            }
            None => (now + span, unchanged),
        }
    }

    fn standing(&self, pair: &CertifiedKey) -> Standing {
        let issued = self.issued.iter().rfind(|(certificate, _)| certificate.der == pair.leaf().der);
        issued.map_or(Standing::Foreign, |(_, standing)| *standing)
    }

    fn strikes(&mut self, hazard: Hazard) -> bool {
        self.weather.strikes(hazard, &mut self.random)
    }
}

fn done() -> Answer {
    Answer::Plain(Outcome::Done)
}

fn failed(failure: Failure) -> Answer {
    Answer::Plain(Outcome::Failed(failure, ()))
}
