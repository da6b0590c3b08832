//! Service-account tokens, from the TokenRequest API.
