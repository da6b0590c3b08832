//! The present problems of the hand-off tasks, for `status`.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use crate::problem::Problem;

#[derive(Default)]
pub struct Complaints(RefCell<Vec<Weak<Complaint>>>);

/// One task's problem. It goes when the task does.
#[derive(Default)]
pub struct Complaint(RefCell<Option<Problem>>);

impl Complaints {
    pub fn register(&self) -> Rc<Complaint> {
        let (complaint, mut all) = (Rc::default(), self.0.borrow_mut());
        all.retain(|other| other.strong_count() > 0);
        all.push(Rc::downgrade(&complaint));
        complaint
    }

    pub fn all(&self) -> Vec<Problem> {
        self.0.borrow().iter().filter_map(|complaint| complaint.upgrade()?.0.borrow().clone()).collect()
    }
}

impl Complaint {
    /// A problem is logged once, however often it recurs.
    pub fn set(&self, problem: Option<Problem>) {
        if self.0.replace(problem.clone()) != problem
            && let Some(problem) = problem
        {
            log::warn!("{problem}");
        }
    }
}
