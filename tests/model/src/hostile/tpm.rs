//! What a TPM replies, and the texts of a challenge: annotations, a condition's message and a wrapped key.

use std::time::Duration;

use keylet_kube::pki::{EndorsementKey, KeyPin, KeyStore, PrivateKey, TpmAnswer, TpmChallenge};
use keylet_platform::tpm::{
    Credential, EkAlgorithm, Tpm, TpmError, Transport, WrappedKey, signing_key_public_area,
};

use super::Target;

pub const REPLIES: Target = Target { name: "tpm_replies", check: check_replies, samples: reply_samples };
pub const TEXTS: Target = Target { name: "tpm_texts", check: check_texts, samples: text_samples };

/// A key that swtpm has wrapped.
pub const WRAPPED_KEY: &str = include_str!("../../samples/tpm-key-v2.pem");
/// The most commands that one operation may send, whatever the replies.
const MOST_COMMANDS: usize = 5000;

/// Gives out replies in turn, each of which follows its length in one byte.
struct Script {
    replies: std::vec::IntoIter<u8>,
    commands: usize,
}

impl Transport for Script {
    fn exchange(&mut self, command: &[u8], _: Duration) -> Result<Vec<u8>, TpmError> {
        self.commands += 1;
        assert!(self.commands < MOST_COMMANDS);
        assert_eq!(command[2..6], (command.len() as u32).to_be_bytes());
        let length = self.replies.next().ok_or(TpmError::Busy)?;
        let mut reply: Vec<_> = self.replies.by_ref().take(length.into()).collect();
        // These three would only make the check sleep.
        if let Some(code @ [0, 0, 9, 0x08 | 0x0a | 0x22]) = reply.get_mut(6..10) {
            code[3] = 0x23;
        }
        Ok(reply)
    }
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn credential() -> Credential {
    Credential { blob: vec![1; 52], encrypted_seed: vec![2; 256] }
}

/// The first byte chooses the operation.
fn check_replies(input: &[u8]) -> bool {
    let Some((operation, replies)) = input.split_first() else { return false };
    let mut tpm = Tpm::over(Box::new(Script { replies: Vec::from(replies).into_iter(), commands: 0 }));
    let key =
        WrappedKey::from_parts(0x4000_0001, &sized(&signing_key_public_area(&[3; 64])), &sized(b"wrapped"))
            .unwrap();
    match operation % 4 {
        0 => tpm.create_key().is_ok_and(|key| {
            let (parent, public, private) = key.to_parts();
            assert_eq!(WrappedKey::from_parts(parent, &public, &private), Some(key));
            true
        }),
        1 => tpm.sign(&key, &[0; 32]).is_ok(),
        2 => tpm.endorsement_keys().is_ok_and(|keys| {
            assert!(keys.iter().all(|key| key.public.len() == key.algorithm.public_bytes()));
            true
        }),
        _ => tpm.activate_credential(&key, EkAlgorithm::P256, &credential()).is_ok(),
    }
}

fn reply_samples() -> Vec<Vec<u8>> {
    let reply = |code: u32, body: &[u8]| {
        [&[10 + body.len() as u8, 0x80, 1, 0, 0, 0, 0], &code.to_be_bytes()[..], body].concat()
    };
    let authorized =
        |handle: &[u8], body: &[u8]| reply(0, &[handle, &(body.len() as u32).to_be_bytes(), body].concat());
    let (own_key, handle) = (sized(&signing_key_public_area(&[3; 64])), [0x80, 0, 0, 1]);
    let head = "0023000b000300b20020837197674484b3f81a90cc8d46a5d724fd52d76e06520b64f2a1da1b331469aa000600800043001000030010";
    let head = (0..head.len()).step_by(2).map(|at| u8::from_str_radix(&head[at..at + 2], 16).unwrap());
    let ek = reply(0, &sized(&[head.collect(), sized(&[4; 32]), sized(&[5; 32])].concat()));
    let (done, absent, loaded) = (reply(0, &[]), reply(0x18b, &[]), authorized(&handle, &[]));
    let load = [&loaded[..], &authorized(&[0x80, 0, 0, 2], &[]), &done].concat();
    let leftovers = reply(0, &[&[0, 0, 0, 0, 1, 0, 0, 0, 1], &handle[..]].concat());
    let created = authorized(&[], &[sized(b"wrapped"), own_key.clone()].concat());
    let signature = authorized(&[], &[&[0, 0x18, 0, 0x0b], &sized(&[6; 32])[..], &sized(&[7; 32])].concat());
    vec![
        [&[0], &reply(0x902, &[])[..], &leftovers, &reply(0, &own_key), &done, &loaded, &created].concat(),
        [&[1], &load[..], &signature].concat(),
        [&[2], &absent.repeat(4)[..], &ek, &absent.repeat(4)].concat(),
        [
            &[3],
            &load[..],
            &ek,
            &reply(0, &[3, 0, 0, 0]),
            &authorized(&[], &[]),
            &authorized(&[], &sized(&[8; 16])),
        ]
        .concat(),
    ]
}

fn check_texts(input: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(input);
    let accepted = [
        EndorsementKey::from_annotation(text).map(|key| key.to_annotation().1),
        TpmChallenge::from_message(text).map(|challenge| challenge.to_message()),
        TpmAnswer::from_annotation(text).map(|answer| answer.to_annotation().1),
    ];
    assert!(accepted.iter().flatten().all(|written| written == text));
    assert_eq!(
        TpmAnswer::challenged_name(&TpmAnswer([0; 16]).request_name(text)),
        Some(text).filter(|it| !it.is_empty())
    );
    let key = PrivateKey::from_pem(input).ok().filter(|key| key.store() == KeyStore::Tpm);
    key.iter()
        .for_each(|key| assert_eq!(PrivateKey::from_pem(key.to_pem().expose().as_bytes()).as_ref(), Ok(key)));
    key.is_some() || accepted.iter().any(Option::is_some)
}

fn text_samples() -> Vec<Vec<u8>> {
    let challenge =
        TpmChallenge { ek: KeyPin::of_public_key(b"a"), digest: [9; 32], credential: credential() };
    // An RSA key's challenge is the longest.
    assert!(challenge.to_message().len() <= keylet_core::limits::MESSAGE_BYTES);
    let ek = "MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEaxfR8uEsQkf4vOblY6RA8ncDfYEt6zOg9KE5RdiYwpZP40Li/hp/m47n60p8D54WK84zV2sxXs7LtkBoN79R9Q==";
    [challenge.to_message(), TpmAnswer([1; 16]).to_annotation().1, ek.into(), WRAPPED_KEY.into()]
        .map(Vec::from)
        .into()
}
