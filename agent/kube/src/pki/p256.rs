//! Public keys on the curve P-256, which is the one that keylet generates keys on.

use der::Decode;
use der::oid::db::rfc5912::{ID_EC_PUBLIC_KEY, SECP_256_R_1};
use x509_cert::spki::SubjectPublicKeyInfoRef;

const UNCOMPRESSED_POINT_BYTES: usize = 65;

/// The uncompressed point in the DER of a SubjectPublicKeyInfo. `None` for any other kind of key.
pub fn public_point(spki: &[u8]) -> Option<&[u8]> {
    let info = SubjectPublicKeyInfoRef::from_der(spki).ok()?;
    info.algorithm.assert_oids(ID_EC_PUBLIC_KEY, SECP_256_R_1).ok()?;
    info.subject_public_key.as_bytes().filter(|point| point.len() == UNCOMPRESSED_POINT_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_encoding_is_accepted() {
        let header = b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";
        let spki = [&header[..], &[4; 65]].concat();
        assert_eq!(public_point(&spki), Some(&[4; 65][..]));
        assert_eq!(public_point(&[&spki[..], &[0]].concat()), None);
        assert!((0..spki.len()).all(|length| public_point(&spki[..length]).is_none()));
        for (at, change) in (0..header.len()).flat_map(|at| (1..=255).map(move |change| (at, change))) {
            let mut other = spki.clone();
            other[at] ^= change;
            assert_eq!(public_point(&other), None, "byte {at} ^ {change}");
        }
    }
}
