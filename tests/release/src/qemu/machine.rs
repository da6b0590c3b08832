//! Runs QEMU from power-on to power-off, with a root shell inside the guest.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use keylet_tests::{ControlPlane, Process, Scratch, wait};

/// Where a guest finds the API server, on port 443. It can reach nothing else but its TPM.
pub const SERVER_ADDRESS: &str = "10.0.2.100";

/// Where a guest with [`Hardware::tpm_socket`] finds swtpm.
pub const TPM_ADDRESS: &str = "10.0.2.101:2321";

/// The marker that follows a script's output, before its exit code.
const END: &str = "--end-of-script-- ";

/// The Debian architecture of a guest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Architecture {
    Arm64,
    Armhf,
}

impl Architecture {
    pub const BOTH: [Self; 2] = [Self::Armhf, Self::Arm64];

    /// The name that Debian uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Arm64 => "arm64",
            Self::Armhf => "armhf",
        }
    }
}

/// The files that a guest boots from.
pub struct Image {
    pub architecture: Architecture,
    pub directory: Scratch,
}

impl Image {
    pub fn kernel(&self) -> PathBuf {
        self.directory.join("vmlinuz")
    }

    pub fn initramfs(&self) -> PathBuf {
        self.directory.join("initramfs")
    }

    pub fn root_disk(&self) -> PathBuf {
        self.directory.join("root.img")
    }

    /// An empty file system, `/dev/vdb` in the guest.
    pub fn data_disk(&self) -> PathBuf {
        self.directory.join("data.img")
    }
}

/// The hardware, and the faults of it, that a guest is booted with.
#[derive(Default)]
pub struct Hardware {
    /// The clock starts in 1970.
    pub dead_rtc: bool,
    /// Writes take as long as on a cheap SD card.
    pub slow_disk: bool,
    /// The socket of swtpm on the host.
    pub tpm_socket: Option<String>,
}

/// A running QEMU process, and the root shell inside it. Dropping it cuts the power.
pub struct Machine {
    qemu: Process,
    shell: BufReader<UnixStream>,
}

impl Machine {
    /// Returns when the guest's first shell is ready. init has not started yet.
    pub fn power_on(image: &Image, plane: &ControlPlane, hardware: &Hardware) -> Machine {
        let sockets = Scratch::new("qemu");
        let listener = UnixListener::bind(sockets.join("shell")).expect("listen for the guest's shell");
        listener.set_nonblocking(true).expect("poll a listener");

        let mut command = qemu(image, plane, hardware);
        command.arg("-chardev").arg(format!("socket,id=shell,path={}", sockets.join("shell").display()));
        command.args(["-device", "virtio-serial-device", "-device", "virtserialport,chardev=shell"]);
        let mut qemu = Process::start(&mut command);
        let (stream, _) = wait::some("QEMU to connect", || {
            assert!(qemu.is_running(), "QEMU has exited");
            listener.accept().ok()
        });
        stream.set_read_timeout(Some(2 * wait::TIMEOUT)).expect("limit reads");
        let mut machine = Machine { qemu, shell: BufReader::new(stream) };
        machine.expect_shell();
        machine
    }

    /// Ends the first shell, upon which the guest starts `/sbin/init` and another shell.
    pub fn start_init(&mut self) {
        self.send("exit");
        self.expect_shell();
    }

    /// Runs `script` as root, stopping at its first error. Returns success, and both output streams.
    pub fn run(&mut self, script: &str) -> (bool, String) {
        self.start(script);
        let mut output = String::new();
        loop {
            let Some(line) = self.line() else { panic!("the guest went silent in `{script}`\n{output}") };
            match line.strip_prefix(END) {
                Some(code) => return (code == "0", output.trim().to_owned()),
                None => output += &format!("{line}\n"),
            }
        }
    }

    /// Starts `script`, whose output is then read with [`Machine::line`].
    pub fn start(&mut self, script: &str) {
        self.send(&format!("sh -ec {} </dev/null; printf '\\n%s%s\\n' '{END}' $?", quote(script)));
    }

    /// `None` once the guest is gone or has long been silent.
    pub fn line(&mut self) -> Option<String> {
        let mut line = Vec::new();
        self.shell.read_until(b'\n', &mut line).ok()?;
        Some(String::from_utf8_lossy(line.strip_suffix(b"\n")?).into_owned())
    }

    /// Runs `script`, which must switch the guest off.
    pub fn power_off(mut self, script: &str) {
        self.start(script);
        wait::until("the guest to power off", || !self.qemu.is_running());
    }

    /// What the guest has not synced is lost. Returns the lines that it had still sent.
    pub fn cut_power(mut self) -> Vec<String> {
        self.qemu.signal(keylet_tests::process::Signal::KILL);
        std::iter::from_fn(|| self.line()).collect()
    }

    /// Runs `script` for the report of a failed test. It never panics, and does not wait long.
    pub fn diagnostics(&mut self, script: &str) -> String {
        let _ = self.shell.get_ref().set_read_timeout(Some(Duration::from_secs(20)));
        let _ = writeln!(self.shell.get_mut(), "({script}) </dev/null; echo '{END}'");
        std::iter::from_fn(|| self.line().filter(|line| line != END)).collect::<Vec<_>>().join("\n")
    }

    fn send(&mut self, line: &str) {
        writeln!(self.shell.get_mut(), "{line}").expect("write to the guest's shell");
    }

    fn expect_shell(&mut self) {
        assert_eq!(self.line().as_deref(), Some("ready"), "the guest's shell did not start");
    }
}

pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn qemu(image: &Image, plane: &ControlPlane, hardware: &Hardware) -> Command {
    let (program, cpu) = match image.architecture {
        Architecture::Arm64 => ("qemu-system-aarch64", "cortex-a53"),
        Architecture::Armhf => ("qemu-system-arm", "cortex-a7"),
    };
    let mut qemu = Command::new(program);
    qemu.args([
        "-machine",
        "virt",
        "-cpu",
        cpu,
        "-m",
        "128",
        "-nodefaults",
        "-display",
        "none",
        "-no-reboot",
    ]);
    // The console joins QEMU's own messages, which a failure prints.
    qemu.args(["-chardev", "file,id=console,path=/dev/stderr,append=on", "-serial", "chardev:console"]);
    qemu.arg("-kernel").arg(image.kernel()).arg("-initrd").arg(image.initramfs());
    qemu.args(["-append", "console=ttyAMA0 quiet panic=-1 cma=0 cryptomgr.notests"]);
    qemu.args(["-rtc", if hardware.dead_rtc { "base=1970-01-02" } else { "base=utc" }]);
    // The guest numbers these from the last. Whatever reaches the host's cache outlives QEMU, so
    // the host need not sync.
    for (id, disk) in [("data", image.data_disk()), ("root", image.root_disk())] {
        let throttle = if hardware.slow_disk { ",throttling.iops-write=100" } else { "" };
        qemu.arg("-drive")
            .arg(format!("if=none,id={id},format=raw,cache=unsafe,file={}{throttle}", disk.display()));
        qemu.arg("-device").arg(format!("virtio-blk-device,drive={id}"));
    }
    let mut forward = format!("tcp:{SERVER_ADDRESS}:443-cmd:socat - TCP:{}", plane.address());
    if let Some(socket) = &hardware.tpm_socket {
        forward += &format!(",guestfwd=tcp:{TPM_ADDRESS}-cmd:socat - UNIX-CONNECT:{socket}");
    }
    qemu.arg("-netdev").arg(format!("user,id=net,restrict=on,ipv6=off,guestfwd={forward}"));
    qemu.args(["-device", "virtio-net-device,netdev=net", "-device", "virtio-rng-device"]);
    qemu
}
