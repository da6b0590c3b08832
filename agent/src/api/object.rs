//! Reading and writing objects of any resource, as documents cut down to a shape.

use keylet_core::limits;

use super::{ApiError, Client, Verb};
use crate::document::Node;
use crate::text::percent_encode;
use crate::transport::json::Shape;

/// `None` if there is no such object. `capacity` bounds what is kept of it.
pub async fn get(
    client: &mut Client,
    path: &str,
    shape: Shape<'_>,
    capacity: usize,
) -> Result<Option<Node>, ApiError> {
    match client.pick((Verb::Get, path, &Node::default()), shape, capacity).await {
        Err(error) if error.is_status(404) => Ok(None),
        result => result.map(Some),
    }
}

/// For a write whose reply is of no interest.
pub async fn write(client: &mut Client, verb: Verb, path: &str, body: &Node) -> Result<(), ApiError> {
    client.pick((verb, path, body), Shape::Members(&[]), 2).await.map(drop)
}

/// Shows each object to `each`, a page at a time, and returns the list's resourceVersion.
///
/// `path` may have a query, such as a selector.
pub async fn list(
    client: &mut Client,
    path: &str,
    shape: Shape<'_>,
    each: &mut dyn FnMut(&Node),
) -> Result<String, ApiError> {
    const METADATA: Shape = Shape::Members(&[("continue", Shape::All), ("resourceVersion", Shape::Message)]);
    let (members, mut next) = ([("metadata", METADATA), ("items", shape)], String::new());
    let joint = if path.contains('?') { '&' } else { '?' };
    loop {
        let path = format!("{path}{joint}limit={}&continue={}", limits::LIST_PAGE, percent_encode(&next));
        let request = (Verb::Get, path.as_str(), &Node::default());
        let page =
            client.pick(request, Shape::Members(&members), limits::LIST_PAGE * limits::OBJECT_BYTES).await?;
        page.get("items").items().iter().for_each(&mut *each);
        let metadata = page.get("metadata");
        match metadata.text_at("continue").filter(|token| !token.is_empty() && *token != next) {
            Some(token) => next = token.to_owned(),
            None => return Ok(metadata.text_at("resourceVersion").unwrap_or_default().to_owned()),
        }
    }
}
