//! The limits of rolling out a CA or a signing key.
