//! Link certificates, by which whoever trusts an old CA comes to trust its successor.
//!
//! A link is the new CA's name and key, signed by the old CA: "new with old" in RFC 4210 and RFC 7030. Unlike any other
//! CA certificate that the old CA has signed, it has [`Certificate::LINK_MARKER`] among its alternative names. As in TUF's root
//! rotation no date is checked, since the old CA may have ended long before the link is needed.

use keylet_core::limits::rollout::LINKS;

use super::{CaBundle, Certificate, KeyPin};

/// Links, with the certificates of the CAs that they connect. They may come from anyone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Links(Vec<Certificate>);

/// A CA at the end of an unbroken chain of links.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Successor {
    pub ca: Certificate,
    /// The CAs that it replaces: every one from which the links lead to it.
    pub predecessors: Vec<KeyPin>,
}

/// That the CA `old` has signed a link to `new`.
#[derive(Clone, Copy)]
struct Edge {
    old: KeyPin,
    new: KeyPin,
}

impl Links {
    /// Keeps the first [`LINKS`] links, and twice as many other CAs. That bounds the signatures to be checked.
    pub fn new(certificates: Vec<Certificate>) -> Self {
        let mut kept = Self::default();
        for certificate in certificates {
            let alike = kept.0.iter().filter(|other| other.is_link() == certificate.is_link()).count();
            let room = if certificate.is_link() { LINKS } else { 2 * LINKS };
            if alike < room && certificate.may_sign() && !kept.0.contains(&certificate) {
                kept.0.push(certificate);
            }
        }
        kept
    }

    pub fn certificates(&self) -> &[Certificate] {
        &self.0
    }

    /// The CAs to which the links lead from `trusted`, the farthest first.
    ///
    /// None is older than a trusted one, as far as can be known: it is not `retired`, and no link leads from it to one.
    pub fn successors(&self, trusted: &[Certificate], retired: &[KeyPin]) -> Vec<Successor> {
        let (mut reached, mut edges, mut next) = (trusted.to_vec(), Vec::new(), 0);
        while let Some(old) = reached.get(next).cloned() {
            next += 1;
            for link in self.0.iter().filter(|link| link.is_link() && old.may_sign() && old.has_signed(link))
            {
                edges.push(Edge { old: old.pin, new: link.pin });
                if !retired.contains(&link.pin) && reached.iter().all(|ca| ca.pin != link.pin) {
                    reached.push(self.root_of(link).clone());
                }
            }
        }
        let older: Vec<_> = trusted.iter().flat_map(|ca| predecessors(ca.pin, &edges)).collect();
        let newer = reached.drain(trusted.len()..).rev().filter(|ca| !older.contains(&ca.pin));
        newer.map(|ca| Successor { predecessors: predecessors(ca.pin, &edges), ca }).collect()
    }

    /// The self-signed certificate for the key of `link`, else `link` itself. OpenSSL trusts only the former by default.
    fn root_of<'a>(&'a self, link: &'a Certificate) -> &'a Certificate {
        self.0.iter().find(|ca| ca.pin == link.pin && link.has_signed(ca)).unwrap_or(link)
    }
}

impl Successor {
    /// `trusted`, with this CA in place of its predecessors.
    pub fn replacing(&self, trusted: &CaBundle) -> CaBundle {
        CaBundle::from(self.ca.clone()).with(trusted.only(|ca| !self.predecessors.contains(&ca.pin)).as_ref())
    }
}

/// Every other CA from which `edges` lead to `ca`.
fn predecessors(ca: KeyPin, edges: &[Edge]) -> Vec<KeyPin> {
    let mut found = vec![ca];
    while let Some(edge) = edges.iter().find(|edge| found.contains(&edge.new) && !found.contains(&edge.old)) {
        found.push(edge.old);
    }
    found.split_off(1)
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, SanType};

    use super::super::{PrivateKey, pem, sign_link};
    use super::*;

    /// They all have one name, and ended long ago.
    struct Ca {
        certificate: Certificate,
        key: KeyPair,
    }

    fn params(is_ca: bool, uri: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "kubernetes");
        params.is_ca = if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::ExplicitNoCa };
        params.subject_alt_names = vec![SanType::URI(uri.try_into().unwrap())];
        params.not_after = rcgen::date_time_ymd(1999, 1, 1);
        params
    }

    impl Ca {
        fn new() -> Self {
            let key = KeyPair::generate().unwrap();
            let certificate = params(true, "urn:root").self_signed(&key).unwrap();
            Self { certificate: Certificate::from_der(certificate.der()).unwrap(), key }
        }

        fn link_to(&self, new: &Self) -> Certificate {
            let key = PrivateKey::from_pem(pem::encode("PRIVATE KEY", self.key.serialized_der()).as_bytes());
            sign_link(&new.certificate, &self.certificate, &key.unwrap()).unwrap()
        }

        fn sign(&self, params: CertificateParams, other: &Self) -> Certificate {
            let issuer = Issuer::new(self::params(true, "urn:root"), &self.key);
            Certificate::from_der(params.signed_by(&other.key, &issuer).unwrap().der()).unwrap()
        }
    }

    #[test]
    fn only_an_unbroken_chain_of_links_leads_on_and_none_leads_back() {
        let cas = [(); 4].map(|()| Ca::new());
        let [a, b, c, d] = &cas;
        let letter =
            |pin| char::from(b'a' + cas.iter().position(|ca| ca.certificate.pin == pin).unwrap() as u8);
        let forged = |is_ca, uri| vec![a.sign(params(is_ca, uri), b), b.certificate.clone()];
        // What is served, which CA is trusted, which is retired, and each successor with its predecessors.
        for (case, served, trusted, retired, expected) in [
            ("two changes", vec![b.link_to(c), a.link_to(b)], a, None, "c<ba b<a"),
            ("from the middle", vec![a.link_to(b), b.link_to(c)], b, None, "c<b"),
            ("a gap", vec![a.link_to(b), c.link_to(d)], a, None, "b<a"),
            ("against the direction", vec![a.link_to(b), a.certificate.clone()], b, None, ""),
            ("to a retired CA and on", vec![b.link_to(a), a.link_to(d)], b, Some(a), ""),
            ("in a circle", vec![a.link_to(b), b.link_to(c), c.link_to(a), c.link_to(d)], c, None, "d<cba"),
            ("made elsewhere", forged(true, Certificate::LINK_MARKER), a, None, "b<a"),
            ("an intermediate CA", forged(true, "urn:other"), a, None, ""),
            ("an ordinary certificate", forged(false, Certificate::LINK_MARKER), a, None, ""),
        ] {
            let retired = Vec::from_iter(retired.map(|ca: &Ca| ca.certificate.pin));
            let found = Links::new(served).successors(std::slice::from_ref(&trusted.certificate), &retired);
            let describe = |it: Successor| {
                format!(
                    "{}<{}",
                    letter(it.ca.pin),
                    it.predecessors.into_iter().map(letter).collect::<String>()
                )
            };
            assert_eq!(found.into_iter().map(describe).collect::<Vec<_>>().join(" "), expected, "{case}");
        }
    }

    #[test]
    fn the_successor_is_its_own_root_certificate_and_replaces_only_its_predecessors() {
        let [old, new, proxy] = [(); 3].map(|()| Ca::new());
        let (link, forged) = (old.link_to(&new), proxy.sign(params(true, "urn:root"), &new));
        let trusted = CaBundle::new(vec![old.certificate, proxy.certificate.clone()]).unwrap();
        for (served, adopted) in
            [(vec![&forged, &new.certificate, &link], &new.certificate), (vec![&forged, &link], &link)]
        {
            let found =
                Links::new(served.into_iter().cloned().collect()).successors(trusted.certificates(), &[]);
            assert_eq!(
                found[0].replacing(&trusted).certificates(),
                [adopted.clone(), proxy.certificate.clone()]
            );
        }
    }

    #[test]
    fn only_so_many_certificates_are_kept() {
        let (old, cas): (_, Vec<_>) = (Ca::new(), (0..3 * LINKS).map(|_| Ca::new()).collect());
        let served = cas.iter().flat_map(|ca| [old.link_to(ca), ca.certificate.clone()]).collect();
        let links = Links::new(served);
        assert_eq!((links.0.len(), links.successors(&[old.certificate], &[]).len()), (3 * LINKS, LINKS));
    }
}
