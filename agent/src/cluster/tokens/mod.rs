//! Bootstrap tokens, as the cluster stores them.
