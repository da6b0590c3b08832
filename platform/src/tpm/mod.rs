//! The few commands of TPM 2.0 that keylet needs: making a key, signing with it, and proving which TPM holds it.
//!
//! ```text
//! mod         what keylet asks of a TPM
//! commands    sending one command, and freeing what it loaded
//! template    the public areas of the keys
//! device      the character device or socket
//! wire        the TPM's encoding
//! error       the ways in which all this fails
//! ```
//!
//! Every call blocks. None writes to the TPM's lasting memory, and none uses an authorization that counts towards its
//! lockout. The layouts are those of the TCG's *TPM 2.0 Library*, parts 2 and 3.

mod commands;
mod device;
mod error;
mod template;
mod wire;

use self::commands::{Code, Handle, PASSWORD};
pub use self::commands::{Tpm, Transport};
pub use self::device::{DEFAULT_DEVICE, device, set_device};
pub use self::error::TpmError;
pub use self::template::{EkAlgorithm, signing_key_public_area};
use self::template::{SIGNING_KEY, STORAGE_KEY, alg};
use self::wire::{Reader, Writer};

const OWNER: Handle = 0x4000_0001;
const NULL: Handle = 0x4000_0007;
const ENDORSEMENT: Handle = 0x4000_000b;
/// Where whoever gives the owner hierarchy a password leaves a storage key for others.
const PERSISTENT_STORAGE_KEY: Handle = 0x8100_0001;

/// An ECDSA key on P-256, whose private half is encrypted by a storage key that only one TPM has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WrappedKey {
    parent: Handle,
    point: Vec<u8>,
    private: Vec<u8>,
}

/// The public half of an endorsement key, which a TPM keeps for life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndorsementKey {
    pub algorithm: EkAlgorithm,
    /// The modulus, or the two coordinates.
    pub public: Vec<u8>,
}

/// A secret that only the TPM with one endorsement key can recover, and only while it holds one other key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credential {
    /// The contents of a `TPM2B_ID_OBJECT`.
    pub blob: Vec<u8>,
    /// The contents of a `TPM2B_ENCRYPTED_SECRET`.
    pub encrypted_seed: Vec<u8>,
}

impl WrappedKey {
    /// Reads a `TPM2B_PUBLIC` and a `TPM2B_PRIVATE`. `None` unless they are of a key such as [`Tpm::create_key`] makes.
    pub fn from_parts(parent: u32, public: &[u8], private: &[u8]) -> Option<Self> {
        let point = SIGNING_KEY.public_key(Reader(public).sized().ok()?)?;
        Some(Self { parent, point, private: Reader(private).sized().ok()?.to_vec() })
    }

    /// What [`WrappedKey::from_parts`] takes.
    pub fn to_parts(&self) -> (u32, Vec<u8>, Vec<u8>) {
        let sized = |bytes| Writer::default().sized(bytes).0;
        (self.parent, sized(&SIGNING_KEY.public_area(&self.point)), sized(&self.private))
    }

    /// The two coordinates of the public key.
    pub fn point(&self) -> &[u8] {
        &self.point
    }
}

impl Credential {
    /// Reads what [`Credential::to_bytes`] writes.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let (blob, encrypted_seed) = (reader.sized().ok()?.to_vec(), reader.sized().ok()?.to_vec());
        reader.0.is_empty().then_some(Self { blob, encrypted_seed })
    }

    /// The two members, each after its size, as `TPM2_ActivateCredential` takes them.
    pub fn to_bytes(&self) -> Vec<u8> {
        Writer::default().sized(&self.blob).sized(&self.encrypted_seed).0
    }
}

impl Tpm {
    /// Makes a key that cannot leave this TPM.
    pub fn create_key(&mut self) -> Result<WrappedKey, TpmError> {
        let (parent, handle) = self.storage_key()?;
        let reply = self.send(Code::Create, &[handle], &[PASSWORD], SIGNING_KEY.creation())?;
        let mut reply = Reader(&reply);
        let private = reply.sized()?.to_vec();
        Ok(WrappedKey {
            parent,
            point: SIGNING_KEY.public_key(reply.sized()?).ok_or(TpmError::BadReply)?,
            private,
        })
    }

    /// Signs a SHA-256 digest, and returns ECDSA's `r` and `s`.
    pub fn sign(&mut self, key: &WrappedKey, digest: &[u8]) -> Result<[Vec<u8>; 2], TpmError> {
        const HASH_CHECK_TICKET: u16 = 0x8024;
        let handle = self.load(key)?;
        let parameters = Writer::default().sized(digest).u16(alg::ECDSA).u16(alg::SHA256);
        let parameters = parameters.u16(HASH_CHECK_TICKET).u32(NULL).sized(&[]);
        let reply = self.send(Code::Sign, &[handle], &[PASSWORD], parameters)?;
        let mut reply = Reader(&reply);
        let _scheme_and_hash = reply.u32()?;
        Ok([reply.sized()?.to_vec(), reply.sized()?.to_vec()])
    }

    /// Each endorsement key that this TPM has and lets be read. Those that are at their usual handles come first.
    ///
    /// The others are derived from the TPM's seed, as after it was cleared. For RSA that can take a minute.
    pub fn endorsement_keys(&mut self) -> Result<Vec<EndorsementKey>, TpmError> {
        let (mut persistent, mut derived) = (Vec::new(), Vec::new());
        for algorithm in EkAlgorithm::ALL {
            match self.endorsement_key(algorithm) {
                Ok((handle, public)) => {
                    let keys = if self.flush(handle) { &mut derived } else { &mut persistent };
                    keys.push(EndorsementKey { algorithm, public });
                }
                Err(error) if error.blames_an_argument() || error == TpmError::Locked => {}
                Err(error) => return Err(error),
            }
        }
        persistent.append(&mut derived);
        Ok(persistent)
    }

    /// Fails with [`TpmError::Locked`] if the endorsement keys cannot be used, as when their hierarchy has a password.
    pub fn check_endorsement_hierarchy(&mut self) -> Result<(), TpmError> {
        self.endorsement_session(EkAlgorithm::P256).map(drop)
    }

    /// Recovers the secret in `credential`. That works only if it was made for `key` and this TPM's endorsement key.
    pub fn activate_credential(
        &mut self,
        key: &WrappedKey,
        algorithm: EkAlgorithm,
        credential: &Credential,
    ) -> Result<Vec<u8>, TpmError> {
        let handles = [self.load(key)?, self.endorsement_key(algorithm)?.0];
        let sessions = [PASSWORD, self.endorsement_session(algorithm)?];
        let reply =
            self.send(Code::ActivateCredential, &handles, &sessions, Writer(credential.to_bytes()))?;
        Ok(Reader(&reply).sized()?.to_vec())
    }

    /// The storage key for new keys: what a wrapped key calls it, and its handle.
    fn storage_key(&mut self) -> Result<(Handle, Handle), TpmError> {
        match self.send_for_handle(Code::CreatePrimary, &[OWNER], &[PASSWORD], STORAGE_KEY.creation()) {
            Err(TpmError::Locked) => {
                let handle = self.persistent_storage_key()?.ok_or(TpmError::Locked)?;
                Ok((handle, handle))
            }
            created => Ok((OWNER, created?.0)),
        }
    }

    fn persistent_storage_key(&mut self) -> Result<Option<Handle>, TpmError> {
        match self.read_public(PERSISTENT_STORAGE_KEY)? {
            Some(area) if !template::has_no_da(&area) => Err(TpmError::ParentLacksNoDa),
            area => Ok(area.map(|_| PERSISTENT_STORAGE_KEY)),
        }
    }

    fn load(&mut self, key: &WrappedKey) -> Result<Handle, TpmError> {
        let parent = match key.parent {
            OWNER => self.storage_key()?.1,
            _ => self.persistent_storage_key()?.ok_or(TpmError::KeyLost)?,
        };
        let parameters = Writer::default().sized(&key.private).sized(&SIGNING_KEY.public_area(&key.point));
        let loaded = self.send_for_handle(Code::Load, &[parent], &[PASSWORD], parameters);
        self.flush(parent);
        Ok(loaded.map_err(|error| if error.blames_an_argument() { TpmError::KeyLost } else { error })?.0)
    }

    /// The handle and the public half of one endorsement key.
    fn endorsement_key(&mut self, algorithm: EkAlgorithm) -> Result<(Handle, Vec<u8>), TpmError> {
        let template = algorithm.template();
        for handle in template::EK_HANDLES {
            if let Some(public) = self.read_public(handle)?.and_then(|area| template.public_key(&area)) {
                return Ok((handle, public));
            }
        }
        self.is_making_rsa_key = algorithm == EkAlgorithm::Rsa2048;
        let created =
            self.send_for_handle(Code::CreatePrimary, &[ENDORSEMENT], &[PASSWORD], template.creation());
        self.is_making_rsa_key = false;
        let (handle, reply) = created?;
        Ok((handle, template.public_key(Reader(&reply).sized()?).ok_or(TpmError::BadReply)?))
    }

    /// A session that satisfies an endorsement key's policy. The one on P-384 would also take an empty password, but
    /// a power cut after that counts as a failed guess.
    fn endorsement_session(&mut self, algorithm: EkAlgorithm) -> Result<Handle, TpmError> {
        const POLICY_SESSION: u8 = 1;
        let is_p384 = algorithm == EkAlgorithm::P384;
        let parameters = Writer::default().sized(&[0; 16]).sized(&[]).bytes(&[POLICY_SESSION]).u16(alg::NULL);
        let parameters = parameters.u16(if is_p384 { alg::SHA384 } else { alg::SHA256 });
        let (session, _) = self.send_for_handle(Code::StartAuthSession, &[NULL, NULL], &[], parameters)?;
        let unconditional = Writer::default().sized(&[]).sized(&[]).sized(&[]).u32(0);
        self.send(Code::PolicySecret, &[ENDORSEMENT, session], &[PASSWORD], unconditional)?;
        if is_p384 {
            let branches = Writer::default().u32(2).sized(template::POLICY_A_SHA384);
            self.send(Code::PolicyOr, &[session], &[], branches.sized(template::POLICY_C_SHA384))?;
        }
        Ok(session)
    }
}
