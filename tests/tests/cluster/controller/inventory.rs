//! `fleet add`, `label`, `show` and `list`, selectors, and tokens that enrol only listed names.

use std::io::Write;
use std::process::Stdio;

use keylet_tests::control_plane::CSRS;
use keylet_tests::process::{self, Output};
use keylet_tests::{ControlPlane, Device, wait};
use serde_json::{Value, json};

use super::csr_builder::{Request, Requester, Subject, conditions, decision, enrol, fresh_name};
use super::{Controller, RECORDS, bare_options, join, managed, prepared, record, token};
use crate::fleet::{fleet, wait_for_member};

/// The boxes that `selector` matches, sorted.
pub fn names(plane: &ControlPlane, selector: &str) -> Vec<String> {
    let list = fleet(plane, &["list", "-o", "json", "-l", selector]).success().json();
    let mut names: Vec<_> =
        list["items"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect();
    names.sort();
    names
}

#[track_caller]
pub fn wait_for_state(plane: &ControlPlane, name: &str, state: &str) -> Value {
    wait_for_member(plane, &Device::named(name), |member| member["state"] == state)
}

fn import(plane: &ControlPlane, text: impl AsRef<[u8]>, flags: &[&str]) -> Output {
    let host = Device::default();
    fleet(plane, &[&["add", "--from", &host.write("boxes.csv", text)], flags].concat())
}

/// `keylet fleet ARGS` with `input` on its standard input.
fn fleet_with_input(plane: &ControlPlane, args: &[&str], input: &str) -> std::process::Output {
    let host = Device::default();
    let mut command = host.command(&[&["fleet"], args].concat());
    command.arg("--kubeconfig").arg(plane.admin_kubeconfig());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

#[test]
fn adding_is_idempotent_and_a_bad_file_or_a_dry_run_changes_nothing() {
    let (plane, [new, enrolled, retired]) = (managed(), [(); 3].map(|()| fresh_name()));
    enrol(plane, &Subject::device(&enrolled), &enrolled, "device");
    fleet(plane, &["retire", "--force", &retired]).success();

    import(plane, format!("name\n{new}\n\nbad_name\n{new}\n"), &[])
        .exits(2)
        .mentions(&["row 4: ", "row 5: "]);
    let conflict = format!("name,identity\n{new},node\n{enrolled},node\n");
    import(plane, conflict, &[]).exits(2).mentions(&[&format!("row 3: {enrolled} has enrolled as a device")]);
    import(plane, b"name\ngw-\xe9\n", &[]).exits(2).mentions(&["UTF-8"]);
    import(plane, "\n".repeat((32 << 20) + 1), &[]).exits(2).mentions(&["boxes.csv"]);
    let good = format!("name,label:site,Serial\n{new},oslo,1\n{enrolled},rome,2\n{retired},,3\n");
    import(plane, &good, &["--dry-run"]).success().mentions(&["1 added, 1 changed, 1 unchanged (dry run)"]);
    assert_eq!(record(plane, &new), Value::Null);

    import(plane, &good, &[]).success().mentions(&["1 added, 1 changed", "Serial", "stay retired", &retired]);
    let version = || plane.get(&format!("{RECORDS}/{new}"))["metadata"]["resourceVersion"].clone();
    let before = version();
    import(plane, &good, &[]).success().mentions(&["0 added, 0 changed, 3 unchanged"]);
    assert_eq!(version(), before);
    assert!(
        record(plane, &retired)["retired"].is_string() && record(plane, &enrolled)["identity"] == "device"
    );
    let listed = wait_for_state(plane, &new, "listed");
    assert_eq!((&listed["labels"], &listed["lastContact"]), (&json!({"site": "oslo"}), &Value::Null));
}

#[test]
fn the_csv_is_a_backup_that_restores_labels_and_retirements() {
    let plane = &prepared(bare_options(), &[]);
    let file = "name,identity,label:site,label:example.com/Spare,retired\na,device,oslo,(empty),\nb,node,,,yes\nc,,007,,\n";
    import(plane, file, &[]).success().mentions(&["retired: b"]);
    let backup = fleet(plane, &["list", "-o", "csv"]).success().stdout;
    ["a", "b", "c"].iter().for_each(|name| _ = fleet(plane, &["forget", name]).success());
    let write_as_b = || {
        let request = Request::of(&Subject::node("b"));
        request.try_submit(plane, Requester::User(&Subject::node("b"))).status
    };
    wait::until("the retirement to be lifted", || write_as_b() == 201);

    assert!(fleet_with_input(plane, &["add", "--from", "-"], &backup).status.success());

    assert_eq!(fleet(plane, &["list", "-o", "csv"]).success().stdout, backup);
    assert_eq!(
        wait_for_state(plane, "a", "listed")["labels"],
        json!({"site": "oslo", "example.com/Spare": ""})
    );
    assert_eq!(write_as_b(), 403);
}

#[test]
fn a_selector_matches_what_kubectl_matches() {
    let (plane, batch) = (managed(), fresh_name());
    let rows = ["a,oslo,1", "b,rome,12", "c,(empty),x", "d,,"].map(|row| format!("{batch}-{row}\n")).concat();
    import(plane, format!("name,label:site,label:rack\n{rows}"), &["--label", &format!("batch={batch}")])
        .success();
    for requirement in [
        "site=oslo",
        "site == oslo",
        "site!=oslo",
        "site=",
        "site!=",
        "site",
        "!site",
        "! site",
        "site in (oslo, rome)",
        "site in(oslo,)",
        "site notin (oslo),rack",
        "site in ()",
        "rack>1",
        "rack<12",
        "Site=oslo",
        "site=a=b",
        "site in oslo",
        "site in (oslo",
        "site oslo",
        "!site=oslo",
        "rack>x",
        "rack>-1",
        "",
        "a/b/c",
    ] {
        let selector = format!("batch={batch},{requirement}");
        let mut kubectl = plane.kubectl(plane.admin_kubeconfig());
        let theirs =
            process::run(kubectl.args(["get", "cm", "-n", "keylet-fleet", "-o", "name", "-l", &selector]));
        if theirs.succeeded() {
            let theirs: Vec<_> = theirs.stdout.lines().map(|line| line.replace("configmap/", "")).collect();
            assert_eq!(names(plane, &selector), theirs, "{requirement}");
        } else {
            fleet(plane, &["list", "-l", &selector]).exits(2);
        }
    }
}

#[test]
fn labels_are_changed_as_kubectl_changes_them_and_never_by_the_box() {
    let (plane, device, other) = (managed(), Device::default(), fresh_name());
    join(plane, &device, &["--for", &device.name, "--identity", "device"]).success();
    let _daemon = device.daemon();
    fleet(plane, &["add", &other]).success();
    let (name, ring) = (device.name.as_str(), format!("ring={other}"));
    let label = |args: &[&str]| fleet(plane, &[&["label"], args].concat());

    label(&[name, "nobody", &ring]).exits(1).mentions(&["no box named nobody"]);
    label(&[name, &other, &ring, "site=oslo"]).success().mentions(&["labelled"]);
    label(&["-l", &ring, "site=rome", "new=1"]).exits(1).mentions(&["--overwrite"]);
    assert!(names(plane, &format!("{ring},new")).is_empty());
    label(&[name, "site=rome", "--overwrite"]).success();
    label(&[&other, "site-"]).success();
    assert_eq!(names(plane, &format!("{ring},site=rome")), [name]);
    assert_eq!(names(plane, &format!("{ring},!site")), [other.as_str()]);
    for wrong in
        [&[name][..], &["a=b"], &[name, "keylet/record-"], &[name, "-l", "a", "a=b"], &[name, "a=b", "a-"]]
    {
        label(wrong).exits(2);
    }

    wait_for_member(plane, &device, |member| member["lastContact"].is_string());
    let as_box = |kind| {
        let mut kubectl = plane.kubectl(device.kubeconfig());
        process::run(kubectl.args(["label", kind, name, "-n", "keylet-fleet", "trusted=yes"]))
    };
    as_box("configmap").exits(1).mentions(&["forbidden"]);
    as_box("lease").success();
    assert!(names(plane, &format!("{ring},trusted")).is_empty());
    assert_eq!(
        fleet(plane, &["rotate", "-l", &ring]).success().stdout,
        format!("{name} renews at its next contact\n")
    );
}

#[test]
fn retiring_by_selector_shows_the_boxes_and_asks_first() {
    let (plane, [first, second, kept]) = (managed(), [(); 3].map(|()| fresh_name()));
    let selector = format!("lost={first}");
    fleet(plane, &["add", &first, &second, "--label", &selector]).success();
    fleet(plane, &["add", &kept]).success();
    let retired = || [&first, &second, &kept].map(|name| record(plane, name)["retired"].is_string());

    fleet(plane, &["retire", "-l", "", "--yes"]).exits(2);
    for answer in ["", "n\n"] {
        let declined = fleet_with_input(plane, &["retire", "-l", &selector], answer);
        assert!(!declined.status.success() && String::from_utf8(declined.stdout).unwrap().contains(&second));
    }
    assert_eq!(retired(), [false; 3]);

    let agreed = fleet_with_input(plane, &["retire", "-l", &selector], "y\n");
    assert!(
        agreed.status.success() && String::from_utf8(agreed.stdout).unwrap().contains("has not enrolled")
    );
    assert_eq!(retired(), [true, true, false]);
    let image_token = token(plane, &["--for", &first, "--identity", "device", "--listed-only"]);
    Request::of(&Subject::device(&first)).is_denied(plane, Requester::Token(&image_token), "retired");
}

#[test]
fn a_listed_name_enrols_once_and_as_its_listed_identity() {
    let (plane, batch) = (managed(), fresh_name());
    let [device, node] = ["device", "node"].map(|kind| format!("{batch}-{kind}"));
    import(plane, format!("name,identity\n{device},device\n{node},node\n"), &[]).success();
    let image_token =
        token(plane, &["--for", &format!("{batch}-*"), "--identity", "device", "--listed-only"]);
    let by = Requester::Token(&image_token);

    Request::of(&Subject::device(&device)).is_approved(plane, by);
    Request::of(&Subject::device(&device)).is_denied(plane, by, &device);
    Request::of(&Subject::device(&node)).is_denied(plane, by, "node");
}

#[test]
fn a_flood_of_strangers_holds_up_no_listed_box_and_does_not_fill_the_list() {
    let plane = &prepared(bare_options(), &[]);
    let controller = Controller::start(plane, &[]);
    let image_token = token(plane, &["--for", "gw-*", "--identity", "device", "--listed-only"]);
    let ask = |name: &str| Request::of(&Subject::device(name)).submit(plane, Requester::Token(&image_token));
    fleet(plane, &["add", "gw-listed"]).success();
    let strangers: Vec<_> = (0..150).map(|number| ask(&format!("gw-{number}"))).collect();

    assert_eq!(decision(plane, &ask("gw-listed"))["type"], "Approved");

    let list = wait::some("all to be counted", || {
        Some(fleet(plane, &["list", "-o", "json"]).success().json()).filter(|list| list["waiting"] == 150)
    });
    assert_eq!(list["items"].as_array().unwrap().len(), 101);
    fleet(plane, &["list"]).success().mentions(&["150 names wait", "gw-listed"]);
    assert_eq!(fleet(plane, &["list", "-o", "csv"]).success().stdout.lines().count(), 2);
    fleet(plane, &["show", "gw-99"]).success().mentions(&["waiting", "PENDING CSR", &strangers[99]]);

    // A name that is added while the controller is down gets in too.
    drop(controller);
    fleet(plane, &["add", "gw-99"]).success();
    let _controller = Controller::start(plane, &[]);
    assert_eq!(decision(plane, &strangers[99])["type"], "Approved");
    assert_eq!(conditions(plane, &strangers[98]).unwrap_or_default(), [] as [Value; 0]);
    assert_eq!(
        plane.get(&format!("{CSRS}?labelSelector=keylet/waiting"))["items"].as_array().unwrap().len(),
        149
    );
}

#[test]
fn show_gives_all_that_is_known_of_a_box() {
    let (plane, device) = (managed(), Device::default());
    let (name, other) = (device.name.as_str(), device.path("other"));
    join(plane, &device, &["--for", name, "--identity", "device"]).success();
    fleet(plane, &["label", name, "site=oslo"]).success();
    device.configure(&format!(
        "checkIn: 2s\ncertificates: [{{signerName: example.com/nobody, commonName: x, dir: {other}}}]\n\
         outputs: [{{dir: /proc/a}}]\nmetricsFile: /proc/b"
    ));
    let _daemon = device.daemon();
    let about = json!({"kind": "ConfigMap", "namespace": "keylet-fleet", "name": name});
    let event = json!({"metadata": {"name": name}, "involvedObject": about, "reason": "Seen", "message": "\u{1b}[2J"});
    plane.create("/api/v1/namespaces/keylet-fleet/events", &event);

    let shown = wait::some("a report with everything in it", || {
        let shown = fleet(plane, &["show", name, "-o", "json"]).success().json();
        let has_csr = shown["pendingCsrs"].to_string().contains("example.com/nobody");
        (has_csr && shown["recovery"] == true && shown["warnings"] != json!([])).then_some(shown)
    });

    let pin = &plane.pin()["sha256:".len()..][..12];
    assert_eq!((&shown["identity"], &shown["labels"]), (&json!("device"), &json!({"site": "oslo"})));
    assert_eq!((&shown["issuer"], &shown["trusts"]), (&json!(pin), &json!([pin])));
    assert!(shown["problem"]["reason"].is_string() && shown["issuedUntil"].is_string(), "{shown}");
    let text =
        fleet(plane, &["show", name]).success().mentions(&["site=oslo", pin, "Warnings:", "Seen"]).stdout;
    assert!(!text.contains('\u{1b}'));
    fleet(plane, &["show", "nobody"]).exits(1).mentions(&["no box named nobody"]);
}
