//! A TPM for a box: swtpm on a Unix socket, and tpm2-tools and OpenSSL to look at it without keylet.

use std::os::unix::net::UnixStream;
use std::process::Command;

use crate::process::{self, Output};
use crate::{Process, Scratch, pki, tools, wait};

/// Where `swtpm_setup` leaves the endorsement keys that it makes, and where [`Swtpm::with_ek`] puts one on P-256.
const RSA_EK: &str = "0x81010001";
const P256_EK: &str = "0x81010002";
const P384_EK: &str = "0x81010016";

/// A kind of endorsement key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ek {
    Rsa,
    P256,
    P384,
}

/// One TPM. It has no resource manager, and room for three keys.
pub struct Swtpm {
    /// Holds its state and its sockets, and is the tools' working directory.
    pub directory: Scratch,
    process: Option<Process>,
}

impl Ek {
    pub fn handle(self) -> &'static str {
        match self {
            Self::Rsa => RSA_EK,
            Self::P256 => P256_EK,
            Self::P384 => P384_EK,
        }
    }
}

impl Swtpm {
    /// A running TPM that has an endorsement key of this kind at its usual handle, and no other.
    pub fn with_ek(ek: Ek) -> Swtpm {
        let mut tpm = Swtpm { directory: Scratch::new("tpm"), process: None };
        let config = tpm.directory.write("setup.conf", "");
        let mut setup = tpm.program("swtpm_setup");
        process::run(setup.args(["--tpm2", "--tpmstate", ".", "--createek", "--config"]).arg(config))
            .success();
        tpm.power_on();
        for other in [Ek::Rsa, Ek::P384].into_iter().filter(|other| *other != ek) {
            tpm.tool(&format!("evictcontrol -c {}", other.handle()));
        }
        if ek == Ek::P256 {
            tpm.tool(&format!("createek -G ecc -c {P256_EK}"));
        }
        tpm
    }

    /// The value for `tpmDevice`.
    pub fn socket(&self) -> String {
        self.directory.join("socket").display().to_string()
    }

    /// The lines of a configuration that keeps its keys in this TPM.
    pub fn settings(&self) -> String {
        format!("keyStore: tpm\ntpmDevice: {}\n", self.socket())
    }

    pub fn power_on(&mut self) {
        let (socket, mut swtpm) = (self.socket(), self.program("swtpm"));
        swtpm.args(["socket", "--tpm2", "--tpmstate", "dir=.", "--flags", "not-need-init,startup-clear"]);
        swtpm.args(["--server", &format!("type=unixio,path={socket}")]);
        swtpm.args(["--ctrl", &format!("type=unixio,path={socket}.ctrl")]);
        self.process = Some(Process::start(&mut swtpm));
        wait::until("swtpm to listen", || UnixStream::connect(&socket).is_ok());
    }

    /// Kills it, so that it gets no `TPM2_Shutdown`, and removes its socket.
    pub fn cut_power(&mut self) {
        self.process = None;
        std::fs::remove_file(self.socket()).expect("a running TPM");
    }

    /// Runs `tpm2 LINE`, which is split at spaces, and then flushes the keys that it has left loaded.
    #[track_caller]
    pub fn try_tool(&self, line: &str) -> Output {
        let output = self.tool_without_flush(line);
        self.tool_without_flush("flushcontext --transient-object").success();
        output
    }

    /// As [`Swtpm::try_tool`], which must succeed. Returns what it prints.
    #[track_caller]
    pub fn tool(&self, line: &str) -> String {
        self.try_tool(line).success().stdout
    }

    #[track_caller]
    pub fn tool_without_flush(&self, line: &str) -> Output {
        process::run(self.program("tpm2").args(line.split(' ')))
    }

    /// Runs `openssl COMMAND` with the provider `tpm2`, and then `arguments`, which are split at spaces.
    #[track_caller]
    pub fn openssl(&self, command: &str, arguments: &str) -> Output {
        let mut openssl = self.program("openssl");
        openssl.args([command, "-provider", "tpm2", "-provider", "default", "-propquery", "?provider=tpm2"]);
        process::run(openssl.args(arguments.split(' ')))
    }

    /// The SubjectPublicKeyInfo of an endorsement key, as tpm2-tools reads it.
    pub fn ek_spki(&self, ek: Ek) -> Vec<u8> {
        self.tool(&format!("readpublic -c {} -f der -o ek.der", ek.handle()));
        self.read("ek.der")
    }

    pub fn ek_hash(&self, ek: Ek) -> String {
        format!("sha256:{}", pki::sha256(&self.ek_spki(ek)))
    }

    /// How many failed guesses count towards its lockout.
    pub fn failed_guesses(&self) -> u32 {
        let properties = self.tool("getcap properties-variable");
        let counter = properties.lines().find_map(|line| line.strip_prefix("TPM2_PT_LOCKOUT_COUNTER: 0x"));
        u32::from_str_radix(counter.expect(&properties), 16).expect("a number")
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        std::fs::read(self.directory.join(file)).expect(file)
    }

    pub fn program(&self, name: &str) -> Command {
        let mut command = tools::tpm_program(name).unwrap_or_else(|error| panic!("{error:#}"));
        let tcti = format!("swtpm:path={}", self.socket());
        command.current_dir(self.directory.path()).env("TPM2TOOLS_TCTI", &tcti).env("TPM2OPENSSL_TCTI", tcti);
        command
    }
}
