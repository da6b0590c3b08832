//! The approver's last step for a serving certificate: claiming its names and addresses, if they are free.
//!
//! A box's record lists the names that it has claimed. A name is released when its next approved request omits it.

use keylet_core::limits::controller::NODE_ADDRESS_BYTES;
use keylet_kube::api::{Filtered, ObjectMeta};
use keylet_kube::identity::NodeName;
use keylet_kube::json::Shape;
use serde::Deserialize;

use super::api_server_names::{self, RosterCheck, canonical};
use super::denial::Denial;
use super::parsed_csr::ParsedCsr;
use super::policy::ApprovalPolicy;
use crate::api::record::{self, Record, RecordUpdate};
use crate::api::serving_claim;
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

/// Decides whether `requester` may have `name`, and if so, whether it has yet to claim it.
pub fn needs_claim(requester: &NodeName, name: &str, user: NameUser) -> Result<bool, Denial> {
    let name = name.to_owned();
    match user {
        NameUser::Nobody => Ok(true),
        NameUser::Claim { holder, .. } if holder == requester.to_string() => Ok(false),
        NameUser::Claim { holder, config_map } => Err(Denial::NameClaimed { name, holder, config_map }),
        NameUser::ApiServer => Err(Denial::NameOfApiServer(name)),
        NameUser::OtherBox(owner) => Err(Denial::NameOfOtherBox { name, owner }),
    }
}

impl<'a> ServingNames<'a> {
    pub fn new(policy: &'a ApprovalPolicy, nodes: &'a Reflector<NodeAddresses>) -> Self {
        Self { policy, nodes, roster: RosterCheck::default() }
    }

    /// Claims every name and address of the request, or none if one of them is not free.
    pub async fn claim(
        &mut self,
        client: &mut AdminClient,
        parsed: &ParsedCsr,
        record: Option<&Record>,
    ) -> Result<Result<(), Denial>, AdminError> {
        let (requester, alt_names) = (&parsed.identity.name, &parsed.request.alt_names);
        let mut wanted = alt_names.dns.clone();
        wanted.extend(alt_names.addresses.iter().map(ToString::to_string));
        let api_addresses = api_server_names::service_addresses(client).await?;
        let mut unclaimed = Vec::new();
        for name in &wanted {
            match needs_claim(requester, name, self.user_of(client, name, requester, &api_addresses).await?) {
                Ok(true) => unclaimed.push(name),
                Ok(false) => {}
                Err(denial) => return Ok(Err(denial)),
            }
        }
        // Release, record, claim: in this order every claim is in its holder's record, wherever a crash comes.
        let held = record.map_or(&[][..], |record| &record.serving);
        if held != wanted {
            for name in held.iter().filter(|name| !wanted.contains(name)) {
                serving_claim::release(client, requester, name).await?;
            }
            let update = RecordUpdate::Serving { serving: wanted.join(",") };
            record::write(client, requester, &parsed.identity.kind, record, &update).await?;
        }
        for name in unclaimed {
            serving_claim::create(client, requester, name).await?;
        }
        Ok(Ok(()))
    }

    async fn user_of(
        &mut self,
        client: &mut AdminClient,
        name: &String,
        requester: &NodeName,
        api_addresses: &[String],
    ) -> Result<NameUser, AdminError> {
        if api_addresses.contains(name)
            || api_server_names::serves(client.dialer(), &client.endpoint, name).await?
        {
            return Ok(NameUser::ApiServer);
        }
        // A claim ends the search. So a Node that reports the address later does not take it away, and a
        // server of the roster that is down holds up no renewal.
        if let Some(claim) = serving_claim::get(client, name).await? {
            return Ok(NameUser::Claim {
                holder: claim.holder().to_owned(),
                config_map: claim.metadata.name,
            });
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
