//! `keylet fleet retire` and `keylet fleet forget`: their arguments, and what they say remains to be done.

use keylet_cluster::api::max_lifetime;
use keylet_cluster::fleet::{
    self, CertificateEnd, Enforcement, ForgottenBox, NameUsage, RetiredBox, Selector, State,
};
use keylet_cluster::{AdminClient, AdminError};
use keylet_kube::calendar::{span, timestamp};
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::Printable;

use super::list::box_table;
use super::{SelectorArgs, warn_if_none};
use crate::cli::{is_confirmed, print};

// The arguments of `keylet fleet retire`.
#[derive(clap::Args)]
pub struct Args {
    /// The box
    #[arg(required_unless_present = "selector", conflicts_with = "selector")]
    name: Option<NodeName>,
    #[command(flatten)]
    selector: SelectorArgs,
    /// With --selector, do not ask first
    #[arg(long, short)]
    yes: bool,
    /// Even if the cluster has never heard of it, or it is a kubelet's Node
    #[arg(long)]
    force: bool,
}

pub async fn retire(client: &mut AdminClient, args: Args) -> Result<(), AdminError> {
    let names = match &args.selector.selector {
        Some(selector) => confirm(client, selector, args.yes).await?,
        None => args.name.into_iter().collect(),
    };
    warn_if_none(names.len());
    if names.is_empty() {
        return Ok(());
    }
    let retired = fleet::retire(client, &names, args.force).await?;
    let now = client.clock().now().cluster.seconds();
    for retired in &retired {
        print(&retired_message(retired, now))?;
    }
    if retired.iter().any(|retired| retired.end() != CertificateEnd::NeverEnrolled) {
        let has_limit = max_lifetime::get(client).await.is_ok_and(|limit| limit.is_some());
        print(&remaining_steps(has_limit))?;
    }
    Ok(())
}

pub async fn forget(client: &mut AdminClient, name: &NodeName) -> Result<(), AdminError> {
    Ok(print(&forgotten_message(name, &fleet::forget(client, name).await?))?)
}

/// Shows the boxes that `selector` matches, and returns their names if the user agrees.
///
/// Those that are retired already are among them, so that an interrupted command can be run again.
async fn confirm(
    client: &mut AdminClient,
    selector: &Selector,
    yes: bool,
) -> Result<Vec<NodeName>, AdminError> {
    let boxes = fleet::list(client, Some(selector)).await?.items;
    if !boxes.is_empty() {
        print(&box_table(&boxes, client.clock().now().cluster.seconds()))?;
        let new = boxes.iter().filter(|status| status.state != State::Retired).count();
        if !yes && new > 0 && !is_confirmed(&format!("Retire the {new} of these that are in service?")) {
            let remedy = "answer y, or add --yes";
            return Err(Problem::new(Reason::NotSafe, "nothing was retired", remedy).into());
        }
    }
    Ok(boxes.iter().filter_map(|status| status.name.parse().ok()).collect())
}

fn retired_message(retired: &RetiredBox, now: i64) -> String {
    let RetiredBox { name, kind, usage, enforcement, .. } = retired;
    let (ended, remains) = match (enforcement, kind) {
        (Enforcement::Enforced, _) => ("renew, recover or write", "read"),
        (Enforcement::Unsupported, IdentityKind::Node) => ("recover", "read and write"),
        (Enforcement::Unsupported, _) => ("renew, recover or check in", "read and write"),
        (_, IdentityKind::Node) => ("recover", "read"),
        _ => ("renew, recover or check in", "read"),
    };
    let when = |end: i64| match span((end - now).unsigned_abs()) {
        distance if end > now => format!("{} (in {distance})", timestamp(end)),
        distance => format!("{} ({distance} ago)", timestamp(end)),
    };
    let end = match retired.end() {
        CertificateEnd::NeverEnrolled => {
            return format!("{name} is retired. It has not enrolled since it was listed, and now cannot.\n");
        }
        CertificateEnd::At(end) => {
            format!("The last certificate issued to it or its apps ends at {}", when(end))
        }
        CertificateEnd::AtLeast { end, unseen_before } => format!(
            "The last certificate seen issued to it or its apps ends at {}, but one from before {} MAY END LATER",
            when(end),
            timestamp(unseen_before)
        ),
        CertificateEnd::Unknown => format!(
            "The controller has seen no certificate issued to it, so their end is NOT KNOWN ({})",
            last_reported(usage)
        ),
    };
    let mut text = format!(
        "{name} is retired: it can no longer {ended}.\n{end}.\nKubernetes cannot revoke a certificate. Until they \
         expire, this box and its apps can still {remains} what RBAC allows them, and be accepted outside the API \
         server.\n"
    );
    match enforcement {
        Enforcement::Unsupported => {
            text +=
                "This cluster is older than Kubernetes 1.30, and has no admission policy to stop writes.\n";
            if *kind == IdentityKind::Node {
                text += "A node can therefore STILL RENEW, for as long as the cluster approves nodes' renewals by itself.\n";
            }
        }
        Enforcement::Unknown(cause) => {
            text += &format!(
                "It is in the admission policy that stops its writes and renewals, but that is NOT CONFIRMED. The \
                 dry run as this box failed: {}\nRun this again with a credential that may impersonate.\n",
                Printable(cause)
            );
        }
        Enforcement::Enforced => {}
    }
    if usage.is_kubelet {
        text += "Its Node claims to be a real kubelet's. If that is so, the kubelet is retired too, and loses its pods.\n";
    }
    text
}

fn remaining_steps(has_limit: bool) -> String {
    let limit = "- Have the next box's certificates end sooner: `keylet cluster init --recovery --max-lifetime 24h`.\n";
    format!(
        "If it is in other hands, this remains to be done (/usr/share/doc/keylet/manual/stolen-box.md):\n\
         - Until its certificates end, deny its names at every service that trusts them, such as a broker.\n\
         - Change every Secret that it could read.\n\
         - Replace any bootstrap token in its image: `keylet token list`.\n{}",
        if has_limit { "" } else { limit }
    )
}

fn forgotten_message(
    name: &NodeName,
    ForgottenBox { kind, usage, is_still_in_use, was_unused }: &ForgottenBox,
) -> String {
    if *was_unused {
        return format!(
            "{name} is forgotten. The cluster had seen no box under it, though after a restore of etcd one may \
             still hold a certificate.\n"
        );
    }
    let state = match (usage.is_kubelet, is_still_in_use) {
        (true, _) => "but its kubelet's Node and Lease stay",
        (false, true) => {
            "but it is still running and has written its Node or Lease again, so the name is in use"
        }
        (false, false) => "and can be enrolled again",
    };
    let renewal = match kind {
        IdentityKind::Node => "can renew itself",
        _ => {
            "can renew once the name is enrolled again. A box that is still in service needs `keylet reset`, and must join again"
        }
    };
    format!(
        "{name} is forgotten, {state}.\nThis undoes any retirement: until it expires ({}), the old certificate can \
         write, and {renewal}.\nIf the box may be in other hands, retire it and give the new one another name.\n",
        last_reported(usage)
    )
}

fn last_reported(usage: &NameUsage) -> String {
    usage
        .not_after
        .map_or("it has reported no date".to_owned(), |end| format!("it last reported {}", timestamp(end)))
}
