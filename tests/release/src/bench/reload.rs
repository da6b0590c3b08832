//! Measures credential reload: the time from writing a credential's file to the API server's first answer
//! to that credential.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use keylet_tests::client::{Endpoint, reviewed_user, self_review};
use keylet_tests::pki::Template;
use keylet_tests::{ControlPlane, Device, wait};

use super::table::Table;
use super::{Bench, median, milliseconds, percentile, proxy};

const ROUNDS: usize = 200;
/// client-go reads a certificate's file again every five minutes.
const CLIENT_GO_TIMEOUT: Duration = Duration::from_secs(420);

/// A box whose kubeconfig names a file, which holds one of two credentials in turn.
struct CredentialFile {
    label: &'static str,
    device: Device,
    /// The file's contents, and the user that the server takes their holder for.
    credentials: [(String, String); 2],
}

impl CredentialFile {
    fn each(plane: &ControlPlane) -> [CredentialFile; 2] {
        let tokens = [plane.token(), plane.token()].map(|token| {
            let user = format!("system:bootstrap:{}", &token[..6]);
            (token, user)
        });
        let certificates = ["first", "second"].map(|name| {
            let pair = plane.client_ca().issue(&Template::user(name));
            (pair.certificate.pem() + &pair.key.pem(), name.to_owned())
        });
        [
            ("token file", &["tokenFile"][..], tokens),
            ("certificate file", &["client-certificate", "client-key"], certificates),
        ]
        .map(|(label, members, credentials)| {
            let device = Device::default();
            let file = device.write("credential", &credentials[0].0);
            let kubeconfig =
                members.iter().fold(plane.kubeconfig(), |config, member| config.user(member, &*file));
            device.write("kubeconfig", kubeconfig.to_string());
            CredentialFile { label, device, credentials }
        })
    }

    /// Changes the credential `rounds` times, and asks who it is with `pause` between requests.
    fn time_changes(&self, endpoint: &Endpoint, rounds: usize, pause: Duration, limit: Duration) -> Vec<f64> {
        let mut client = endpoint.connect().expect("a proxy");
        let mut user = || reviewed_user(&client.exchange(&self_review()).expect("a reply"));
        assert_eq!(user(), self.credentials[0].1);
        let change = |(contents, expected): &(String, String)| {
            // Real changes do not come back to back.
            sleep(Duration::from_millis(50));
            self.device.write("credential", contents);
            let written = Instant::now();
            while user() != *expected {
                assert!(written.elapsed() < limit, "the change to the {} was never taken up", self.label);
                sleep(pause);
            }
            milliseconds(written.elapsed())
        };
        self.credentials.iter().cycle().skip(1).take(rounds).map(change).collect()
    }
}

pub fn measure(bench: &Bench) {
    let mut table = Table::new(&format!("File change to first use, through keylet proxy: {ROUNDS} changes"));
    for source in CredentialFile::each(&bench.plane) {
        let proxy = proxy::Proxy::keylet(bench, &source.device);
        let times = source.time_changes(&proxy.endpoint, ROUNDS, Duration::ZERO, wait::TIMEOUT);
        table.row(&format!("{}: median", source.label), median(times.clone()), "ms");
        table.row(&format!("{}: 90th percentile", source.label), percentile(times, 90), "ms");
    }
    table.print();
}

pub fn measure_client_go(bench: &Bench) {
    let mut table =
        Table::new("File change to first use, through kubectl proxy: one change, just after its start");
    let sources = CredentialFile::each(&bench.plane);
    thread::scope(|scope| {
        let threads = sources.each_ref().map(|source| {
            scope.spawn(move || {
                let proxy = proxy::Proxy::kubectl(bench, &source.device);
                source.time_changes(&proxy.endpoint, 1, Duration::from_millis(500), CLIENT_GO_TIMEOUT)[0]
            })
        });
        for (source, thread) in sources.iter().zip(threads) {
            table.row(source.label, thread.join().expect("kubectl's reload") / 1000.0, "s");
        }
    });
    table.print();
}
