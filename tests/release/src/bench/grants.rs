//! Measures how fast the controller gives and withdraws a large fleet's grants, and what they cost the authorizer.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keylet_tests::http::Message;
use keylet_tests::{ControlPlane, Options, Process, process, wait};
use serde_json::json;

use super::inventory::{Managed, RECORDS, box_name, enrolment, send_all, site, spreadsheet};
use super::table::Table;
use super::{admin_command, milliseconds};

const SECRET: &str = "--grant secrets:edge/{name}";
const SITE: &str = "--grant configmaps:edge/{label:site}";
const REVIEWS: usize = 500;
const TIMEOUT: Duration = Duration::from_secs(3600);

/// Grants each of `count` enrolled boxes a Secret and its site's ConfigMap, and takes them away again.
pub fn measure(keylet: &Path, count: usize) -> Result<()> {
    let Managed { controller, host, plane, .. } =
        Managed::start(keylet, Options::default().signing_duration)?;
    drop(controller);
    let admin = |arguments: &str| process::run(&mut admin_command(keylet, &plane, arguments)).success();
    admin(&format!("cluster init --recovery --max-lifetime 24h {SECRET} {SITE}"));
    admin(&format!("fleet add --from {}", host.write("boxes.csv", spreadsheet(count))));
    send_all(&plane, (0..count).flat_map(|number| enrolment(number).into_iter().take(1)))?;

    let (own_account, administrator) =
        (host.path("kubeconfig"), plane.admin_kubeconfig().display().to_string());
    let start_controller = |kubeconfig: &str, grants: &[&str]| {
        let mut command = host.program(keylet);
        command.args(["controller", "--controllers", "approver", "--kubeconfig", kubeconfig]);
        Process::start(command.args(grants.iter().flat_map(|grant| grant.split(' '))))
    };
    let mean = |request: &dyn Fn(usize) -> Message| {
        let start = Instant::now();
        send_all(&plane, (0..REVIEWS).map(|index| request(index * count / REVIEWS)))?;
        anyhow::Ok(milliseconds(start.elapsed()) / REVIEWS as f64)
    };
    let seconds_until = |review: Message, is_allowed: bool| {
        let start = Instant::now();
        let has_come = || (plane.admin(review.clone())["status"]["allowed"] == is_allowed).then_some(());
        ensure!(wait::poll(TIMEOUT, has_come).is_some(), "a right did not change");
        Ok(start.elapsed().as_secs_f64())
    };
    // The controller takes the boxes in the order of their names.
    let last = count - 1;
    let mut table = Table::new(&format!("Two grants for each of {count} boxes"));
    table.row("an access review before", mean(&own_secret)?, "ms");

    let controller = start_controller(&own_account, &[SECRET, SITE]);
    table.row("until all are granted", seconds_until(own_secret(last), true)?, "s");
    table.row("an access review that is allowed", mean(&own_secret)?, "ms");
    table.row("one that is refused", mean(&|number| review(number, "secrets", "another"))?, "ms");
    table.row("the controller's peak RSS", controller.proc_status("VmHWM") as f64 / 1024.0, "MiB");
    drop(controller);

    let before = versions(&plane);
    let controller = start_controller(&own_account, &[SECRET, SITE]);
    for (number, label) in
        [(0, "from a restart until a removed box is refused"), (1, "the same for a later one")]
    {
        // `fleet retire` would remove the grant itself.
        plane.delete(&format!("{RECORDS}/{}", box_name(number)));
        table.row(label, seconds_until(own_secret(number), false)?, "s");
    }
    table.row("objects written since the restart", versions(&plane).difference(&before).count() as f64, "");
    drop(controller);

    let controller = start_controller(&own_account, &[SECRET]);
    table.row("one flag less: until 500 boxes have lost it", seconds_until(own_site(501), false)?, "s");
    drop(controller);
    let controller = start_controller(&administrator, &[SECRET]);
    table.row("the others, as an administrator", seconds_until(own_site(last), false)?, "s");
    drop(controller);

    let _controller = start_controller(&own_account, &[]);
    table.row("no flag: until all have lost theirs", seconds_until(own_secret(last), false)?, "s");
    table.print();
    Ok(())
}

/// Asks whether the box `number` may get an object.
fn review(number: usize, resource: &str, name: &str) -> Message {
    let wanted = json!({"namespace": "edge", "verb": "get", "resource": resource, "name": name});
    let spec = json!({"user": format!("keylet:device:{}", box_name(number)), "resourceAttributes": wanted});
    Message::request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews")
        .with_json(&json!({"spec": spec}))
}

fn own_secret(number: usize) -> Message {
    review(number, "secrets", &box_name(number))
}

fn own_site(number: usize) -> Message {
    review(number, "configmaps", &site(number))
}

/// The resourceVersion of every Role and RoleBinding in the namespace.
fn versions(plane: &ControlPlane) -> BTreeSet<String> {
    let list = |kind| {
        plane.get(&format!("/apis/rbac.authorization.k8s.io/v1/namespaces/edge/{kind}"))["items"].take()
    };
    let objects =
        ["roles", "rolebindings"].map(list).into_iter().flat_map(|it| it.as_array().cloned()).flatten();
    objects.map(|object| object["metadata"]["resourceVersion"].to_string()).collect()
}
