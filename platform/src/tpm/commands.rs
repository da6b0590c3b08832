//! Sending one command to a TPM, and keeping track of what it has loaded there.

use std::time::Duration;

use super::error::{TpmError, rc};
use super::template;
use super::wire::{Reader, Writer};

/// The TPM's name for a hierarchy, a key or a session.
pub(super) type Handle = u32;

/// The session that authorizes with a password, which for keylet is always the empty one.
pub(super) const PASSWORD: Handle = 0x4000_0009;

/// How long a command may take. It is less than a TLS handshake may, so that a silent TPM is blamed and not the server.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long deriving an RSA key may take. It is Linux's own limit.
const RSA_TIMEOUT: Duration = Duration::from_secs(300);
/// How often a command is sent to a TPM that asks for it again. The pauses double, and add up to 2.5 s.
const ATTEMPTS: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(10);

/// A command code.
#[derive(Clone, Copy)]
pub(super) enum Code {
    CreatePrimary = 0x131,
    ActivateCredential = 0x147,
    PolicySecret = 0x151,
    Create = 0x153,
    Load = 0x157,
    Sign = 0x15d,
    FlushContext = 0x165,
    PolicyOr = 0x171,
    ReadPublic = 0x173,
    StartAuthSession = 0x176,
    GetCapability = 0x17a,
    PolicyGetDigest = 0x189,
}

/// Carries commands to a TPM.
pub trait Transport {
    /// Sends one whole command, and returns the whole reply.
    fn exchange(&mut self, command: &[u8], timeout: Duration) -> Result<Vec<u8>, TpmError>;
}

/// An open TPM. Dropping it flushes the keys and sessions that it has loaded.
pub struct Tpm {
    /// `None` after a failed exchange, whose late reply would pass for the next one's.
    transport: Option<Box<dyn Transport>>,
    loaded: Vec<Handle>,
    pub(super) is_making_rsa_key: bool,
}

impl Tpm {
    /// The TPM at the other end of `transport`.
    pub fn over(transport: Box<dyn Transport>) -> Self {
        Self { transport: Some(transport), loaded: Vec::new(), is_making_rsa_key: false }
    }

    /// Runs a command, and returns its reply's parameters. Each of `sessions` authorizes the handle at its position.
    pub(super) fn send(
        &mut self,
        code: Code,
        handles: &[Handle],
        sessions: &[Handle],
        parameters: Writer,
    ) -> Result<Vec<u8>, TpmError> {
        let reply = self.run(code, &encode(code, handles, sessions, &parameters))?;
        reply_parameters(Reader(&reply), sessions)
    }

    /// As [`Tpm::send`], for a command that loads a key or starts a session. It also returns the new handle.
    pub(super) fn send_for_handle(
        &mut self,
        code: Code,
        handles: &[Handle],
        sessions: &[Handle],
        parameters: Writer,
    ) -> Result<(Handle, Vec<u8>), TpmError> {
        let reply = self.run(code, &encode(code, handles, sessions, &parameters))?;
        let mut reply = Reader(&reply);
        let handle = reply.u32()?;
        self.loaded.push(handle);
        Ok((handle, reply_parameters(reply, sessions)?))
    }

    /// The public area of the key at `handle`, if there is one.
    pub(super) fn read_public(&mut self, handle: Handle) -> Result<Option<Vec<u8>>, TpmError> {
        match self.send(Code::ReadPublic, &[handle], &[], Writer::default()) {
            Err(error) if error.blames_an_argument() => Ok(None),
            reply => Ok(Some(Reader(&reply?).sized()?.to_vec())),
        }
    }

    /// Flushes `handle` if it was loaded through this value, and returns whether it was.
    pub(super) fn flush(&mut self, handle: Handle) -> bool {
        let Some(at) = self.loaded.iter().position(|own| *own == handle) else { return false };
        self.loaded.remove(at);
        // If this fails, it is left over as a killed process's would be.
        let _ = self.flush_context(handle);
        true
    }

    fn flush_context(&mut self, handle: Handle) -> Result<(), TpmError> {
        self.send(Code::FlushContext, &[handle], &[], Writer::default()).map(drop)
    }

    /// Sends `command` until the TPM takes it, and returns what follows the reply's header.
    fn run(&mut self, code: Code, command: &[u8]) -> Result<Vec<u8>, TpmError> {
        let loads = matches!(code, Code::CreatePrimary | Code::Create | Code::Load | Code::StartAuthSession);
        for attempt in 0..ATTEMPTS {
            let mut transport = self.transport.take().ok_or(TpmError::Busy)?;
            let reply =
                transport.exchange(command, if self.is_making_rsa_key { RSA_TIMEOUT } else { TIMEOUT })?;
            self.transport = Some(transport);
            let mut reader = Reader(&reply);
            let _tag_and_size = reader.bytes(6)?;
            match reader.u32()? {
                0 => return Ok(reader.0.to_vec()),
                rc::RETRY | rc::TESTING | rc::YIELDED => std::thread::sleep(FIRST_PAUSE * (1 << attempt)),
                rc::OBJECT_MEMORY if loads && self.flush_leftover(Leftover::Key)? => {}
                rc::SESSION_MEMORY if loads && self.flush_leftover(Leftover::Session)? => {}
                error => return Err(TpmError::of(code as u32, error)),
            }
        }
        Err(TpmError::Busy)
    }

    /// Flushes one thing that a killed keylet has left loaded, and returns whether there was any.
    ///
    /// A TPM does not record who loaded what, so it is known by its template or policy. Only a TPM without a resource
    /// manager has any.
    fn flush_leftover(&mut self, kind: Leftover) -> Result<bool, TpmError> {
        const HANDLES: u32 = 1;
        let query = Writer::default().u32(HANDLES).u32(kind as u32).u32(16);
        let reply = self.send(Code::GetCapability, &[], &[], query)?;
        let mut reply = Reader(&reply);
        let _has_more_and_capability = reply.bytes(5)?;
        for _ in 0..reply.u32()? {
            let handle = reply.u32()?;
            let is_leftover = match kind {
                _ if self.loaded.contains(&handle) => false,
                Leftover::Key => self.read_public(handle)?.is_some_and(|area| template::is_known(&area)),
                Leftover::Session => {
                    let digest = self.send(Code::PolicyGetDigest, &[handle], &[], Writer::default());
                    digest.is_ok_and(|reply| Reader(&reply).sized().is_ok_and(template::is_ek_policy))
                }
            };
            if is_leftover {
                return self.flush_context(handle).map(|()| true);
            }
        }
        Ok(false)
    }
}

/// What can fill a TPM up, with the first handle of its range.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Leftover {
    Key = 0x8000_0000,
    Session = 0x0200_0000,
}

impl Drop for Tpm {
    fn drop(&mut self) {
        while let Some(&handle) = self.loaded.last() {
            self.flush(handle);
        }
    }
}

fn encode(code: Code, handles: &[Handle], sessions: &[Handle], parameters: &Writer) -> Vec<u8> {
    const CONTINUE_SESSION: u8 = 1;
    let mut body = handles.iter().fold(Writer::default().u32(code as u32), |body, handle| body.u32(*handle));
    let mut authorizations = Writer::default();
    for session in sessions {
        authorizations = authorizations.u32(*session).sized(&[]).bytes(&[CONTINUE_SESSION]).sized(&[]);
    }
    if !sessions.is_empty() {
        body = body.u32(authorizations.0.len() as u32).bytes(&authorizations.0);
    }
    let (tag, body) = (if sessions.is_empty() { 0x8001 } else { 0x8002 }, body.bytes(&parameters.0).0);
    Writer::default().u16(tag).u32(6 + body.len() as u32).bytes(&body).0
}

/// The parameters follow their size only where the command had sessions.
fn reply_parameters(mut reply: Reader, sessions: &[Handle]) -> Result<Vec<u8>, TpmError> {
    let size = if sessions.is_empty() { reply.0.len() } else { reply.u32()? as usize };
    Ok(reply.bytes(size)?.to_vec())
}
