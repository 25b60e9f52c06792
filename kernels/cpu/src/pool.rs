//! Threads that share out numbered tasks. A token takes hundreds of short passes, so idle workers spin for a while
//! before they sleep; and a pass waits only for tasks that were begun, never for a worker to turn up.

use super::parts::Parts;
use super::scratch::Scratch;
use crate::tile::Line;
use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};
use std::sync::{Arc, Barrier, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Each thread's own scratch space, which like its stack is no part of the workspace.
const LOCAL_BYTES: usize = 288 << 10;
const SPINS_BEFORE_YIELDING: u32 = 2048;
const PATIENCE: Duration = Duration::from_millis(1);

pub(super) struct Task<'a> {
    pub index: usize,
    pub local: Scratch<'a>,
}

type Work<'a> = &'a (dyn Fn(Task) + Sync);
/// Something short that cannot wait for a pass to end.
pub type Poll<'a> = &'a mut dyn FnMut();

#[repr(align(128))]
#[derive(Default)]
struct OwnCacheLine<T>(T);

#[derive(Default)]
struct Board {
    /// Whoever lowers this from a positive value owns a task, and may read `pass` until it reports that as finished.
    unclaimed: OwnCacheLine<AtomicIsize>,
    finished: OwnCacheLine<AtomicUsize>,
    pass: UnsafeCell<Option<(Work<'static>, usize)>>,
    sleepers: AtomicUsize,
    closing: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    wake: Condvar,
}

// SAFETY: `pass` is written only while no task is unclaimed or unfinished, and read only by the owner of a task.
unsafe impl Sync for Board {}

pub(super) struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    local: Vec<Line>,
}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let local = || vec![Line::ZERO; LOCAL_BYTES / size_of::<Line>()];
        let mut pool = Self { board: Arc::default(), workers: Vec::new(), local: local() };
        for index in 1..threads {
            let board = Arc::clone(&pool.board);
            pool.workers.push(thread::Builder::new().name(format!("cpu-{index}")).spawn(move || {
                let mut local = local();
                while board.wait_for_tasks() {
                    board.take_tasks(&mut local, || ());
                }
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work` on every part. A single part disturbs no worker.
    pub fn for_each<P: Parts>(&mut self, parts: P, work: impl Fn(Task, P::Part) + Sync) {
        self.for_each_polling(parts, &mut || (), work);
    }

    /// The same, and the caller's thread calls `poll` between its tasks, and while it waits for the others'.
    pub fn for_each_polling<P: Parts>(&mut self, parts: P, poll: Poll, work: impl Fn(Task, P::Part) + Sync) {
        self.pass(parts.count(), poll, &|task| {
            // SAFETY: a pass runs each index once.
            let part = unsafe { parts.part(task.index) };
            work(task, part);
        });
    }

    pub fn on_each_worker(&mut self, action: impl Fn(usize) + Sync) {
        // No thread leaves its task until all have one.
        let (all_in, caller, next) = (Barrier::new(self.threads()), thread::current().id(), AtomicUsize::new(1));
        self.pass(self.threads(), &mut || (), &|_| {
            all_in.wait();
            if thread::current().id() != caller {
                action(next.fetch_add(1, Relaxed));
            }
        });
    }

    fn pass(&mut self, count: usize, poll: Poll, work: Work) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(|index| {
                poll();
                work(Task { index, local: Scratch::new(&mut self.local) });
            });
        }
        let board = &*self.board;
        // SAFETY: no task is out, so nobody reads `pass`; and this call outlasts every use of `work`.
        unsafe { *board.pass.get() = Some((std::mem::transmute::<Work, Work<'static>>(work), count)) };
        board.finished.0.store(0, Relaxed);
        board.unclaimed.0.store(count as isize, SeqCst);
        if board.sleepers.load(SeqCst) > 0 {
            board.wake_all();
        }
        let mut poll = || board.keep_panic(&mut *poll);
        board.take_tasks(&mut self.local, &mut poll);
        let mut has_ended = || {
            poll();
            board.finished.0.load(Acquire) == count
        };
        while !spin_until(&mut has_ended) {
            thread::yield_now();
        }
        let panic = board.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(payload) = panic {
            panic::resume_unwind(payload);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closing.store(true, SeqCst);
        self.board.wake_all();
        for worker in self.workers.drain(..) {
            // A task's panic has already been passed on.
            let _ = worker.join();
        }
    }
}

impl Board {
    fn take_tasks(&self, local: &mut [Line], mut poll: impl FnMut()) {
        let mut finished = 0;
        poll();
        while let unclaimed @ 1.. = self.unclaimed.0.fetch_sub(1, AcqRel) {
            // SAFETY: this thread owns a task.
            if let Some((work, count)) = unsafe { *self.pass.get() } {
                let task = Task { index: count - unclaimed as usize, local: Scratch::new(local) };
                self.keep_panic(|| work(task));
            }
            finished += 1;
            poll();
        }
        if finished > 0 {
            self.finished.0.fetch_add(finished, Release);
        }
    }

    /// No thread may unwind out of a pass, whose data the others still use.
    fn keep_panic(&self, action: impl FnOnce()) {
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(action)) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }

    /// False once the pool is closing.
    fn wait_for_tasks(&self) -> bool {
        let called = || self.unclaimed.0.load(SeqCst) > 0 || self.closing.load(SeqCst);
        let mut idle_since = None;
        while !spin_until(called) {
            if idle_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                thread::yield_now();
                continue;
            }
            let lock = self.panic.lock().unwrap_or_else(PoisonError::into_inner);
            self.sleepers.fetch_add(1, SeqCst);
            // Even a worker that wakes too late for this pass stays up for the next.
            if !called() {
                drop(self.wake.wait(lock));
            }
            self.sleepers.fetch_sub(1, SeqCst);
            idle_since = None;
        }
        !self.closing.load(SeqCst)
    }

    fn wake_all(&self) {
        // Taking the lock waits out any worker that is between its last look and its sleep.
        drop(self.panic.lock());
        self.wake.notify_all();
    }
}

fn spin_until(mut condition: impl FnMut() -> bool) -> bool {
    (0..SPINS_BEFORE_YIELDING).any(|_| {
        condition() || {
            std::hint::spin_loop();
            false
        }
    })
}
