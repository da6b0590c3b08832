//! The `keylet` binary against real control planes, seen only from outside.
//!
//! One test binary, so that tests can share control planes. `cargo xtask test` runs it with enough
//! threads for the waiting to overlap.

mod planes;
mod support;

mod allegiance;
mod bad_input;
mod certificates;
mod clocks;
mod clones;
mod commands;
mod controller;
mod credential;
mod diagnosis;
mod discovery;
mod disk;
mod fallback;
mod fleet;
mod gateways;
mod hostile;
mod join;
mod kubeconfigs;
mod kubelet;
mod names;
mod network;
mod node;
mod outputs;
mod plugins;
mod proxy;
mod proxy_rules;
mod published;
mod recovery;
mod reload;
mod requests;
mod rollout;
mod rotation;
mod routes;
mod secrets;
mod tokens;
mod watching;
mod webhooks;
