//! Boxes of one build work with the controller and the cluster commands of another, and both builds
//! read the same from the objects that either has written.

use std::fs;

use keylet_tests::control_plane::CLUSTER_INFO;
use keylet_tests::pki::Authority;
use keylet_tests::{ControlPlane, Device, Process, clock, wait};
use serde_json::{Value, json};

use super::compare::{assert_nothing_removed, changed_values, json_members};
use super::{Build, bare_with_long_certificates, for_each_release};
use crate::control_planes;
use crate::controller::controller_token;
use crate::support::*;

#[test]
fn released_boxes_work_with_the_present_controller_and_commands() {
    for_each_release(|release, present| {
        run_through_a_fleets_life(Builds { release, present, cluster: present, boxes: release });
    });
}

#[test]
fn present_boxes_work_with_a_released_controller_and_commands() {
    for_each_release(|release, present| {
        run_through_a_fleets_life(Builds { release, present, cluster: release, boxes: present });
    });
}

fn run_through_a_fleets_life(builds: Builds) {
    let mut fleet = Fleet::init(builds);
    let controller = fleet.start_controller(builds.cluster);
    let daemons = fleet.enrol();
    fleet.renew();
    fleet.check_the_controller();
    fleet.rotate_the_recovery_token();
    fleet.add_a_ca();
    fleet.switch_off_with_brief_certificates(daemons);
    fleet.list_tokens();
    fleet.begin_a_signing_key_rotation();
    let daemons = fleet.recover_after_expiry();

    drop(controller);
    let _controller = fleet.start_controller(builds.boxes);
    fleet.use_the_records_of_the_former_controller();
    drop(daemons);
    fleet.retire_and_forget();
}

/// The two builds of a test, by age and by role.
#[derive(Clone, Copy)]
struct Builds<'a> {
    release: &'a Build,
    present: &'a Build,
    /// Runs the controller and the administrator's commands.
    cluster: &'a Build,
    /// Runs on the boxes.
    boxes: &'a Build,
}

/// A private cluster with a node and a device.
struct Fleet<'a> {
    builds: Builds<'a>,
    plane: ControlPlane,
    boxes: [Device; 2],
}

impl<'a> Fleet<'a> {
    /// Prepares the cluster with the release and then with the cluster's build, as after an upgrade.
    fn init(builds: Builds<'a>) -> Fleet<'a> {
        let plane = control_planes::private(bare_with_long_certificates());
        plane.delete(CLUSTER_INFO);
        let fleet = Fleet { builds, plane, boxes: [(); 2].map(|()| builds.boxes.device()) };
        for build in [builds.release, builds.cluster] {
            for line in ["cluster init --dry-run", "cluster init --dry-run --recovery"] {
                let [released, present] = fleet.read_with_both(line);
                assert!(released["items"][0].is_object(), "{released:#}");
                assert_eq!(changed_values(&released, &present), [""; 0], "{line}");
            }
            build.admin(&fleet.plane, "cluster init --recovery").success();
        }
        fleet
    }

    /// Runs a command of the cluster's build, which must succeed.
    #[track_caller]
    fn admin(&self, line: &str) {
        self.builds.cluster.admin(&self.plane, line).success();
    }

    /// The JSON that the release and the present build print for one state of the cluster.
    fn read_with_both(&self, line: &str) -> [Value; 2] {
        let Builds { release, present, .. } = self.builds;
        wait::some("the cluster to stay the same between two reads", || {
            let [before, present, after] =
                [release, present, release].map(|build| build.admin(&self.plane, line));
            (without_prose(before.json()) == without_prose(after.json())).then(|| {
                assert_eq!(before.code, present.code, "the exit code of `{line}`");
                [before.json(), present.json()]
            })
        })
    }

    /// The release's `-o json` report, after asserting that the present build's has all its members and values.
    fn report(&self, command: &str) -> Value {
        let [released, present] = self.read_with_both(&format!("{command} -o json"));
        assert_nothing_removed(command, &json_members(&released), &json_members(&present));
        let changed = changed_values(&without_prose(released.clone()), &without_prose(present));
        assert_eq!(changed, [""; 0], "{command}");
        released
    }

    /// Waits until the `-o json` report of the cluster's build meets `condition`.
    #[track_caller]
    fn wait_for_report(&self, command: &str, condition: impl Fn(&Value) -> bool) {
        let mut last = Value::Null;
        let reached = wait::poll(wait::TIMEOUT, || {
            last = self.builds.cluster.admin(&self.plane, &format!("{command} -o json")).json();
            condition(&last).then_some(())
        });
        assert!(reached.is_some(), "waited in vain; `{command}` says {last:#}");
    }

    /// Waits until `fleet list` shows both boxes, and each meets `condition`.
    #[track_caller]
    fn wait_for_both_boxes(&self, condition: impl Fn(&Value) -> bool) {
        self.wait_for_report("fleet list", |list| {
            self.boxes.iter().all(|device| item(list, "name", &device.name).is_some_and(&condition))
        });
    }

    /// Starts a controller that has only the rights that `cluster init` gives it.
    fn start_controller(&self, build: &Build) -> (Process, Device) {
        let (host, kubeconfig) =
            (build.device(), self.plane.kubeconfig().token(&controller_token(&self.plane)));
        let file = host.write("controller.kubeconfig", kubeconfig.to_string());
        (host.spawn(&["controller", "--kubeconfig", &file]), host)
    }

    /// Each box enrols, checks in and registers a recovery key. Each build makes one of the two tokens.
    fn enrol(&self) -> [Process; 2] {
        let [node, device] = &self.boxes;
        self.builds.cluster.enrol(&self.plane, node, "node");
        self.builds.boxes.enrol(&self.plane, device, "device");
        self.boxes.iter().for_each(|device| device.configure("checkIn: 1s"));
        let daemons = self.boxes.each_ref().map(Device::daemon);
        self.wait_for_both_boxes(|listed| listed["recovery"] == true && listed["wayBack"] == true);
        daemons
    }

    fn renew(&self) {
        for device in &self.boxes {
            device.run(&["rotate"]).success();
        }
        let before = self.boxes.each_ref().map(Device::wait_for_certificate);
        // A box ignores a request that is older than its certificate.
        wait::for_a_later_timestamp();
        self.admin("fleet rotate --all --spread 1s");
        for (device, old) in self.boxes.iter().zip(&before) {
            device.wait_for_certificate_after(old);
            assert_kubectl_works(&self.plane, device);
        }
        self.wait_for_both_boxes(|listed| listed["rotationRequested"] == false);
    }

    /// A release's controller may leave no mark, and must not be reported as absent for that.
    fn check_the_controller(&self) {
        let report = self.builds.present.admin(&self.plane, "cluster check -o json").json();
        assert_ne!(item(&report, "name", "controller").unwrap()["status"], "fails", "{report:#}");
    }

    fn rotate_the_recovery_token(&self) {
        self.admin("token rotate");
        wait::until("both boxes to report the new token", || {
            self.builds.boxes.admin(&self.plane, "token prune").succeeded()
        });
    }

    fn add_a_ca(&self) {
        assert_eq!(self.report("trust status")["step"], "done");
        let next = Authority::new("next");
        self.plane.admin_trusts(&[&self.plane.ca, &next]);
        self.admin(&format!("trust add {}", self.plane.directory.write("next.crt", next.pem()).display()));
        for device in &self.boxes {
            wait::until("the box to trust the new CA", || {
                fs::read_to_string(device.path("state/ca.crt")).unwrap().contains(&next.pem())
            });
        }
        self.wait_for_report("trust status", |report| report["step"] == "accept");

        let report = self.report("trust status");
        let new = report["cas"].as_array().unwrap().iter().find(|ca| ca["role"] == "new").unwrap();
        assert_eq!((&new["pin"], &new["trustedBy"]), (&json!(next.certificate.pin()), &json!(2)));
        assert!(report["waitingFor"][0].is_object(), "{report:#}");
    }

    /// Comes before the steps that need no box, so that the certificates run out meanwhile.
    fn switch_off_with_brief_certificates(&mut self, daemons: [Process; 2]) {
        for daemon in daemons {
            daemon.terminate().success();
        }
        self.plane.sign_for(control_planes::SHORT_LIFETIME_SECONDS);
        for device in &self.boxes {
            device.run(&["rotate"]).success();
        }
    }

    fn list_tokens(&self) {
        self.admin("token create aaaaaa.0123456789abcdef --for gw-* --identity device --description depot");
        self.admin("token create bbbbbb.0123456789abcdef --ttl 0");

        let list = self.report("token list");
        let named = item(&list, "id", "aaaaaa").unwrap();
        assert_eq!([&named["for"], &named["identity"], &named["description"]], ["gw-*", "device", "depot"]);
        assert!(item(&list, "id", "bbbbbb").unwrap()["expires"].is_null());
    }

    /// Goes as far as a rotation can without restarting the API server.
    fn begin_a_signing_key_rotation(&self) {
        self.admin("signing-key rotate");
        assert_eq!(self.report("signing-key status")["step"], "generate");
        let (host, kubeconfig) = (self.builds.cluster.device(), self.plane.admin_kubeconfig());
        let _controller = host.spawn(&[
            "controller",
            "--controllers=signingkey",
            "--kubeconfig",
            kubeconfig.to_str().unwrap(),
        ]);
        self.wait_for_report("signing-key status", |report| report["step"] == "distribute");

        let report = self.report("signing-key status");
        assert!(report["keys"].as_array().unwrap().iter().any(|key| key["role"] == "next"), "{report:#}");
        self.builds.boxes.admin(&self.plane, "signing-key rotate").success().mentions(&["under way"]);
    }

    fn recover_after_expiry(&self) -> [Process; 2] {
        let expired = self.boxes.each_ref().map(Device::wait_for_certificate);
        wait::until("the certificates to expire", || {
            expired.iter().all(|old| clock::now() > old.validity.end)
        });
        let daemons = self.boxes.each_ref().map(Device::daemon);
        for (device, old) in self.boxes.iter().zip(&expired) {
            assert_eq!(device.wait_for_certificate_after(old).subject, old.subject);
        }
        self.wait_for_both_boxes(|listed| listed["recoveries"].as_u64() >= Some(1));
        daemons
    }

    /// A device renews only if its record can be read, and replaces its recovery key only if that has the old one.
    fn use_the_records_of_the_former_controller(&self) {
        let [_, device] = &self.boxes;
        device.run(&["rotate"]).success();
        device.run(&["rotate", "--recovery-key"]).success();
    }

    /// Each build retires one box, and then forgets the one that the other retired.
    fn retire_and_forget(&self) {
        let [node, device] = self.boxes.each_ref().map(|device| device.name.as_str());
        let in_policy = || {
            let policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
            let policy = self.plane.get(&format!("{policies}/keylet-retired"))["spec"].to_string();
            [node, device].map(|name| policy.contains(name))
        };
        self.admin(&format!("fleet retire {device}"));
        let list = self.report("fleet list");
        for (name, identity, is_retired) in [(node, "node", false), (device, "device", true)] {
            let listed = item(&list, "name", name).unwrap();
            assert_eq!((&listed["identity"], &listed["retired"]), (&json!(identity), &json!(is_retired)));
            assert!(listed["lastRecovery"].is_string(), "{listed:#}");
        }

        self.builds.boxes.admin(&self.plane, &format!("fleet retire {node}")).success();
        assert_eq!(in_policy(), [true, true]);
        self.builds.boxes.admin(&self.plane, &format!("fleet forget {device}")).success();
        assert_eq!(in_policy(), [true, false]);
        self.admin(&format!("fleet forget {node}"));
        assert_eq!(self.report("fleet list")["items"], json!([]));
    }
}

/// The item of a list report whose `member` is `value`.
fn item<'a>(list: &'a Value, member: &str, value: &str) -> Option<&'a Value> {
    list["items"].as_array()?.iter().find(|item| item[member] == value)
}

/// Empties each string that has a space. Sentences are for people, and a later build may reword them.
fn without_prose(value: Value) -> Value {
    match value {
        Value::String(text) if text.contains(' ') => json!(""),
        Value::Array(items) => items.into_iter().map(without_prose).collect(),
        Value::Object(members) => {
            members.into_iter().map(|(name, member)| (name, without_prose(member))).collect()
        }
        other => other,
    }
}
