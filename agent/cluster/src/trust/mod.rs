//! Rolling a new cluster CA out: publish it, see every box and server ready, and withdraw the old one.

mod authority;
mod plan;
mod published;
mod survey;

use keylet_core::limits::rollout::CAS;
use keylet_kube::api::Client;
use keylet_kube::calendar::timestamp;
use keylet_kube::pki::Certificate;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use keylet_kube::yaml::Value;

use super::AdminError;
use crate::rollout::roster::Roster;
use published::Published;
pub use survey::Given;
use survey::Survey;

/// Publishes `cas` beside the others, as the ones to move to. Returns what to tell the operator.
pub async fn add(client: &mut Client, dialer: &Dialer, cas: &[Certificate]) -> Result<String, AdminError> {
    let mut published = Published::load(client).await?;
    let said = include(&mut published, cas, dialer.clock.now().cluster.seconds())?;
    published.store(client).await?;
    Roster::warn_if_short(client).await;
    Ok(said)
}

fn include(published: &mut Published, cas: &[Certificate], now: i64) -> Result<String, Problem> {
    let refuse =
        |cause: &dyn std::fmt::Display, remedy| Problem::new(Reason::BadCredentialFile, cause, remedy);
    let (mut new, mut said) = (Vec::new(), String::new());
    for ca in cas {
        let (subject, pin) = (&ca.subject, ca.pin.short());
        if published.cas.contains(ca) {
            continue;
        } else if !authority::is_ca(ca) {
            return Err(refuse(
                &format_args!("{subject} is not a CA"),
                "give the certificate of the CA alone",
            ));
        } else if ca.not_after.seconds() <= now {
            let end = timestamp(ca.not_after.seconds());
            return Err(refuse(&format_args!("the CA {subject} ended {end}"), "give one that is valid"));
        }
        // Check-ins name a CA by its key, so they could not tell two of one key apart.
        match published.cas.iter_mut().find(|old| old.pin == ca.pin) {
            Some(old) if old.subject != ca.subject => {
                let cause = format_args!(
                    "{subject} has the key of {}, so no report could tell them apart",
                    old.subject
                );
                return Err(refuse(&cause, "give the new CA a new key"));
            }
            Some(old) if old.not_after >= ca.not_after => {
                said += &format!("{pin} is published, and lasts no less\n")
            }
            Some(old) => {
                *old = ca.clone();
                said += &format!(
                    "replaced the certificate of {pin}; its key is the same, so nothing is to switch\n"
                );
            }
            None => {
                published.cas.push(ca.clone());
                new.push(pin);
            }
        }
    }
    if published.cas.len() > CAS {
        return Err(refuse(&format_args!("the limit is {CAS} CAs"), "give fewer, or remove old ones first"));
    }
    // Naming a CA that is there already turns the rollout towards it, which is the way back.
    if new.is_empty() && said.is_empty() && published.cas.iter().any(|ca| !cas.contains(ca)) {
        new = cas.iter().map(|ca| ca.pin.short()).collect();
    }
    for ca in cas.iter().filter(|ca| new.contains(&ca.pin.short())) {
        said += &format!("published {} ({}); next: `keylet trust status`\n", ca.pin, ca.subject);
    }
    if !new.is_empty() && new != published.rollout.new {
        (published.rollout.new, published.rollout.at) = (new, now);
    }
    Ok(if said.is_empty() { "nothing is new: all of it is published".into() } else { said })
}

/// The report that `trust status -o json` prints.
pub async fn status(client: &mut Client, dialer: &Dialer, given: &Given) -> Result<Value, AdminError> {
    let published = Published::load(client).await?;
    let survey = Box::pin(Survey::take(client, dialer, published, given)).await?;
    let (plan, (new, old)) = (survey.plan(), survey.published.new_and_old());
    let now = dialer.clock.now().cluster.seconds();
    let warnings = if old.is_empty() { Vec::new() } else { survey.warnings(client, now).await };
    let describe = |ca: &Certificate| {
        let pin = ca.pin.short();
        let reports = || survey.boxes.iter().flat_map(|member| &member.check_in);
        let count = |count: usize| Value::from(count as i64);
        let role = if old.is_empty() {
            "current"
        } else if new.contains(&pin) {
            "new"
        } else {
            "old"
        };
        Value::map([
            ("pin", ca.pin.to_string().into()),
            ("shortPin", pin.as_str().into()),
            ("subject", ca.subject.to_string().into()),
            ("notAfter", timestamp(ca.not_after.seconds()).into()),
            ("role", role.into()),
            ("trustedBy", count(reports().filter(|report| report.trusts.contains(&pin)).count())),
            ("issuerOf", count(reports().filter(|report| report.issuer.as_ref() == Some(&pin)).count())),
            (
                "servers",
                count(survey.servers.iter().filter(|server| server.verified_by.contains(&pin)).count()),
            ),
        ])
    };
    let mut report = plan.gate.report(plan.step, &plan.advice);
    report.set("maySwitchServing", plan.may_switch_serving.into());
    report.set("maySwitchSigner", plan.may_switch_signer.into());
    report.set("boxes", (survey.boxes.len() as i64).into());
    report.set("cas", survey.published.cas.iter().map(describe).collect());
    report.set("warnings", warnings.into_iter().map(Value::from).collect());
    Ok(report)
}

/// Withdraws the CA whose pin starts with `digits`, unless a server or a box depends on it.
pub async fn remove(
    client: &mut Client,
    dialer: &Dialer,
    digits: &str,
    given: &Given,
) -> Result<String, AdminError> {
    let published = Published::load(client).await?;
    let Some(ca) = published.cas.iter().find(|ca| ca.pin.to_string()["sha256:".len()..].starts_with(digits))
    else {
        let message = format_args!("no published CA has the pin {digits}");
        return Err(Problem::new(Reason::NotFound, message, "see `keylet trust status`").into());
    };
    let (pin, short) = (ca.pin, ca.pin.short());
    if published.cas.iter().all(|ca| ca.pin == pin) {
        let message = format_args!("{short} is the cluster's only CA");
        return Err(Problem::new(Reason::NotSafe, message, "publish another with `keylet trust add`").into());
    }
    let mut survey = Box::pin(Survey::take(client, dialer, published, given)).await?;
    let remedy =
        "switch the servers and the signer, and have the boxes renew; `keylet trust status` lists them";
    survey.unused(std::slice::from_ref(&short)).require(&format!("{short} may still be needed"), remedy)?;
    for warning in survey.warnings(client, dialer.clock.now().cluster.seconds()).await {
        log::warn!("{warning}");
    }
    let published = &mut survey.published;
    let own = client.credential.pair.as_ref().zip(published.bundle(&|other| *other == short));
    if own.is_some_and(|(pair, going)| going.issuer_of(pair.leaf()).is_some()) {
        log::warn!("your own certificate is of that CA: replace it before the CA leaves --client-ca-file");
    }
    published.cas.retain(|ca| ca.pin != pin);
    published.rollout.new.retain(|new| *new != short);
    published.rollout.removed.retain(|removed| *removed != short);
    published.rollout.removed.push(short);
    published.store(client).await?;
    Ok(format!("removed {pin}; each box drops it at its next check-in"))
}
