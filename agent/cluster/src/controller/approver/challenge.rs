//! Making a challenge that only one TPM can answer, and only for a key that it has made: `TPM2_MakeCredential`.
//!
//! The TCG's *TPM 2.0 Library*, part 1, specifies it under "Credential Protection" and "Secret Sharing".

use aes::cipher::{BlockCipherEncrypt, KeyInit};
use crypto_bigint::{NonZero, U2048};
use keylet_kube::pki::{self, EndorsementKey, TpmAnswer, TpmChallenge, sha256};
use keylet_platform::tpm::{Credential, EkAlgorithm, signing_key_public_area};
use ring::rand::SystemRandom;
use ring::{agreement, digest, hmac};

use super::denial::Denial;

/// What the seed is for. The TPM accepts it for no other purpose.
const LABEL: &[u8] = b"IDENTITY\0";
const SHA256_ID: [u8; 2] = [0, 0x0b];

/// A new challenge for the key whose SubjectPublicKeyInfo is `spki`.
///
/// The TPM gives the answer only for a key whose public area has the hash that is worked out here. That area is made
/// from keylet's own template, so the requester has no say in whether the key may leave the TPM.
pub fn make(ek: &EndorsementKey, spki: &[u8]) -> Result<TpmChallenge, Denial> {
    let point = pki::public_point(spki).and_then(|point| point.get(1..)).ok_or(Denial::KeyNotOfTpm)?;
    let name = [&SHA256_ID[..], &sha256(&signing_key_public_area(point))].concat();
    let make = || {
        let answer = TpmAnswer(random()?);
        let credential = make_credential(ek, &name, &answer.0)?;
        Some(TpmChallenge { ek: ek.pin(), digest: sha256(&answer.0), credential })
    };
    make().ok_or(Denial::UnusableEndorsementKey)
}

fn make_credential(ek: &EndorsementKey, name: &[u8], secret: &[u8; 16]) -> Option<Credential> {
    let (hash, (seed, encrypted_seed)) = match ek.algorithm() {
        EkAlgorithm::Rsa2048 => (hmac::HMAC_SHA256, share_by_rsa(ek.public())?),
        EkAlgorithm::P256 => {
            (hmac::HMAC_SHA256, share_by_ecdh(ek.public(), &agreement::ECDH_P256, &digest::SHA256)?)
        }
        EkAlgorithm::P384 => {
            (hmac::HMAC_SHA384, share_by_ecdh(ek.public(), &agreement::ECDH_P384, &digest::SHA384)?)
        }
    };
    // KDFa, for a key that is no longer than the hash.
    let derive = |label: &[u8], context: &[u8], length: usize| {
        let input = [&1u32.to_be_bytes(), label, context, &(length as u32 * 8).to_be_bytes()].concat();
        hmac::sign(&hmac::Key::new(hash, &seed), &input).as_ref()[..length].to_vec()
    };
    let encrypted = match ek.algorithm() {
        EkAlgorithm::P384 => encrypt_cfb::<aes::Aes256>(&derive(b"STORAGE\0", name, 32), sized(secret))?,
        _ => encrypt_cfb::<aes::Aes128>(&derive(b"STORAGE\0", name, 16), sized(secret))?,
    };
    let integrity_key = hmac::Key::new(hash, &derive(b"INTEGRITY\0", &[], seed.len()));
    let integrity = hmac::sign(&integrity_key, &[&encrypted, name].concat());
    Some(Credential { blob: [sized(integrity.as_ref()), encrypted].concat(), encrypted_seed })
}

/// A random seed, and that seed encrypted by RSA-OAEP with SHA-256. ring has no RSA encryption.
fn share_by_rsa(modulus: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let (seed, mut salt): ([u8; 32], [u8; 32]) = (random()?, random()?);
    let padding = vec![0; U2048::BYTES - 3 * 32 - 2];
    let mut block = [&sha256(LABEL)[..], &padding, &[1], &seed].concat();
    mask(&mut block, &salt);
    mask(&mut salt, &block);
    let message = U2048::from_be_slice(&[&[0], &salt[..], &block].concat());
    let modulus = NonZero::new(U2048::from_be_slice(modulus)).into_option()?;
    // The exponent is 2^16 + 1.
    let power = (0..16).fold(message, |power, _| power.mul_mod(&power, &modulus));
    Some((seed.to_vec(), power.mul_mod(&message, &modulus).to_be_bytes().to_vec()))
}

/// XORs `bytes` with MGF1 of `seed`.
fn mask(bytes: &mut [u8], seed: &[u8]) {
    for (counter, chunk) in (0u32..).zip(bytes.chunks_mut(32)) {
        xor(chunk, &sha256(&[seed, &counter.to_be_bytes()].concat()));
    }
}

/// A seed from ECDH and KDFe, and the `TPMS_ECC_POINT` from which the TPM derives the same.
fn share_by_ecdh(
    point: &[u8],
    curve: &'static agreement::Algorithm,
    hash: &'static digest::Algorithm,
) -> Option<(Vec<u8>, Vec<u8>)> {
    let own = agreement::EphemeralPrivateKey::generate(curve, &SystemRandom::new()).ok()?;
    let own_point = own.compute_public_key().ok()?;
    let ((own_x, own_y), tpm_x) =
        (own_point.as_ref()[1..].split_at(point.len() / 2), &point[..point.len() / 2]);
    let derive =
        |shared: &[u8]| digest::digest(hash, &[&1u32.to_be_bytes(), shared, LABEL, own_x, tpm_x].concat());
    let uncompressed = [&[4], point].concat();
    let seed =
        agreement::agree_ephemeral(own, &agreement::UnparsedPublicKey::new(curve, &uncompressed[..]), derive);
    Some((seed.ok()?.as_ref().to_vec(), [sized(own_x), sized(own_y)].concat()))
}

/// CFB mode, with an initialization vector of zeros.
fn encrypt_cfb<C: KeyInit + BlockCipherEncrypt>(key: &[u8], mut text: Vec<u8>) -> Option<Vec<u8>> {
    let (cipher, mut feedback) = (C::new_from_slice(key).ok()?, aes::cipher::Block::<C>::default());
    for chunk in text.chunks_mut(16) {
        cipher.encrypt_block(&mut feedback);
        xor(chunk, &feedback);
        feedback[..chunk.len()].copy_from_slice(chunk);
    }
    Some(text)
}

fn xor(bytes: &mut [u8], with: &[u8]) {
    bytes.iter_mut().zip(with).for_each(|(byte, other)| *byte ^= other);
}

/// A `TPM2B`.
fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn random<T: ring::rand::RandomlyConstructable>() -> Option<T> {
    Some(ring::rand::generate(&SystemRandom::new()).ok()?.expose())
}
