//! The kinds of request that a client sends: each is a method, a type of body and a type of reply.

/// The media type in which the API server gives an object's `metadata` alone.
pub const JSON_METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

/// The method of a request, and with it the type of its body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Get,
    /// A `Get` that accepts only this media type. No `User-Agent` is sent.
    GetAs(&'static str),
    Post,
    /// A `Post` whose reply is only the new object's metadata.
    PostWithMetadataReply,
    Delete,
    /// A JSON merge patch: members that it does not name stay as they are.
    Merge,
    /// A strategic merge patch: like `Merge`, but lists are merged by their keys.
    MergeLists,
    /// Like `Merge`, with the fewest bytes each way: no `User-Agent` is sent, and the reply is protobuf.
    MergeWithProtobufReply,
}

impl Verb {
    pub(super) fn method(self) -> &'static str {
        match self {
            Self::Get | Self::GetAs(_) => "GET",
            Self::Post | Self::PostWithMetadataReply => "POST",
            Self::Delete => "DELETE",
            Self::Merge | Self::MergeLists | Self::MergeWithProtobufReply => "PATCH",
        }
    }

    /// The subtype of `application/` that the body has.
    pub(super) fn content_type(self) -> Option<&'static str> {
        match self {
            Self::Get | Self::GetAs(_) => None,
            Self::Post | Self::PostWithMetadataReply | Self::Delete => Some("json"),
            Self::Merge | Self::MergeWithProtobufReply => Some("merge-patch+json"),
            Self::MergeLists => Some("strategic-merge-patch+json"),
        }
    }

    pub(super) fn accept(self) -> &'static str {
        match self {
            Self::GetAs(media_type) => media_type,
            Self::PostWithMetadataReply => JSON_METADATA,
            Self::MergeWithProtobufReply => "application/vnd.kubernetes.protobuf",
            _ => "application/json, */*",
        }
    }

    pub(super) fn has_user_agent(self) -> bool {
        !matches!(self, Self::GetAs(_) | Self::MergeWithProtobufReply)
    }
}
