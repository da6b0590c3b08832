//! Printing the daemon's log and the simulation's own, with the virtual time, when one seed is replayed.

use std::sync::OnceLock;

use keylet_kube::calendar::precise_timestamp;

use super::time::VirtualTime;

struct Trace(VirtualTime);

/// Prints every log line of this process from now on. It can be called once.
pub fn start(time: &VirtualTime) {
    static TRACE: OnceLock<Trace> = OnceLock::new();
    log::set_logger(TRACE.get_or_init(|| Trace(time.clone()))).expect("one seed is traced at a time");
    log::set_max_level(log::LevelFilter::Debug);
}

impl log::Log for Trace {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("keylet")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            println!("{} {}", precise_timestamp(self.0.truth()), record.args());
        }
    }

    fn flush(&self) {}
}
