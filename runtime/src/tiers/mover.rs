//! A thread that copies from the host to one GPU, beside whatever that GPU is computing.

use crate::driver::{Pinned, Transfer};
use crate::gpus::Lane;
use crate::memory::Region;
use crate::{Error, Result};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use strata_plan::EXPERT_RELAY_BYTES;

/// Memory that is not pinned crosses in pieces of this size, two for each thread: one is filled while the other travels.
const PIECE_BYTES: u64 = 2 << 20;
const MOST_RELAYS: usize = (EXPERT_RELAY_BYTES / (2 * PIECE_BYTES)) as usize;

/// From the host to the GPU. Nothing else may touch the destinations until they are delivered.
pub type Copies = Vec<(Region, Region)>;

pub struct Mover {
    orders: Option<Sender<(Copies, Sender<Result<()>>)>>,
    thread: Option<JoinHandle<()>>,
}

pub struct Delivery {
    news: Receiver<Result<()>>,
    outcome: Option<Result<()>>,
}

impl Delivery {
    pub fn has_arrived(&mut self) -> bool {
        self.outcome = self.outcome.take().or_else(|| self.news.try_recv().ok());
        self.outcome.is_some()
    }

    pub fn wait(self) -> Result<()> {
        self.outcome
            .or_else(|| self.news.recv().ok())
            .unwrap_or_else(|| Err(Error::Fault("the thread that moves experts has stopped".into())))
    }
}

impl Mover {
    /// With no `relays`, it can copy only from pinned memory.
    pub fn new(beside: &Lane, relays: usize) -> Result<Self> {
        let lane = beside.sibling()?;
        let relays = (0..relays.min(MOST_RELAYS)).map(|_| Relay::new(beside)).collect::<Result<Vec<_>>>()?;
        let (orders, queue) = channel::<(Copies, Sender<_>)>();
        let work = move || queue.into_iter().for_each(|(copies, done)| _ = done.send(carry(&lane, &relays, &copies)));
        let thread = std::thread::Builder::new().name("mover".into()).spawn(work);
        let thread = thread.map_err(|error| Error::Unfit(format!("cannot start a thread to move experts: {error}")))?;
        Ok(Self { orders: Some(orders), thread: Some(thread) })
    }

    /// Deliveries arrive in the order in which they were started.
    pub fn start(&self, copies: Copies) -> Delivery {
        let (done, delivery) = channel();
        // If the thread has gone, the delivery says so.
        _ = self.orders.as_ref().map(|orders| orders.send((copies, done)));
        Delivery { news: delivery, outcome: None }
    }
}

/// The thread must not outlive the memory that it reads.
impl Drop for Mover {
    fn drop(&mut self) {
        self.orders = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn carry(lane: &Lane, relays: &[Relay], copies: &Copies) -> Result<()> {
    let (direct, relayed): (Copies, Copies) = copies.iter().partition(|(from, _)| from.device_address().is_some());
    for (from, to) in direct {
        // SAFETY: both regions are live, and the destination is this delivery's until the lane has finished.
        unsafe { lane.enter()?.copy(lane.stream, from.transfer_to(to).expect("a copy to a GPU"), from.bytes) }?;
    }
    let pieces = relayed.iter().flat_map(|&(from, to)| {
        (0..from.bytes).step_by(PIECE_BYTES as usize).map(move |start| {
            let bytes = PIECE_BYTES.min(from.bytes - start);
            (from.part(start, bytes), to.part(start, bytes))
        })
    });
    let (count, pieces) = (pieces.clone().count(), Mutex::new(pieces));
    let next = || pieces.lock().ok()?.next();
    std::thread::scope(|scope| {
        let threads: Vec<_> = relays.iter().take(count).map(|relay| scope.spawn(move || relay.carry(next))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    lane.finish()
}

/// Two pieces of pinned memory, each with a stream.
struct Relay {
    memory: Pinned,
    lanes: [Lane; 2],
}

impl Relay {
    fn new(beside: &Lane) -> Result<Self> {
        Ok(Self {
            memory: beside.enter()?.allocate_pinned(2 * PIECE_BYTES)?,
            lanes: [beside.sibling()?, beside.sibling()?],
        })
    }

    fn carry(&self, next: impl Fn() -> Option<(Region, Region)>) -> Result<()> {
        for ((from, to), half) in std::iter::from_fn(next).zip([0, 1].into_iter().cycle()) {
            let (lane, piece) = (&self.lanes[half], self.memory.host + half * PIECE_BYTES as usize);
            let (source, target) = from.host_address().zip(to.device_address()).expect("a copy to a GPU");
            lane.finish()?;
            // SAFETY: the piece's last copy has ended, both regions are live, and the destination is this delivery's.
            unsafe {
                std::ptr::copy_nonoverlapping(source as *const u8, piece as *mut u8, from.bytes as usize);
                lane.enter()?.copy(lane.stream, Transfer::ToDevice { from: piece, to: target }, from.bytes)?;
            }
        }
        self.lanes.iter().try_for_each(Lane::finish)
    }
}
