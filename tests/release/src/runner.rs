//! Runs jobs side by side and reports each step as it ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

/// A named sequence of test steps that runs on a thread of its own, and fails by panicking.
pub struct Job<'a> {
    pub name: String,
    work: Box<dyn FnOnce() + Send + 'a>,
}

impl<'a> Job<'a> {
    pub fn new(name: impl Into<String>, work: impl FnOnce() + Send + 'a) -> Job<'a> {
        Job { name: name.into(), work: Box::new(work) }
    }
}

/// Runs every job, `at_once` at a time and in order, also after one has failed.
pub fn run(jobs: Vec<Job>, at_once: usize) -> Result<()> {
    let (count, start) = (jobs.len(), Instant::now());
    let (queue, failed) = (Mutex::new(jobs.into_iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..at_once {
            scope.spawn(|| {
                while let Some(job) = next() {
                    let thread = thread::Builder::new().name(job.name.clone());
                    if thread.spawn_scoped(scope, job.work).expect("start a thread").join().is_err() {
                        failed.lock().unwrap().push(job.name);
                    }
                }
            });
        }
    });
    let failed = failed.into_inner().unwrap();
    ensure!(failed.is_empty(), "{} of {count} failed: {}", failed.len(), failed.join(", "));
    println!("All {count} passed in {:.0?}", start.elapsed());
    Ok(())
}

/// Runs one named check within the current job, and prints its result and duration.
pub fn step<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
    report(verdict, &format!("{name} ({:.1} s)", start.elapsed().as_secs_f32()));
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Prints a measured figure under the name of the current job.
pub fn report_figure(text: &str) {
    report("", text);
}

fn report(verdict: &str, text: &str) {
    println!("{verdict:<6} {:<19} {text}", thread::current().name().unwrap_or_default());
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    #[test]
    fn a_failed_step_fails_the_run_but_not_the_next_job() {
        let ran = AtomicBool::new(false);
        let jobs = vec![
            Job::new("first", || step("breaks", || panic!("on purpose"))),
            Job::new("second", || ran.store(true, Ordering::SeqCst)),
        ];
        assert_eq!(run(jobs, 1).unwrap_err().to_string(), "1 of 2 failed: first");
        assert!(ran.into_inner());
    }
}
