//! Stands between keylet and swtpm, for the faults that swtpm cannot be made to show.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use keylet_tests::Scratch;
use keylet_tests::tpm::Swtpm;

pub const SIGN: u32 = 0x15d;

/// What becomes of one command.
pub enum Fate {
    Passed,
    /// It is answered with this response code, and does not reach the TPM.
    Refused(u32),
    /// It is answered with these bytes, and the connection ends.
    Answered(&'static [u8]),
    /// It gets no answer.
    Ignored,
}

type Rule = Box<dyn FnMut(u32) -> Fate + Send>;

pub struct TpmRelay {
    directory: Scratch,
    rule: Arc<Mutex<Rule>>,
    is_stopping: Arc<AtomicBool>,
    /// keylet's end of the connection that is being served.
    client: Arc<Mutex<Option<UnixStream>>>,
    thread: Option<JoinHandle<()>>,
}

impl TpmRelay {
    pub fn before(tpm: &Swtpm) -> TpmRelay {
        let (directory, target) = (Scratch::new("tpm-relay"), tpm.socket());
        let listener = UnixListener::bind(directory.join("socket")).unwrap();
        let rule = Arc::new(Mutex::new(Box::new(|_| Fate::Passed) as Rule));
        let mut relay =
            TpmRelay { directory, rule, is_stopping: Arc::default(), client: Arc::default(), thread: None };
        let (rule, is_stopping, served) =
            (relay.rule.clone(), relay.is_stopping.clone(), relay.client.clone());
        relay.thread = Some(thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !is_stopping.load(SeqCst)) {
                *served.lock().unwrap() = client.try_clone().ok();
                let _ = UnixStream::connect(&target).and_then(|tpm| serve(&client, &tpm, &rule));
                let _ = client.shutdown(Shutdown::Both);
            }
        }));
        relay
    }

    pub fn settings(&self) -> String {
        format!("keyStore: tpm\ntpmDevice: {}\n", self.directory.join("socket").display())
    }

    /// `rule` gets the code of each command from now on.
    pub fn decide(&self, rule: impl FnMut(u32) -> Fate + Send + 'static) {
        *self.rule.lock().unwrap() = Box::new(rule);
    }

    /// Ends the connection that is being served.
    pub fn cut(&self) {
        self.client.lock().unwrap().iter().for_each(|client| _ = client.shutdown(Shutdown::Both));
    }
}

impl Drop for TpmRelay {
    fn drop(&mut self) {
        self.is_stopping.store(true, SeqCst);
        self.cut();
        let _ = UnixStream::connect(self.directory.join("socket"));
        self.thread.take().map(JoinHandle::join);
    }
}

fn serve(mut client: &UnixStream, mut tpm: &UnixStream, rule: &Mutex<Rule>) -> io::Result<()> {
    loop {
        let command = read_message(client)?;
        let fate = rule.lock().unwrap()(u32::from_be_bytes(command[6..10].try_into().unwrap()));
        match fate {
            Fate::Passed => {
                tpm.write_all(&command)?;
                client.write_all(&read_message(tpm)?)?;
            }
            Fate::Refused(code) => {
                client.write_all(&[&[0x80, 1, 0, 0, 0, 10], &code.to_be_bytes()[..]].concat())?
            }
            Fate::Answered(bytes) => return client.write_all(bytes),
            Fate::Ignored => {}
        }
    }
}

fn read_message(mut stream: &UnixStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; 10];
    stream.read_exact(&mut message)?;
    message.resize(u32::from_be_bytes(message[2..6].try_into().unwrap()) as usize, 0);
    stream.read_exact(&mut message[10..]).map(|()| message)
}
