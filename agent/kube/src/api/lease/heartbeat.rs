//! The heartbeat of a box's Node. Its reply is requested in protobuf, which is smaller than JSON.

use keylet_core::time::ClusterTime;

use super::annotations::{ROTATE, Rotation};
use super::wire::{LeaseObject, LeasePatch, SpecPatch};
use super::{Lease, Namespace};
use crate::api::client::Reply;
use crate::api::{ApiError, Client, Filtered, Verb};
use crate::calendar::precise_timestamp;
use crate::identity::NodeName;
use crate::json::{self, Filter};
use crate::protobuf::{Decoder, FieldPath, ProtobufError};

/// One entry of `metadata.annotations`, and its two fields.
/// The numbers are from Kubernetes' `generated.proto`.
const ANNOTATION: &FieldPath = &[1, 12];
const ANNOTATION_KEY: &FieldPath = &[1, 12, 1];
const ANNOTATION_VALUE: &FieldPath = &[1, 12, 2];
/// `spec.holderIdentity`.
const HOLDER_IDENTITY: &FieldPath = &[2, 1];

/// What the Lease in a heartbeat's reply showed.
pub struct HeartbeatReply {
    /// Whether this box is still the holder.
    pub is_still_held: bool,
    /// Whether there is a request to renew other than the one that the box knows of.
    pub has_new_rotation: bool,
}

/// The members of a Lease that a heartbeat looks at.
#[derive(Debug, Default, PartialEq, Eq)]
struct LeaseSummary {
    holder: Option<String>,
    rotation: Option<Rotation>,
}

/// Reads a [`LeaseSummary`] from protobuf that arrives in pieces.
struct SummaryDecoder {
    decoder: Decoder,
    summary: LeaseSummary,
    /// The annotation that is being read. Its key and value may come in either order.
    key: Vec<u8>,
    value: Vec<u8>,
}

/// Sets the `renewTime` of a Node's Lease to `now`. `known` is the request to renew that the box has seen.
///
/// A reply that is not a Lease in protobuf counts as one without a holder, so the caller gets the Lease
/// again.
pub async fn beat(
    client: &mut Client,
    name: &NodeName,
    holder: &str,
    now: ClusterTime,
    known: Option<&Rotation>,
) -> Result<HeartbeatReply, ApiError> {
    let spec = SpecPatch { renew_time: precise_timestamp(now), ..SpecPatch::default() };
    let body = json::to_string(&LeasePatch { metadata: None, spec: Some(spec) });
    let reply =
        client.send(Verb::MergeWithProtobufReply, &Namespace::Nodes.path_of(name), body.as_bytes()).await?;
    // A gateway in front of the API server may ignore the `Accept` header.
    let lease = if reply.is_json { Box::pin(read_json(reply)).await? } else { read_protobuf(reply).await? };
    let is_new = |rotation: Rotation| known.is_none_or(|known| known.asked_at != rotation.asked_at);
    Ok(HeartbeatReply {
        is_still_held: lease.holder.as_deref() == Some(holder),
        has_new_rotation: lease.rotation.is_some_and(is_new),
    })
}

async fn read_json(reply: Reply<'_>) -> Result<LeaseSummary, ApiError> {
    let mut kept = vec![0; LeaseObject::MAX_BYTES];
    let mut filter = Filter::new(LeaseObject::SHAPE, &mut kept);
    reply.read_into(&mut filter).await?;
    let Lease { holder, rotation, .. } = filter.decode::<LeaseObject>()?.into();
    Ok(LeaseSummary { holder, rotation })
}

async fn read_protobuf(reply: Reply<'_>) -> Result<LeaseSummary, ApiError> {
    let (mut decoder, mut result) = (SummaryDecoder::new(), Ok(()));
    let mut feed = |piece: &[u8]| {
        result = result.and_then(|()| decoder.feed(piece));
        Ok(())
    };
    reply.finish(&mut feed).await?;
    Ok(result.and_then(|()| decoder.finish()).unwrap_or_default())
}

impl SummaryDecoder {
    fn new() -> Self {
        let decoder = Decoder::new(&[ANNOTATION_KEY, ANNOTATION_VALUE, HOLDER_IDENTITY]);
        Self { decoder, summary: LeaseSummary::default(), key: Vec::new(), value: Vec::new() }
    }

    fn feed(&mut self, piece: &[u8]) -> Result<(), ProtobufError> {
        self.decoder.feed(piece, &mut |path, text| match path {
            HOLDER_IDENTITY => self.summary.holder = String::from_utf8(text.to_vec()).ok(),
            ANNOTATION_KEY => self.key = text.to_vec(),
            ANNOTATION_VALUE => self.value = text.to_vec(),
            ANNOTATION => {
                let (key, value) = (std::mem::take(&mut self.key), std::mem::take(&mut self.value));
                if key == ROTATE.as_bytes() {
                    self.summary.rotation = Rotation::from_annotation(&value);
                }
            }
            _ => {}
        })
    }

    fn finish(self) -> Result<LeaseSummary, ProtobufError> {
        self.decoder.finish().map(|()| self.summary)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    use crate::api::lease::RotationTarget;

    /// What kube-apiserver answered to a heartbeat.
    const REAL_REPLY: &[u8] = b"\
        k8s\x00\x0a\x1f\x0a\x16coordination.k8s.io/v1\x12\x05Lease\x12\xe6\x01\x0a\xc8\x01\x0a\x04gw-\
        1\x12\x00\x1a\x0bkube-system\"\x00*$d6b0b1b5-1683-40b5-8fe5-d9f5c37c8ed12\x032088\x00B\x08\x08\
        \x8f\xad\xbe\xd9\x06\x10\x00b*\x0a\x0fkeylet/check-in\x12\x17{\"v\":1,\"at\":1798279200}bL\x0a\
        \x0dkeylet/rotate\x12;{\"v\":\x201,\"askedAtMillis\":\x201798279100000,\"spreadSeconds\":\x20\
        60}\x12\x19\x0a\x0bkeylet-gw-1\x10(\"\x08\x08\xa0\xa0\xbe\xd9\x06\x10\x00\x1a\x00\"\x00";
    const REQUEST: &[u8] = br#"{"askedAtMillis":1798279100000,"spreadSeconds":60}"#;
    const ROTATION: Rotation = Rotation {
        asked_at: ClusterTime(1_798_279_100_000),
        spread: Duration::from_secs(60),
        target: RotationTarget::Own,
    };

    fn decode(reply: &[u8], piece_size: usize) -> Result<LeaseSummary, ProtobufError> {
        let mut decoder = SummaryDecoder::new();
        reply.chunks(piece_size).try_for_each(|piece| decoder.feed(piece))?;
        decoder.finish()
    }

    fn summary(holder: Option<&str>, rotation: Option<Rotation>) -> Result<LeaseSummary, ProtobufError> {
        Ok(LeaseSummary { holder: holder.map(str::to_owned), rotation })
    }

    /// A length-delimited field.
    fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
        let body = parts.concat();
        let (mut bytes, mut length) = (vec![number << 3 | 2], body.len());
        while length >= 0x80 {
            bytes.push(length as u8 | 0x80);
            length >>= 7;
        }
        [bytes, vec![length as u8], body].concat()
    }

    #[test]
    fn a_real_reply_is_read_in_pieces_of_any_size() {
        for size in 1..=REAL_REPLY.len() {
            assert_eq!(decode(REAL_REPLY, size), summary(Some("keylet-gw-1"), Some(ROTATION)), "{size}");
        }
    }

    #[test]
    fn a_truncated_reply_is_an_error_unless_the_lease_is_whole() {
        // After the Lease come the envelope's empty `contentEncoding` and `contentType`, two bytes each.
        let whole = [REAL_REPLY.len() - 4, REAL_REPLY.len() - 2];
        for length in 0..REAL_REPLY.len() {
            let expected = if whole.contains(&length) { decode(REAL_REPLY, 7) } else { Err(ProtobufError) };
            assert_eq!(decode(&REAL_REPLY[..length], 7), expected, "{length}");
        }
    }

    #[test]
    fn no_damaged_byte_causes_a_panic_or_passes_for_the_holder() {
        let holder = REAL_REPLY.windows(11).position(|part| part == b"keylet-gw-1").unwrap();
        for (at, bit) in (0..REAL_REPLY.len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
            let mut damaged = REAL_REPLY.to_vec();
            damaged[at] ^= 1 << bit;
            let read = decode(&damaged, 64).unwrap_or_default().holder;
            assert!(!(holder..holder + 11).contains(&at) || read.as_deref() != Some("keylet-gw-1"), "{at}");
        }
    }

    #[test]
    fn only_the_right_fields_count() {
        let entry = |number, key: &str, value: &[u8]| {
            field(number, &[&field(1, &[key.as_bytes()]), &field(2, &[value])])
        };
        let (request, huge) = (entry(12, ROTATE, REQUEST), entry(12, "other", &[b'x'; 256 << 10]));
        let value_first = field(12, &[&field(2, &[REQUEST]), &field(1, &[ROTATE.as_bytes()])]);
        let no_value = [entry(12, "other", REQUEST), field(12, &[&field(1, &[ROTATE.as_bytes()])])].concat();
        for (name, metadata, rotation) in [
            ("no annotations", Vec::new(), None),
            ("a request", request.clone(), Some(ROTATION)),
            ("a request among huge annotations", [&huge[..], &request, &huge].concat(), Some(ROTATION)),
            ("the value before the key", value_first, Some(ROTATION)),
            ("a key without a value", no_value, None),
            ("a label of that name", entry(11, ROTATE, REQUEST), None),
            ("a longer key", entry(12, "keylet/rotated", REQUEST), None),
            ("a request inside another annotation", entry(12, "other", &request), None),
            ("a malformed request", entry(12, ROTATE, b"soon"), None),
        ] {
            for holder in [None, Some("a")] {
                let spec = holder.map(|holder| field(1, &[holder.as_bytes()])).unwrap_or_default();
                let lease = field(2, &[&field(1, &[&field(1, &[b"a"]), &metadata]), &field(2, &[&spec])]);
                assert_eq!(
                    decode(&[b"k8s\0", &lease[..]].concat(), 100),
                    summary(holder, rotation.clone()),
                    "{name}"
                );
            }
        }
    }
}
