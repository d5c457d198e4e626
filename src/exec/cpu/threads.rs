//! Threads that join a job within a fraction of a microsecond, and sleep when there is none.
//!
//! A job never waits for a thread that has not joined it, so busy cores slow it down only by the time that they take.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::thread::{self, JoinHandle};

use crate::error::{Error, Result};

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// The parts of [`Board::state`]: how many workers are in the job, whether more may join, and the job's number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 24;
const NUMBER: u64 = OPEN << 1;

/// Polls before a waiting thread starts to yield: some ten microseconds, more than the gaps within a step.
const SPINS: u32 = 500;
/// Yields before an idle worker sleeps: under a millisecond, more than the gaps between steps.
const YIELDS: u32 = 1000;

#[derive(Default)]
#[repr(align(128))]
struct Board {
    state: AtomicU64,
    /// Points to a [`Job`], which lives for as long as the state is open or counts a worker.
    job: AtomicPtr<()>,
    panicked: AtomicBool,
    quit: AtomicBool,
}

pub(super) struct Threads {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
}

impl Threads {
    /// `count` includes the calling thread.
    pub(super) fn new(count: usize) -> Result<Self> {
        let mut threads = Self { board: Arc::default(), workers: Vec::new() };
        for index in 1..count {
            let board = Arc::clone(&threads.board);
            let worker = thread::Builder::new().name(format!("snugfit-{index}")).spawn(move || board.serve(index));
            threads.workers.push(worker.map_err(Error::io(format!("cannot start {count} threads")))?);
        }
        Ok(threads)
    }

    /// Calls `job(0)` here, and `job(index)` on each worker that is free before that returns.
    pub(super) fn share(&mut self, job: Job) {
        let board = &*self.board;
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        board.state.fetch_add(NUMBER + OPEN, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        board.run(job, 0);
        board.state.fetch_and(!OPEN, Relaxed);
        let mut polls = 0;
        while board.state.load(Acquire) & INSIDE != 0 {
            pause(&mut polls);
        }
        assert!(!board.panicked.load(Relaxed), "a task panicked");
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.board.quit.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl Board {
    fn serve(&self, index: usize) {
        let (mut served, mut polls) = (0, 0);
        while !self.quit.load(Relaxed) {
            let state = self.state.load(Relaxed);
            if state & OPEN == 0 || state / NUMBER == served {
                pause(&mut polls);
                if polls > SPINS + YIELDS {
                    thread::park();
                    polls = 0;
                }
            } else if self.state.compare_exchange(state, state + 1, AcqRel, Relaxed).is_ok() {
                // SAFETY: the state was open and now counts this worker, so `share` has not returned.
                self.run(unsafe { *self.job.load(Relaxed).cast::<Job>() }, index);
                self.state.fetch_sub(1, Release);
                (served, polls) = (state / NUMBER, 0);
            }
        }
    }

    /// Holds a panic back until every thread has left the job, whose borrows unwinding would end.
    fn run(&self, job: Job, index: usize) {
        if catch_unwind(AssertUnwindSafe(|| job(index))).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

fn pause(polls: &mut u32) {
    *polls = polls.saturating_add(1);
    if *polls < SPINS { std::hint::spin_loop() } else { thread::yield_now() }
}
