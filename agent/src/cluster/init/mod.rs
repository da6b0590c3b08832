//! What joining needs of a cluster.
