//! The file watcher notices every way of replacing a file, repeatedly.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use keylet_tests::client::LocalProxy;
use keylet_tests::process::Signal;
use keylet_tests::{Device, Sandbox, wait};

use crate::control_planes;
use crate::support::*;

/// Calls `change(directory, round, contents)` to lay `live/kubeconfig` out in round 0, and to change
/// it in three more. Each time the server must come to see the new user.
fn assert_changes_are_noticed(change: impl Fn(&Path, usize, &str)) {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let apply = |round| {
        let pair = user_pair(plane, &format!("round-{round}"));
        change(device.directory.path(), round, &plane.kubeconfig().pair(&pair).to_string());
    };
    apply(0);
    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &device.path("live/kubeconfig")]);
    assert_eq!(proxy.user(), "round-0");
    for round in 1..=3 {
        apply(round);
        proxy.wait_for_user(&format!("round-{round}"));
    }
    assert!(!proxy.process.log().contains("inotify"), "it fell back to polling");
}

fn write(path: impl AsRef<Path>, contents: &str) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

/// Points `link` at `target` in one step.
fn relink(target: impl AsRef<Path>, link: impl AsRef<Path>) {
    let staged = link.as_ref().with_file_name("..staged");
    fs::create_dir_all(staged.parent().unwrap()).unwrap();
    symlink(target, &staged).unwrap();
    fs::rename(staged, link).unwrap();
}

#[test]
fn notices_a_write_in_place() {
    assert_changes_are_noticed(|root, _, contents| write(root.join("live/kubeconfig"), contents));
}

#[test]
fn notices_a_write_by_a_writer_that_keeps_the_file_open() {
    let open = std::sync::Mutex::new(Vec::new());
    assert_changes_are_noticed(|root, _, contents| {
        fs::create_dir_all(root.join("live")).unwrap();
        let mut file = fs::File::create(root.join("live/kubeconfig")).unwrap();
        std::io::Write::write_all(&mut file, contents.as_bytes()).unwrap();
        open.lock().unwrap().push(file);
    });
}

#[test]
fn notices_a_file_renamed_over_the_old_one() {
    assert_changes_are_noticed(|root, _, contents| {
        write(root.join("elsewhere/next"), contents);
        fs::create_dir_all(root.join("live")).unwrap();
        fs::rename(root.join("elsewhere/next"), root.join("live/kubeconfig")).unwrap();
    });
}

#[test]
fn notices_a_file_deleted_and_created_again() {
    assert_changes_are_noticed(|root, round, contents| {
        if round > 0 {
            fs::remove_file(root.join("live/kubeconfig")).unwrap();
        }
        write(root.join("live/kubeconfig"), contents);
    });
}

#[test]
fn notices_a_swap_like_that_of_a_kubernetes_volume() {
    assert_changes_are_noticed(|root, round, contents| {
        write(root.join(format!("live/..{round}/kubeconfig")), contents);
        relink(format!("..{round}"), root.join("live/..data"));
        match round {
            0 => relink("..data/kubeconfig", root.join("live/kubeconfig")),
            _ => fs::remove_dir_all(root.join(format!("live/..{}", round - 1))).unwrap(),
        }
    });
}

#[test]
fn notices_the_middle_of_a_chain_of_links_being_repointed() {
    assert_changes_are_noticed(|root, round, contents| {
        write(root.join(format!("store-{round}/file")), contents);
        relink(root.join(format!("store-{round}/file")), root.join("middle/link"));
        if round == 0 {
            relink("../middle/link", root.join("live/kubeconfig"));
        }
    });
}

#[test]
fn notices_the_end_of_a_chain_of_links_being_rewritten() {
    assert_changes_are_noticed(|root, round, contents| {
        write(root.join("store/file"), contents);
        if round == 0 {
            relink("../store/file", root.join("middle/link"));
            relink("../middle/link", root.join("live/kubeconfig"));
        }
    });
}

#[test]
fn notices_a_linked_directory_being_repointed() {
    assert_changes_are_noticed(|root, round, contents| {
        write(root.join(format!("release-{round}/kubeconfig")), contents);
        relink(format!("release-{round}"), root.join("live"));
    });
}

#[test]
fn notices_the_directory_being_replaced() {
    assert_changes_are_noticed(|root, round, contents| {
        write(root.join("next/kubeconfig"), contents);
        if round > 0 {
            fs::rename(root.join("live"), root.join(format!("old-{round}"))).unwrap();
        }
        fs::rename(root.join("next"), root.join("live")).unwrap();
    });
}

#[test]
fn notices_the_directory_being_deleted_and_made_again() {
    assert_changes_are_noticed(|root, round, contents| {
        if round > 0 {
            fs::remove_dir_all(root.join("live")).unwrap();
        }
        write(root.join("live/kubeconfig"), contents);
    });
}

#[test]
fn notices_a_directory_that_did_not_exist_at_start() {
    let plane = control_planes::kubeadm();
    for directory in ["a", "a/b", "a/b/c"] {
        let device = Device::default();
        let path = device.path(&format!("{directory}/bootstrap"));
        let _daemon = device.spawn(&["run", "--bootstrap-kubeconfig", &path]);
        device.wait_for_status("a running daemon", |status| status["running"] == true);
        write(path, &plane.kubeconfig().token(&plane.token()).to_string());
        device.wait_for_certificate();
    }
}

#[test]
fn a_change_lost_in_a_queue_overflow_is_found() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let source =
        |name| device.write("live/kubeconfig", plane.kubeconfig().pair(&user_pair(plane, name)).to_string());
    let mut proxy = LocalProxy::keylet(&device, &["--kubeconfig", &source("first")]);
    let capacity = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let [one, other] = [device.write("live/one", ""), device.path("live/other")];
    for name in ["second", "third", "fourth"] {
        proxy.process.signal(Signal::STOP);
        for _ in 0..capacity.trim().parse::<usize>().unwrap() / 2 + 1 {
            fs::rename(&one, &other).unwrap();
            fs::rename(&other, &one).unwrap();
        }
        source(name);
        proxy.process.signal(Signal::CONT);
        proxy.wait_for_user(name);
    }
}

/// The limits under `/proc/sys/user` belong to the sandbox's own user namespace.
fn assert_polls_without(what: &str) {
    let (plane, sandbox) = (control_planes::kubeadm(), Sandbox::on_this_network());
    let set_limit = |limit| sandbox.sh(r#"echo "$1" > "/proc/sys/user/max_inotify_$2""#, &[limit, what]);
    set_limit("0");
    let device = sandbox.device();
    let source =
        |name| device.write("kubeconfig", plane.kubeconfig().pair(&user_pair(plane, name)).to_string());
    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &source("first")]);

    for name in ["second", "third", "fourth"] {
        source(name);
        proxy.wait_for_user(name);
    }
    assert_eq!(proxy.process.log().lines().filter(|line| line.contains("inotify")).count(), 1);

    set_limit("1000");
    let descriptors = format!("/proc/{}/fdinfo", proxy.process.id());
    wait::until("inotify to be tried again", || {
        snapshot(descriptors.as_ref()).values().any(|file| file.text.contains("inotify wd:"))
    });
}

#[test]
fn without_inotify_instances_it_warns_once_and_polls() {
    assert_polls_without("instances");
}

#[test]
fn without_inotify_watches_it_warns_once_and_polls() {
    assert_polls_without("watches");
}
