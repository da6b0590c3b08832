//! Running calls that may block, such as those on a slow card or a dead mount, each on a thread of its own.
//!
//! There is no pool: an idle process has no thread to wake, and a call that never returns holds up no other.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use async_io::Timer;
use event_listener::{Event, EventListener, Listener};

use crate::reserve::{self, Priority};

/// The number of threads beyond which only renewal starts another. The packaged unit allows 128 tasks.
const MAX_THREADS: usize = 96;
/// The shortest and the longest wait before the next try to start a thread.
const START_RETRY: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(2)];
/// How long [`with_deadline`] waits.
const DEADLINE: Duration = Duration::from_secs(2);
/// The least time before [`with_deadline`] tries a path again on which a call is still stuck.
const STUCK_RETRY: Duration = Duration::from_secs(30);

static THREADS: AtomicUsize = AtomicUsize::new(0);
static IS_EXHAUSTED: AtomicBool = AtomicBool::new(false);
static MISSED_DEADLINES: AtomicUsize = AtomicUsize::new(0);
static STUCK_CALLS: Mutex<Vec<(PathBuf, LateCall)>> = Mutex::new(Vec::new());

/// A call whose result goes to a [`JobResult`]. It has no type parameter, so what runs it is compiled once.
pub type Job = Box<dyn FnOnce() + Send>;

/// Where the result of a [`Job`] is left.
pub struct JobResult<T>(Arc<Mutex<Option<T>>>);

/// A call that has missed its deadline.
struct LateCall {
    since: Instant,
    /// It cannot be upgraded once the call has returned.
    is_running: Weak<()>,
}

/// Makes `work` a job.
pub fn job<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> (Job, JobResult<T>) {
    let slot = Arc::new(Mutex::new(None));
    let result = JobResult(slot.clone());
    let job = move || {
        let value = work();
        *lock(&slot) = Some(value);
    };
    (Box::new(job), result)
}

impl<T> JobResult<T> {
    /// Call this after the job has run.
    pub fn take(self) -> T {
        lock(&self.0).take().expect("the job has run")
    }
}

/// Runs `work` on another thread. See [`run`].
pub async fn unblock<T: Send + 'static>(priority: Priority, work: impl FnOnce() -> T + Send + 'static) -> T {
    let (job, result) = job(work);
    run(priority, job).await;
    result.take()
}

/// Runs `job` on another thread. While none can start, renewal's job runs on this thread, and any other waits.
pub async fn run(priority: Priority, mut job: Job) {
    let [mut pause, longest] = START_RETRY;
    loop {
        let has_room = || THREADS.load(Relaxed) < MAX_THREADS && reserve::check_descriptors(priority).is_ok();
        if priority == Priority::Renewal || has_room() {
            match start(job) {
                Ok(done) => return done.await,
                Err(job) if priority == Priority::Renewal => return job(),
                Err(unstarted) => job = unstarted,
            }
        }
        Timer::after(pause).await;
        pause = (pause * 2).min(longest);
    }
}

/// Runs `work`, which uses `path`, and blocks for two seconds at most. It then fails with `TimedOut`.
///
/// While a call is stuck on `path`, further ones fail at once. The path is tried again at intervals that grow
/// fourfold, since it may lead elsewhere by then and each try may cost a thread for good.
pub fn with_deadline<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (job, result) = job(work);
    if is_stuck(path) {
        return Err(missed_deadline());
    }
    run_with_deadline(job).map_err(|late| late.blame(path))?;
    result.take()
}

/// As [`with_deadline`] for each of `paths` in turn, but they share a thread and a deadline until one is stuck.
pub fn each_with_deadline<T: Send + 'static>(
    paths: &[PathBuf],
    work: impl Fn(&Path) -> T + Clone + Send + 'static,
) -> Vec<io::Result<T>> {
    let mut results = Vec::new();
    while results.len() < paths.len() {
        let batch: Vec<_> =
            paths[results.len()..].iter().take_while(|path| !is_stuck(path)).cloned().collect();
        let values = Arc::new(Mutex::new(Vec::new()));
        let (wanted, work) = (Arc::downgrade(&values), work.clone());
        let ended = run_with_deadline(Box::new(move || {
            for value in batch.iter().map(|path| work(path)) {
                let Some(values) = wanted.upgrade() else { return };
                lock(&values).push(value);
            }
        }));
        results.extend(lock(&values).drain(..).map(Ok));
        if let Some(stuck) = paths.get(results.len()) {
            results.push(Err(ended.map_or_else(|late| late.blame(stuck), |()| missed_deadline())));
        }
    }
    results
}

/// How many calls of [`with_deadline`] have failed with `TimedOut` so far.
pub fn missed_deadlines() -> usize {
    MISSED_DEADLINES.load(Relaxed)
}

/// Whether the last try to start a thread failed.
pub fn is_exhausted() -> bool {
    IS_EXHAUSTED.load(Relaxed)
}

/// Starts a thread for `job`, and returns what tells of its end. If none can start, it gives the job back.
pub(crate) fn start(job: Job) -> Result<EventListener, Job> {
    let (waiting, done) = (Arc::new(Mutex::new(Some(job))), Event::new());
    let (taken, listener) = (waiting.clone(), done.listen());
    THREADS.fetch_add(1, Relaxed);
    let started = std::thread::Builder::new().spawn(move || {
        let job = lock(&taken).take();
        job.into_iter().for_each(|job| job());
        THREADS.fetch_sub(1, Relaxed);
        done.notify(1);
    });
    IS_EXHAUSTED.store(started.is_err(), Relaxed);
    if started.is_ok() {
        return Ok(listener);
    }
    THREADS.fetch_sub(1, Relaxed);
    lock(&waiting).take().map_or(Ok(listener), Err)
}

fn run_with_deadline(job: Job) -> Result<(), LateCall> {
    let token = Arc::new(());
    let call = LateCall { since: Instant::now(), is_running: Arc::downgrade(&token) };
    match start(Box::new(move || drop((job(), token)))) {
        Ok(done) => done.wait_timeout(DEADLINE).ok_or(call)?,
        Err(job) => job(),
    }
    Ok(())
}

impl LateCall {
    /// Records that the call is stuck on `path`, and returns the error for that.
    fn blame(self, path: &Path) -> io::Error {
        lock(&STUCK_CALLS).push((path.to_owned(), self));
        missed_deadline()
    }
}

fn is_stuck(path: &Path) -> bool {
    let mut calls = lock(&STUCK_CALLS);
    calls.retain(|(_, call)| call.is_running.strong_count() > 0);
    let mut starts = calls.iter().filter(|(stuck, _)| stuck == path).map(|(_, call)| call.since);
    let Some(first) = starts.next() else { return false };
    let last = starts.next_back().unwrap_or(first);
    last.elapsed() < STUCK_RETRY + (last - first) * 3
}

fn missed_deadline() -> io::Error {
    MISSED_DEADLINES.fetch_add(1, Relaxed);
    io::Error::new(ErrorKind::TimedOut, "its file system does not answer")
}

/// Locks `mutex`, even if a thread has panicked while holding it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_stuck_call_fails_its_own_path_alone_until_it_returns() {
        let (stuck, (release, released)) = (Path::new("/stuck"), mpsc::channel::<()>());
        let blocked = with_deadline(stuck, move || Ok(released.recv()));
        assert_eq!(blocked.unwrap_err().kind(), ErrorKind::TimedOut);

        assert!(with_deadline(stuck, || Ok(())).is_err());
        assert_eq!(with_deadline(Path::new("/sound"), || Ok(7)).unwrap(), 7);

        drop(release);
        let works_again = (0..20_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            with_deadline(stuck, || Ok(())).is_ok()
        });
        assert!(works_again);
    }

    #[test]
    fn paths_share_a_thread_and_one_that_is_stuck_fails_alone() {
        let (paths, gate) = (["/a", "/b", "/dead", "/c"].map(PathBuf::from), Arc::new(Mutex::new(())));
        let (_closed, waiting) = (lock(&gate), gate.clone());
        let work = move |path: &Path| {
            drop((path == Path::new("/dead")).then(|| lock(&waiting)));
            std::thread::current().id()
        };
        // The second time it is known to be stuck.
        for _ in 0..2 {
            let threads =
                Vec::from_iter(each_with_deadline(&paths, work.clone()).into_iter().map(Result::ok));
            assert_eq!(Vec::from_iter(threads.iter().map(Option::is_some)), [true, true, false, true]);
            assert_eq!(threads[0], threads[1]);
        }
        assert_eq!(lock(&STUCK_CALLS).iter().filter(|(path, _)| *path == paths[2]).count(), 1);
    }
}
