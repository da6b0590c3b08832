//! The controller's challenge, with tpm2-tools in the box's place.

use keylet_tests::control_plane::CSRS;
use keylet_tests::{pki, process};
use serde_json::json;

use super::*;
use crate::controller::csr_builder::{Request, Requester, Subject, assert_denied, conditions, fresh_name};

const CONFINED: &str = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|sign";
const KEY: &str = "0x81000020";

/// A board whose name is bound to its TPM, and a token for that name.
struct Board<'a> {
    plane: &'a ControlPlane,
    tpm: Swtpm,
    ek: Ek,
    name: String,
    token: String,
}

impl<'a> Board<'a> {
    fn new(plane: &'a ControlPlane, ek: Ek) -> Self {
        let (tpm, name) = (Swtpm::with_ek(ek), fresh_name());
        bind(plane, &name, &tpm.ek_hash(ek));
        Board { token: token(plane, &["--for", &name, "--identity", "device"]), plane, tpm, ek, name }
    }

    /// Makes a key at [`KEY`] in `tpm`, and returns a request for it that offers this board's endorsement key.
    fn request_for_key_in(&self, tpm: &Swtpm, attributes: &str) -> Request {
        tpm.try_tool(&format!("evictcontrol -c {KEY}"));
        tpm.tool("createprimary -G ecc -c parent");
        tpm.tool(&format!("create -C parent -G ecc256:null:null -a {attributes} -u public -r private"));
        tpm.tool("load -C parent -u public -r private -c key");
        tpm.tool(&format!("evictcontrol -c key {KEY}"));
        let pem =
            tpm.openssl("req", &format!("-new -key handle:{KEY} -subj {}", self.subject())).success().stdout;
        self.request(pem)
    }

    fn subject(&self) -> String {
        format!("/O=keylet:devices/CN=keylet:device:{}", self.name)
    }

    fn request(&self, pem: String) -> Request {
        let algorithm = ["rsa2048", "p256", "p384"][self.ek as usize];
        let annotations =
            json!({format!("keylet/tpm-ek-{algorithm}"): pki::base64(self.tpm.ek_spki(self.ek))});
        Request { foreign: Some(pem), annotations, ..Request::of(&Subject::device(&self.name)) }
    }

    /// Submits `request`, and returns its name and the credential in its challenge.
    fn challenged(&self, request: &Request) -> (String, Vec<u8>) {
        let name = request.submit(self.plane, Requester::Token(&self.token));
        let condition = wait::some("a challenge", || conditions(self.plane, &name)).remove(0);
        assert_eq!(condition["type"], "TPMChallenge", "{condition}");
        (name, pki::from_base64(condition["message"].as_str().unwrap()).split_off(64))
    }

    /// Sends `secret` for the CSR `challenged`, and returns the type of the condition that the answer's CSR gets.
    fn answer(&self, challenged: &str, secret: &[u8]) -> Value {
        let name = self.send_answer(challenged, secret);
        wait::some("a ruling", || conditions(self.plane, &name)).remove(0)["type"].clone()
    }

    fn send_answer(&self, challenged: &str, secret: &[u8]) -> String {
        let answer = Request {
            name: Some(format!("{challenged}-{}", pki::random_hex(8))),
            signer: "keylet.internal/tpm-answer",
            annotations: json!({"keylet/tpm-answer": pki::base64(secret)}),
            ..Request::of(&Subject::device(&self.name))
        };
        answer.submit(self.plane, Requester::Token(&self.token))
    }

    fn state_of(&self, csr: &str) -> Value {
        conditions(self.plane, csr).unwrap().remove(0)["type"].clone()
    }
}

/// What `tpm2_activatecredential` recovers for `key`. `None` if the TPM refuses.
fn activate(tpm: &Swtpm, ek: Ek, key: &str, credential: &[u8]) -> Option<Vec<u8>> {
    tpm.directory.write("credential", [&[0xba, 0xdc, 0xc0, 0xde, 0, 0, 0, 1], credential].concat());
    tpm.tool("startauthsession --policy-session -S session");
    tpm.tool("policysecret -S session -c endorsement");
    let authorization = if ek == Ek::P384 { "" } else { " -P session:session" };
    let line =
        format!("activatecredential -c {key} -C {} -i credential -o secret{authorization}", ek.handle());
    let output = tpm.try_tool(&line);
    tpm.tool("flushcontext session");
    assert!(output.succeeded() || output.stderr.contains("Esys_ActivateCredential"), "{}", output.stderr);
    output.succeeded().then(|| tpm.read("secret"))
}

#[test]
fn tpm2_tools_answer_the_challenge_and_no_answer_serves_twice() {
    for ek in [Ek::Rsa, Ek::P256, Ek::P384] {
        let board = Board::new(plane(), ek);
        let request = board.request_for_key_in(&board.tpm, CONFINED);
        let (first, credential) = board.challenged(&request);
        let secret = activate(&board.tpm, ek, KEY, &credential).unwrap();
        for wrong in [&[0; 16], &secret[..15], &[]] {
            assert_eq!(board.answer(&first, wrong), "Denied");
        }
        assert!(
            board.state_of(&first) == "TPMChallenge" && record(plane(), &board.name)["enrolledKey"].is_null()
        );
        assert_eq!(
            (board.answer(&first, &secret), board.state_of(&first)),
            ("Approved".into(), "Approved".into())
        );

        // Kubernetes cleans up a CSR that has failed.
        let is_closed = |csr: &Value| csr["status"]["conditions"][1]["type"] == "Failed";
        let all = plane().get(CSRS);
        let answers = all["items"].as_array().unwrap().iter().filter(|csr| is_closed(csr));
        assert_eq!(
            answers.filter(|csr| csr["metadata"]["name"].as_str().unwrap().starts_with(&first)).count(),
            1
        );

        plane().delete(&format!("{CSRS}/{first}"));
        let (again, _) = board.challenged(&Request { name: Some(first), ..request });
        assert_eq!(
            (board.answer(&again, &secret), board.state_of(&again)),
            ("Denied".into(), "TPMChallenge".into())
        );
    }
}

#[test]
fn the_tpm_gives_no_answer_for_a_key_that_could_be_elsewhere() {
    let (board, other) = (Board::new(plane(), Ek::P256), Board::new(plane(), Ek::P256));
    let tpm = &board.tpm;

    let (_, credential) =
        board.challenged(&board.request_for_key_in(tpm, "sensitivedataorigin|userwithauth|noda|sign"));
    assert_eq!(activate(tpm, Ek::P256, KEY, &credential), None, "a key that can be duplicated");

    let openssl = |line: &str| process::run(tpm.program("openssl").args(line.split(' '))).success().stdout;
    openssl("ecparam -genkey -name prime256v1 -noout -out software.pem");
    openssl("pkey -in software.pem -pubout -out software.pub");
    let (_, credential) = board.challenged(
        &board.request(openssl(&format!("req -new -key software.pem -subj {}", board.subject()))),
    );
    tpm.tool("loadexternal -C n -G ecc -r software.pem -a userwithauth|noda|sign -c whole");
    assert_eq!(activate(tpm, Ek::P256, "whole", &credential), None, "a software key");
    // A public key alone can be loaded with any attributes, but cannot be authorized.
    tpm.tool(&format!("loadexternal -C n -G ecc -u software.pub -a {CONFINED} -c half"));
    assert_eq!(activate(tpm, Ek::P256, "half", &credential), None, "a software key's public half");

    // The other TPM has the key but not the endorsement key, and its answer is to a challenge of its own.
    let (csr, credential) = board.challenged(&board.request_for_key_in(&other.tpm, CONFINED));
    assert_eq!(activate(&other.tpm, Ek::P256, KEY, &credential), None, "another TPM");
    let pem = other
        .tpm
        .openssl("req", &format!("-new -key handle:{KEY} -subj {}", other.subject()))
        .success()
        .stdout;
    let secret = activate(&other.tpm, Ek::P256, KEY, &other.challenged(&other.request(pem)).1).unwrap();
    assert_eq!((board.answer(&csr, &secret), board.state_of(&csr)), ("Denied".into(), "TPMChallenge".into()));
    assert!(record(plane(), &board.name)["enrolledKey"].is_null());
}

#[test]
fn a_challenge_outlasts_its_controller_and_ends_after_an_hour() {
    let plane = &prepared(long_lived(), &[]);
    let (board, first) = (Board::new(plane, Ek::Rsa), Controller::start(plane, &[]));
    let request = board.request_for_key_in(&board.tpm, CONFINED);
    let ((prompt, credential), (late, late_credential)) =
        (board.challenged(&request), board.challenged(&request));
    drop(first);

    let mut condition = conditions(plane, &late).unwrap().remove(0);
    condition["lastUpdateTime"] = json!("2020-01-01T00:00:00Z");
    plane.patch(&format!("{CSRS}/{late}/approval"), &json!({"status": {"conditions": [condition]}}));
    for (csr, credential) in [(&prompt, credential), (&late, late_credential)] {
        board.send_answer(csr, &activate(&board.tpm, Ek::Rsa, KEY, &credential).unwrap());
    }
    let _replicas = [(); 3].map(|()| Controller::start(plane, &[]));
    wait::until("both to be settled", || {
        [&prompt, &late].iter().all(|csr| board.state_of(csr) != "TPMChallenge")
    });
    assert_eq!(board.state_of(&prompt), "Approved");
    assert_denied(plane, &late, "not answered in time");

    let device = flashed(&image(plane), &board.name, &board.tpm.settings());
    let _daemon = device.daemon();
    device.wait_for_certificate();
    for _ in 0..3 {
        device.run(&["rotate"]).success();
    }
}
