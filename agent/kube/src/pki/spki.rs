//! The SubjectPublicKeyInfo of each kind of key that a TPM holds.

use keylet_platform::tpm::EkAlgorithm;

/// The DER of a SubjectPublicKeyInfo, for a modulus or two coordinates.
pub(super) fn encode(algorithm: EkAlgorithm, public: &[u8]) -> Vec<u8> {
    let (before, after) = frame(algorithm);
    [before, public, after].concat()
}

/// What such a SubjectPublicKeyInfo has before and after them. DER leaves no choice, since their lengths are fixed.
pub(super) fn frame(algorithm: EkAlgorithm) -> (&'static [u8], &'static [u8]) {
    match algorithm {
        EkAlgorithm::Rsa2048 => (
            b"\x30\x82\x01\x22\x30\x0d\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01\x05\x00\x03\x82\x01\x0f\x00\
              \x30\x82\x01\x0a\x02\x82\x01\x01\x00",
            b"\x02\x03\x01\x00\x01",
        ),
        EkAlgorithm::P256 => (
            b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00\x04",
            b"",
        ),
        EkAlgorithm::P384 => {
            (b"\x30\x76\x30\x10\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x05\x2b\x81\x04\x00\x22\x03\x62\x00\x04", b"")
        }
    }
}
