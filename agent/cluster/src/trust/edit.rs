//! How `trust add` and `trust remove` change the published CAs, and what they refuse. Nothing here does I/O.

use std::fmt::Display;

use keylet_core::limits::rollout::CAS;
use keylet_kube::calendar::timestamp;
use keylet_kube::pki::{Certificate, KeyPin};
use keylet_kube::problem::{Problem, Reason};
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::asn1::UintRef;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{self, AnyRef, Decode, Reader};
use x509_cert::ext::pkix::BasicConstraints;

use super::published::PublishedCas;

/// Adds `cas`, and records them as the CAs to move to. Returns the message for the administrator.
pub fn add(published: &mut PublishedCas, cas: &[Certificate], now: i64) -> Result<String, Problem> {
    let refuse = |cause: &dyn Display, remedy| Err(Problem::new(Reason::BadCredentialFile, cause, remedy));
    let (mut new, mut message) = (Vec::new(), String::new());
    for ca in cas {
        let (subject, pin) = (&ca.subject, ca.pin.short());
        if published.cas.contains(ca) {
            continue;
        } else if !is_ca(ca) {
            return refuse(&format_args!("{subject} is not a CA"), "give the certificate of the CA alone");
        } else if ca.not_after.seconds() <= now {
            let end = timestamp(ca.not_after.seconds());
            return refuse(&format_args!("the CA {subject} ended {end}"), "give one that is valid");
        }
        // A check-in names a CA by its key, so it could not tell two CAs with one key apart.
        match published.cas.iter_mut().find(|old| old.pin == ca.pin) {
            Some(old) if old.subject != ca.subject => {
                let cause = format_args!(
                    "{subject} has the key of {}, so no report could tell them apart",
                    old.subject
                );
                return refuse(&cause, "give the new CA a new key");
            }
            Some(old) if old.not_after >= ca.not_after => {
                message += &format!("{pin} is published, and lasts no less\n")
            }
            Some(old) => {
                *old = ca.clone();
                message += &format!(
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
        return refuse(&format_args!("the limit is {CAS} CAs"), "give fewer, or remove old ones first");
    }
    // Adding a CA that is published already makes it the one to move to. That is how a rollout is reversed.
    if new.is_empty() && message.is_empty() && published.cas.iter().any(|ca| !cas.contains(ca)) {
        new = cas.iter().map(|ca| ca.pin.short()).collect();
    }
    for ca in cas.iter().filter(|ca| new.contains(&ca.pin.short())) {
        message += &format!("published {} ({}); next: `keylet trust status`\n", ca.pin, ca.subject);
    }
    if !new.is_empty() && new != published.record.new {
        // A CA that came back is not withdrawn, which only its being new has shown so far.
        let came_back = std::mem::replace(&mut published.record.new, new);
        published.record.removed.retain(|pin| !came_back.contains(pin));
        published.record.published_at = now;
    }
    Ok(if message.is_empty() { "nothing is new: all of it is published".into() } else { message })
}

/// The pin of the published CA whose hex digits start with `pin_prefix`, unless that is the only CA.
pub fn find_removable(published: &PublishedCas, pin_prefix: &str) -> Result<KeyPin, Problem> {
    let prefix = format!("sha256:{pin_prefix}");
    let Some(pin) = published
        .cas
        .iter()
        .chain(&published.withdrawn)
        .map(|ca| ca.pin)
        .find(|pin| pin.to_string().starts_with(&prefix))
    else {
        let message = format_args!("no published CA has the pin {pin_prefix}");
        return Err(Problem::new(Reason::NotFound, message, "see `keylet trust status`"));
    };
    if published.cas.iter().all(|ca| ca.pin == pin) {
        let message = format_args!("{} is the cluster's only CA", pin.short());
        return Err(Problem::new(Reason::NotSafe, message, "publish another with `keylet trust add`"));
    }
    Ok(pin)
}

/// Removes the CA with this pin, and records that it was removed.
pub fn remove(published: &mut PublishedCas, pin: KeyPin) {
    let short_pin = pin.short();
    published.cas.retain(|ca| ca.pin != pin);
    published.record.new.retain(|new| *new != short_pin);
    published.record.removed.retain(|removed| *removed != short_pin);
    published.record.removed.push(short_pin);
}

/// Whether the basic constraints say so. A root of X.509 version 1 has no extensions, and counts as a CA.
fn is_ca(certificate: &Certificate) -> bool {
    let Ok(parsed) = CertificateInner::<Raw>::from_der(&certificate.der) else { return false };
    let Some(extensions) = parsed.tbs_certificate().extensions() else { return certificate.is_self_issued };
    let constraints = extensions.iter().find(|extension| extension.extn_id == BasicConstraints::OID);
    constraints.is_some_and(|constraints| ca_flag(constraints.extn_value.as_bytes()).unwrap_or(false))
}

/// Reads `cA` from basic constraints. [`BasicConstraints`] would refuse a path length over 255, which is valid.
fn ca_flag(constraints: &[u8]) -> der::Result<bool> {
    AnyRef::from_der(constraints)?.sequence(|fields| {
        let (ca, _path_length): (Option<bool>, Option<UintRef>) = (fields.decode()?, fields.decode()?);
        Ok(ca == Some(true))
    })
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, IsCa, KeyPair};

    use super::*;

    /// In 2027.
    const NOW: i64 = 1_800_000_000;
    const CA: IsCa = IsCa::Ca(rcgen::BasicConstraints::Unconstrained);

    fn certificate(name: &str, key: &KeyPair, last_year: i32, is_ca: IsCa) -> Certificate {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        (params.is_ca, params.not_after) = (is_ca, rcgen::date_time_ymd(last_year, 1, 1));
        Certificate::from_der(params.self_signed(key).unwrap().der()).unwrap()
    }

    fn ca(name: &str) -> Certificate {
        certificate(name, &KeyPair::generate().unwrap(), 2040, CA)
    }

    fn published(cas: &[&Certificate]) -> PublishedCas {
        let mut published = PublishedCas::default();
        published.cas.extend(cas.iter().copied().cloned());
        published
    }

    #[test]
    fn add_publishes_replaces_or_reverses() {
        let key = KeyPair::generate().unwrap();
        let [old, shorter, longer] = [2040, 2035, 2045].map(|year| certificate("old", &key, year, CA));
        let new = ca("new");
        // What is published, what is added, the message, what is published then, and the CA to move to.
        for (before, added, message, after, target) in [
            (vec![&old], &new, "; next: `keylet trust status`", vec![&old, &new], Some(&new)),
            (vec![&old], &old, "nothing is new", vec![&old], None),
            (vec![&old], &shorter, "lasts no less", vec![&old], None),
            (vec![&old], &longer, "replaced the certificate", vec![&longer], None),
            (vec![&old, &new], &old, "; next: `keylet trust status`", vec![&old, &new], Some(&old)),
        ] {
            let mut published = published(&before);
            let said = add(&mut published, std::slice::from_ref(added), NOW).unwrap();
            assert!(said.contains(message), "{said}");
            assert!(published.cas.iter().eq(after), "{said}");
            assert_eq!(published.record.new, Vec::from_iter(target.map(|ca| ca.pin.short())), "{said}");
            assert_eq!(published.record.published_at, target.map_or(0, |_| NOW), "{said}");
        }
    }

    #[test]
    fn adding_the_new_ca_again_keeps_the_time_of_its_publication() {
        let (mut published, new) = (published(&[&ca("old")]), [ca("new")]);
        for now in [NOW, NOW + 60] {
            add(&mut published, &new, now).unwrap();
            assert_eq!(published.record.published_at, NOW);
        }
    }

    #[test]
    fn add_refuses_what_cannot_serve_as_a_further_ca() {
        let [old_key, key] = [(); 2].map(|()| KeyPair::generate().unwrap());
        let old = certificate("old", &old_key, 2040, CA);
        for (added, cause) in [
            (vec![certificate("leaf", &key, 2040, IsCa::ExplicitNoCa)], "is not a CA"),
            (vec![certificate("new", &key, 2020, CA)], "ended 2020-01-01"),
            (vec![certificate("new", &old_key, 2040, CA)], "has the key of"),
            ((0..CAS).map(|_| ca("new")).collect(), "the limit is 16 CAs"),
        ] {
            let problem = add(&mut published(&[&old]), &added, NOW).unwrap_err();
            assert!(
                problem.reason == Reason::BadCredentialFile && problem.message.contains(cause),
                "{problem}"
            );
        }
    }

    #[test]
    fn only_a_published_ca_that_is_not_the_last_can_be_removed() {
        let (old, new) = (ca("old"), ca("new"));
        let find = |cas: &[&Certificate]| {
            find_removable(&published(cas), &old.pin.short()).map_err(|problem| problem.reason)
        };
        assert_eq!(find(&[&new, &old]), Ok(old.pin));
        assert_eq!(find(&[&new]), Err(Reason::NotFound));
        assert_eq!(find(&[&old]), Err(Reason::NotSafe));
    }

    #[test]
    fn a_removed_ca_is_recorded_once_and_last() {
        let (kept, removed) = (ca("kept"), ca("removed"));
        let mut published = published(&[&kept, &removed]);
        published.record.new = vec![removed.pin.short()];
        published.record.removed = vec![removed.pin.short(), "earlier".into()];
        remove(&mut published, removed.pin);
        assert!(published.cas == [kept] && published.record.new.is_empty());
        assert_eq!(published.record.removed, ["earlier".into(), removed.pin.short()]);
    }

    #[test]
    fn a_ca_may_have_any_path_length() {
        assert!(ca_flag(b"\x30\x09\x01\x01\xff\x02\x04\x7f\xff\xff\xff").unwrap());
        assert!(!ca_flag(b"\x30\x03\x01\x01\x00").unwrap());
        assert!(!ca_flag(b"\x30\x00").unwrap());
    }
}
