//! The current problems of the daemon's side tasks, for `status`.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use crate::observable::Observable;
use crate::problem::Problem;

/// The set of every task's [`WarningSlot`].
#[derive(Default)]
pub struct Warnings {
    all: RefCell<Vec<Weak<WarningSlot>>>,
    changes: Rc<Observable<()>>,
}

/// Holds one task's current problem, if it has one. Dropping the slot clears the problem.
#[derive(Default)]
pub struct WarningSlot {
    problem: RefCell<Option<Problem>>,
    changes: Rc<Observable<()>>,
}

impl Warnings {
    /// Adds a slot for one task.
    pub fn register(&self) -> Rc<WarningSlot> {
        let warning = Rc::new(WarningSlot { problem: RefCell::default(), changes: self.changes.clone() });
        let mut all = self.all.borrow_mut();
        all.retain(|other| other.strong_count() > 0);
        all.push(Rc::downgrade(&warning));
        warning
    }

    /// The problems that are set now.
    pub fn all(&self) -> Vec<Problem> {
        self.all.borrow().iter().filter_map(|warning| warning.upgrade()?.problem.borrow().clone()).collect()
    }

    /// Waits until the problems have changed since the version `seen`.
    pub async fn changed(&self, seen: &mut Option<u64>) {
        self.changes.changed(seen).await;
    }
}

impl WarningSlot {
    pub fn is_set(&self) -> bool {
        self.problem.borrow().is_some()
    }

    /// Sets or clears the problem. A problem is logged and reported once, however often it recurs.
    pub fn set(&self, problem: Option<Problem>) {
        let is_known = match (&*self.problem.borrow(), &problem) {
            (Some(old), Some(new)) => new.repeats(old),
            (old, new) => old == new,
        };
        if !is_known {
            self.problem.replace(problem.clone());
            problem.inspect(|problem| log::warn!("{problem}"));
            self.changes.notify();
        }
    }
}

impl Drop for WarningSlot {
    fn drop(&mut self) {
        self.set(None);
    }
}
