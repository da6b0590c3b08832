//! The `keylet` binary against real control planes, seen only from outside.
//!
//! One test binary, so that tests can share control planes. `cargo xtask test` runs it with enough
//! threads for the waiting to overlap.

mod control_planes;
mod support;

mod advice;
mod alerts;
mod bad_input;
mod bad_links;
mod ca_adoption;
mod certificates;
mod chains;
mod clocks;
mod commands;
mod compat;
mod controller;
mod copied_state;
mod credential;
mod csr;
mod discovery;
mod disk;
mod doctor_and_metrics;
mod fallback;
mod file_watching;
mod fleet;
mod forward_proxies;
mod isolation;
mod join;
mod kubeconfigs;
mod kubelet;
mod lost_replies;
mod malformed_replies;
mod name_lookup;
mod network;
mod node;
mod node_names;
mod outputs;
mod own_cluster;
mod plugins;
mod portals;
mod proxy;
mod proxy_rules;
mod recovery;
mod reload;
mod rollout;
mod rotation;
mod round_trips;
mod secrets;
mod ssh_and_tinyproxy;
mod tokens;
mod tpm;
mod tutorial;
mod volumes;
mod webhooks;
