//! The approver's last step for a serving certificate: claiming its names and addresses, if they are free.
//!
//! A box's record lists the names that it has claimed. A name is released once the box's next approved request
//! omits it, and the certificates that hold it have expired.

use std::collections::BTreeMap;

use keylet_core::limits::controller::{FORMER_SERVING_NAMES, NODE_ADDRESS_BYTES};
use keylet_kube::api::{ApiError, Filtered, ObjectMeta};
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::NodeName;
use keylet_kube::json::Shape;
use keylet_kube::pki::AltNames;
use serde::Deserialize;

use super::api_server_names::{self, RosterCheck, canonical};
use super::denial::Denial;
use super::parsed_csr::ParsedCsr;
use super::policy::ApprovalPolicy;
use crate::api::record::{self, Entry, Record, RecordUpdate};
use crate::api::serving_claim::{self, ServingClaim};
use crate::client::{AdminClient, AdminError};
use crate::fleet;
use crate::reconciler::{CacheEntry, Reflector};

/// A node can report any number of addresses. The rest are dropped, so that its Node can always be read.
const ADDRESSES: Shape =
    Shape::ItemsWithin(NODE_ADDRESS_BYTES, &Shape::Members(&[("address", Shape::ShortText)]));

/// Finds out who uses a serving name or address, and claims those that are free.
pub struct ServingNames<'a> {
    policy: &'a ApprovalPolicy,
    nodes: &'a Reflector<NodeAddresses>,
    roster: RosterCheck,
}

/// Who uses a DNS name or an address.
pub enum NameUser {
    Nobody,
    ApiServer,
    /// A box, perhaps the requester, has claimed it with this ConfigMap.
    Claim {
        holder: String,
        config_map: String,
    },
    /// Another box has released its claim, but has a certificate for it until this time, in Unix seconds.
    Certificate {
        holder: String,
        until: i64,
        config_map: String,
    },
    /// Another box that is in service has it as its name, or as an address of its Node.
    OtherBox(NodeName),
}

/// The addresses that a Node reports, in one string to save memory, with a comma before and after each.
#[derive(PartialEq)]
pub struct NodeAddresses(String);

/// A Node, of which only its addresses are read.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Node {
    metadata: ObjectMeta,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
struct NodeStatus {
    addresses: Option<Vec<NodeAddress>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    address: String,
}

/// Decides whether `requester` may have `name`.
pub fn check_free(requester: &NodeName, name: &str, user: NameUser) -> Result<(), Denial> {
    let name = name.to_owned();
    match user {
        NameUser::Nobody => Ok(()),
        NameUser::Claim { holder, .. } if holder == requester.to_string() => Ok(()),
        NameUser::Claim { holder, config_map } => Err(Denial::NameClaimed { name, holder, config_map }),
        NameUser::Certificate { holder, until, config_map } => {
            Err(Denial::NameStillCertified { name, holder, until: timestamp(until), config_map })
        }
        NameUser::ApiServer => Err(Denial::NameOfApiServer(name)),
        NameUser::OtherBox(owner) => Err(Denial::NameOfOtherBox { name, owner }),
    }
}

/// A request's DNS names and addresses, as claims spell them.
pub fn names_of(alt_names: &AltNames) -> Vec<String> {
    alt_names.dns.iter().cloned().chain(alt_names.addresses.iter().map(ToString::to_string)).collect()
}

/// How many of `names` the box has a valid certificate for, going by its claims.
async fn count_certified(
    client: &mut AdminClient,
    holder: &NodeName,
    names: &[&String],
) -> Result<usize, ApiError> {
    let (now, mut count) = (client.clock().now().cluster.seconds(), 0);
    for name in names {
        let claim = serving_claim::get(client, name).await?;
        count += usize::from(claim.is_some_and(|claim| claim.is_of(holder) && claim.valid_until() >= now));
    }
    Ok(count)
}

impl<'a> ServingNames<'a> {
    pub fn new(policy: &'a ApprovalPolicy, nodes: &'a Reflector<NodeAddresses>) -> Self {
        Self { policy, nodes, roster: RosterCheck::default() }
    }

    /// Claims every name and address of the request, or none if one of them is not free.
    pub async fn claim(
        &mut self,
        client: &mut AdminClient,
        csr_uid: &str,
        parsed: &ParsedCsr,
        record: Option<&Record>,
    ) -> Result<Result<(), Denial>, AdminError> {
        let (requester, wanted) = (&parsed.identity.name, names_of(&parsed.request.alt_names));
        let api_addresses = api_server_names::service_addresses(client).await?;
        let mut claims = BTreeMap::new();
        for name in &wanted {
            let claim = serving_claim::get(client, name).await?;
            let user = self.user_of(client, name, claim.as_ref(), requester, &api_addresses).await?;
            if let Err(denial) = check_free(requester, name, user) {
                return Ok(Err(denial));
            }
            claims.insert(name, claim);
        }
        let held = record.map_or(&[][..], |record| &record.serving);
        let former: Vec<_> = held.iter().filter(|name| !wanted.contains(name)).collect();
        if former.len() > FORMER_SERVING_NAMES
            && count_certified(client, requester, &former).await? > FORMER_SERVING_NAMES
        {
            return Ok(Err(Denial::TooManyFormerNames));
        }
        // Release, record, claim: in this order every claim is in its holder's record, wherever a crash comes.
        let mut listed = wanted.clone();
        for name in former {
            if serving_claim::release(client, requester, name).await? {
                listed.push(name.clone());
            }
        }
        if held != listed {
            let update = RecordUpdate::of(Entry::Serving, listed.join(","));
            record::write(client, requester, &parsed.identity.kind, record, &update).await?;
        }
        for (name, claim) in claims {
            match claim {
                Some(own) if own.is_of(requester) => own.renew(client, csr_uid).await?,
                Some(expired) => {
                    expired.delete(client).await?;
                    serving_claim::create(client, requester, name, csr_uid).await?;
                }
                None => serving_claim::create(client, requester, name, csr_uid).await?,
            }
        }
        Ok(Ok(()))
    }

    async fn user_of(
        &mut self,
        client: &mut AdminClient,
        name: &String,
        claim: Option<&ServingClaim>,
        requester: &NodeName,
        api_addresses: &[String],
    ) -> Result<NameUser, AdminError> {
        if api_addresses.contains(name)
            || api_server_names::serves(client.dialer(), &client.endpoint, name).await?
        {
            return Ok(NameUser::ApiServer);
        }
        // A claim that is in use ends the search. So a Node that reports the address later does not take it away, and a
        // server of the roster that is down holds up no renewal.
        if let Some(claim) = claim {
            let (holder, config_map) = (claim.holder.clone(), claim.metadata.name.clone());
            if !claim.is_released() {
                return Ok(NameUser::Claim { holder, config_map });
            }
            let until = claim.valid_until();
            if !claim.is_of(requester) && until >= client.clock().now().cluster.seconds() {
                return Ok(NameUser::Certificate { holder, until, config_map });
            }
        }
        if self.roster.any_serves(client, name).await? {
            return Ok(NameUser::ApiServer);
        }
        for other in self.boxes_known_as(name).into_iter().filter(|other| other != requester) {
            let is_in_service = match record::get(client, &other).await? {
                Some(record) => !record.is_retired,
                None => fleet::name_usage(client, &other).await?.is_in_use,
            };
            if is_in_service {
                return Ok(NameUser::OtherBox(other));
            }
        }
        Ok(NameUser::Nobody)
    }

    /// The Nodes that are called `name` or report it as an address, and the boxes for which it is NAME.SUFFIX.
    fn boxes_known_as(&self, name: &str) -> Vec<NodeName> {
        let (delimited, mut boxes) = (format!(",{name},"), Vec::new());
        self.nodes.for_each(|node, NodeAddresses(addresses)| {
            if node == name || addresses.contains(&delimited) {
                boxes.extend(node.parse::<NodeName>().ok());
            }
        });
        boxes.extend(self.policy.short_names(name));
        boxes
    }
}

impl CacheEntry for NodeAddresses {
    type Object = Node;

    fn from_object(node: Node) -> Option<Self> {
        let mut all = String::from(",");
        for NodeAddress { address } in node.status.addresses.iter().flatten() {
            all += &canonical(address);
            all.push(',');
        }
        Some(Self(all))
    }
}

impl Filtered for Node {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", ObjectMeta::IDENTIFIERS),
        ("status", Shape::Members(&[("addresses", ADDRESSES)])),
    ]);
}

impl AsRef<ObjectMeta> for Node {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}
