//! EC keys that come without their public half, which ring needs and Go does not.

use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::{self, Any, AnyRef, Decode, Encode, Tag, TagNumber, Tagged};
use zeroize::Zeroizing;

use super::Certificate;

/// `key`, in SEC 1 or PKCS #8, as SEC 1 with the public half from `certificate`. ring checks that they match.
pub(super) fn complete(key: &[u8], certificate: &Certificate) -> der::Result<Zeroizing<Vec<u8>>> {
    let mut fields = Vec::<AnyRef>::from_der(key)?;
    if let [_, algorithm, inner, ..] = fields[..]
        && algorithm.tag() == Tag::Sequence
    {
        fields = Vec::from_der(inner.value())?;
    }
    let parsed = CertificateInner::<Raw>::from_der(&certificate.der)?;
    let point = parsed.tbs_certificate().subject_public_key_info().subject_public_key.to_der()?;
    let public = Any::new(Tag::ContextSpecific { constructed: true, number: TagNumber(1) }, point)?;
    // The version and the private half.
    fields.truncate(2);
    fields.push((&public).into());
    fields.to_der().map(Zeroizing::new)
}
