//! What the controllers count and find as they work, for `/metrics`.

use std::cell::{Cell, RefCell};

/// The figures that the controllers of one process share.
#[derive(Default)]
pub struct Stats {
    /// How often each decision on a CSR has been taken for each reason.
    pub decisions: RefCell<Vec<(Decision, u64)>>,
    /// Whether a token of keylet's goes round its rules. `None` until that has been checked.
    pub is_unsafe: Cell<Option<bool>>,
}

/// `approved`, `denied` or `waiting`, and the reason.
pub type Decision = (&'static str, &'static str);

impl Stats {
    /// Counts one decision on a CSR.
    pub fn count_decision(&self, decision: &'static str, reason: &'static str) {
        let mut decisions = self.decisions.borrow_mut();
        match decisions.iter_mut().find(|(known, _)| *known == (decision, reason)) {
            Some((_, count)) => *count += 1,
            None => decisions.push(((decision, reason), 1)),
        }
    }
}
