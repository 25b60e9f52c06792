//! A thread that copies from the host to one GPU, beside whatever that GPU is computing.

use crate::driver::{Event, Pinned, Transfer};
use crate::gpu_stream::GpuStream;
use crate::gpus::Gpus;
use crate::memory::Region;
use crate::{Error, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use strata_plan::{EXPERT_RELAY_BYTES, Place, Plan, Role};

/// Memory that is not pinned crosses in pieces of this size, two for each thread: one is filled while the other travels.
const PIECE_BYTES: u64 = 2 << 20;
const MOST_RELAYS: usize = (EXPERT_RELAY_BYTES / (2 * PIECE_BYTES)) as usize;

/// From the host to the GPU. Nothing else may touch the destinations until they are delivered.
pub type Copies = Vec<(Region, Region)>;

struct Order {
    copies: Copies,
    after: Option<Event>,
    done: Sender<Result<()>>,
}

/// One for each GPU with slots. They come before the arenas, since any layer may then be refused pinning and need relays.
pub fn copiers(plan: &Plan, gpus: &Gpus, threads: usize) -> Result<BTreeMap<u32, Copier>> {
    let devices =
        plan.buffers.iter().filter_map(|buffer| match (&buffer.role, plan.arenas[buffer.arena as usize].place) {
            (Role::Slots { .. }, Place::Gpu { device }) => Some(device),
            _ => None,
        });
    let copier = |device| Ok((device, Copier::new(gpus.gpu_stream(device, 0), threads)?));
    devices.collect::<BTreeSet<_>>().into_iter().map(copier).collect()
}

pub struct Copier {
    /// For the caller's own copies: a decode step's, which cannot wait for a thread to wake, and a chunk's from slots.
    pub prefetching: GpuStream,
    orders: Option<Sender<Order>>,
    spare_events: Vec<Event>,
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

impl Copier {
    fn new(beside: &GpuStream, relays: usize) -> Result<Self> {
        let gpu_stream = beside.sibling()?;
        let relays = (0..relays.min(MOST_RELAYS)).map(|_| Relay::new(beside)).collect::<Result<Vec<_>>>()?;
        let (orders, queue) = channel::<Order>();
        let work = move || queue.into_iter().for_each(|order| _ = order.done.send(carry(&gpu_stream, &relays, &order)));
        let thread = std::thread::Builder::new().name("mover".into()).spawn(work);
        let thread = thread.map_err(|error| Error::Unfit(format!("cannot start a thread to move experts: {error}")))?;
        Ok(Self {
            prefetching: beside.sibling()?,
            orders: Some(orders),
            spare_events: Vec::new(),
            thread: Some(thread),
        })
    }

    /// An event for the end of what `gpu_stream` has been given so far.
    pub fn mark(&mut self, gpu_stream: &GpuStream) -> Result<Event> {
        let driver = gpu_stream.enter()?;
        let event = self.spare_events.pop().map_or_else(|| driver.create_event(false), Ok)?;
        driver.record(gpu_stream.stream, event)?;
        Ok(event)
    }

    /// No delivery may be waiting for the event any more.
    pub fn recycle(&mut self, event: Event) {
        self.spare_events.push(event);
    }

    /// Deliveries arrive in the order in which they were started.
    pub fn start(&self, copies: Copies, after: Option<Event>) -> Delivery {
        let (done, delivery) = channel();
        // If the thread has gone, the delivery says so.
        _ = self.orders.as_ref().map(|orders| orders.send(Order { copies, after, done }));
        Delivery { news: delivery, outcome: None }
    }
}

/// The thread must not outlive the memory that it reads.
impl Drop for Copier {
    fn drop(&mut self) {
        self.orders = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn carry(gpu_stream: &GpuStream, relays: &[Relay], Order { copies, after, .. }: &Order) -> Result<()> {
    let (direct, relayed): (Copies, Copies) = copies.iter().partition(|(from, _)| from.device_address().is_some());
    if let Some(event) = after.filter(|_| !copies.is_empty()) {
        gpu_stream.enter()?.wait(gpu_stream.stream, event)?;
        if !relayed.is_empty() {
            gpu_stream.finish()?;
        }
    }
    for (from, to) in direct {
        // SAFETY: both regions are live, and the destination is this delivery's until the lane has finished.
        unsafe {
            gpu_stream.enter()?.copy(gpu_stream.stream, from.transfer_to(to).expect("a copy to a GPU"), from.bytes())
        }?;
    }
    let pieces = relayed.iter().flat_map(|&(from, to)| {
        (0..from.bytes()).step_by(PIECE_BYTES as usize).map(move |start| {
            let bytes = PIECE_BYTES.min(from.bytes() - start);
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
    gpu_stream.finish()
}

/// Two pieces of pinned memory, each with a stream.
struct Relay {
    memory: Pinned,
    gpu_streams: [GpuStream; 2],
}

impl Relay {
    fn new(beside: &GpuStream) -> Result<Self> {
        Ok(Self {
            memory: beside.allocate_staging(2 * PIECE_BYTES)?,
            gpu_streams: [beside.sibling()?, beside.sibling()?],
        })
    }

    fn carry(&self, next: impl Fn() -> Option<(Region, Region)>) -> Result<()> {
        for ((from, to), half) in std::iter::from_fn(next).zip([0, 1].into_iter().cycle()) {
            let (gpu_stream, piece) = (&self.gpu_streams[half], self.memory.host + half * PIECE_BYTES as usize);
            let (source, target) = from.host_address().zip(to.device_address()).expect("a copy to a GPU");
            gpu_stream.finish()?;
            // SAFETY: the piece's last copy has ended, both regions are live, and the destination is this delivery's.
            unsafe {
                std::ptr::copy_nonoverlapping(source as *const u8, piece as *mut u8, from.bytes() as usize);
                gpu_stream.enter()?.copy(
                    gpu_stream.stream,
                    Transfer::ToDevice { from: piece, to: target },
                    from.bytes(),
                )?;
            }
        }
        self.gpu_streams.iter().try_for_each(GpuStream::finish)
    }
}
