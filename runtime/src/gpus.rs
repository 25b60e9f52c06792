//! The plan's devices on this machine's cards: contexts, streams, events and loaded kernels.

use crate::driver::{self, Context, Driver, DriverError, Event, Function, FunctionAttribute, OpenDriver, Stream};
use crate::machine::{self, Card};
use crate::{Error, Result};
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};
use strata_plan::{Action, Kernel, Plan, ProgramKind, Queue};

/// Two kernels share a multiprocessor only if they split its L1 cache alike, so all kernels in graphs ask for one split.
const GRAPH_CARVEOUT_PERCENT: u32 = 80;
/// A wait spins for this long, which covers any decode step, and then naps between looks.
const SPIN: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(100);
/// While the host waits for a flag from a kernel, it asks the driver about the stream this often.
const QUERY_INTERVAL: Duration = Duration::from_micros(100);

/// A stream, with all that is needed to use it from any thread.
#[derive(Clone)]
pub struct Lane {
    driver: Arc<dyn Driver>,
    context: Context,
    pub stream: Stream,
    deadline: Duration,
}

impl Lane {
    /// Makes the lane's context current.
    pub fn enter(&self) -> Result<&dyn Driver, DriverError> {
        self.driver.make_current(self.context)?;
        Ok(&*self.driver)
    }

    /// A new stream in the same context.
    pub fn sibling(&self) -> Result<Self> {
        Ok(Self { stream: self.enter()?.create_stream()?, ..self.clone() })
    }

    /// Polls, since a blocking wait could not give up on a kernel that never ends.
    pub fn finish(&self) -> Result<()> {
        let (driver, start) = (self.enter()?, Instant::now());
        while !driver.is_idle(self.stream)? {
            match start.elapsed() {
                waited if waited > self.deadline => return Err(self.overdue()),
                waited if waited > SPIN => std::thread::sleep(NAP),
                _ => std::hint::spin_loop(),
            }
        }
        Ok(())
    }

    /// Spins until a kernel has made `condition` true. False if the stream runs dry without that.
    pub fn runs_until(&self, condition: impl Fn() -> bool) -> Result<bool> {
        let (start, mut next_query) = (Instant::now(), QUERY_INTERVAL);
        while !condition() {
            let waited = start.elapsed();
            if waited > self.deadline {
                return Err(self.overdue());
            }
            // Asking also brings errors to light, and on Windows it is what submits the work.
            if waited > next_query {
                if self.enter()?.is_idle(self.stream)? {
                    return Ok(condition());
                }
                next_query = waited + QUERY_INTERVAL;
            }
            std::hint::spin_loop();
        }
        Ok(true)
    }

    fn overdue(&self) -> Error {
        let seconds = self.deadline.as_secs_f64();
        Error::Fault(format!("the GPU was still busy at the deadline of {seconds} s (--deadline)"))
    }
}

/// Empty for a CPU plan.
#[derive(Default)]
pub struct Gpus {
    /// For each planned device.
    pub cards: Vec<Card>,
    pub driver_version: u32,
    /// By device and stream. Every device has stream 0.
    lanes: BTreeMap<(u32, u32), Lane>,
    functions: HashMap<(Context, u32), Function>,
    /// The events that a GPU signals, each with the lane that does.
    events: HashMap<u32, (Event, Lane)>,
}

impl Gpus {
    /// Refuses a machine that the plan does not fit, and loads every kernel.
    pub fn open(plan: &Plan, open_driver: OpenDriver, wanted: &[String], deadline: Duration) -> Result<Self> {
        let target = &plan.target;
        if !wanted.is_empty() && wanted.len() != target.devices.len() {
            let (given, planned) = (wanted.len(), target.devices.len());
            return Err(Error::Usage(format!("--devices names {given} and the plan has {planned}; name one for each")));
        }
        let Some(first) = target.devices.first() else { return Ok(Self::default()) };
        let unusable = |error: DriverError| {
            Error::Unfit(format!(
                "the plan needs a GPU ({}, sm_{}), but {error}; check that `nvidia-smi` works, or {}",
                first.name,
                first.cubin_arch,
                machine::rebuild_advice(target, "none")
            ))
        };
        let driver = open_driver().map_err(unusable)?;
        let cards = machine::choose_cards(target, driver.devices().map_err(unusable)?, wanted)?;
        let mut gpus = Self { cards, driver_version: driver.version().map_err(unusable)?, ..Self::default() };
        machine::check_driver(target, gpus.driver_version)?;
        for (device, card) in (0..).zip(&gpus.cards) {
            let open = || {
                let context = driver.context(card.ordinal)?;
                driver.make_current(context)?;
                Ok(Lane { driver: driver.clone(), context, stream: driver.create_stream()?, deadline })
            };
            let refuse = |error: DriverError| {
                Error::Unfit(format!("cannot use {card}: {error}; see `nvidia-smi` for other programs on it"))
            };
            gpus.lanes.insert((device, 0), open().map_err(refuse)?);
        }
        gpus.prepare_steps(plan)?;
        for (device, card) in (0..).zip(&gpus.cards) {
            machine::check_vram(plan, &gpus.cards, card, gpus.free_bytes(device)?)?;
        }
        Ok(gpus)
    }

    fn prepare_steps(&mut self, plan: &Plan) -> Result<()> {
        // Graphs come first, so that a kernel which a chunk shares with them gets their carveout.
        let (chunks, graphs): (Vec<_>, Vec<_>) = plan.programs.iter().partition(|p| p.kind == ProgramKind::Chunk);
        for program in graphs.into_iter().chain(chunks) {
            for step in &program.steps {
                let Queue::Gpu { device, stream } = step.queue else { continue };
                if !self.lanes.contains_key(&(device, stream)) {
                    self.lanes.insert((device, stream), self.lane(device, 0).sibling()?);
                }
                let lane = &self.lanes[&(device, stream)];
                match &step.action {
                    Action::Launch(launch) => {
                        if let Entry::Vacant(entry) = self.functions.entry((lane.context, launch.kernel)) {
                            let (kernel, card) = (&plan.kernels[launch.kernel as usize], &self.cards[device as usize]);
                            let function = load(lane, kernel, program.kind != ProgramKind::Chunk);
                            entry.insert(
                                function.map_err(|error| refusal(plan, kernel, card, self.driver_version, error))?,
                            );
                        }
                    }
                    Action::Signal { event } => {
                        if let Entry::Vacant(entry) = self.events.entry(*event) {
                            entry.insert((lane.enter()?.create_event(false)?, lane.clone()));
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    pub fn lane(&self, device: u32, stream: u32) -> &Lane {
        &self.lanes[&(device, stream)]
    }

    pub fn lanes(&self) -> impl ExactSizeIterator<Item = &Lane> {
        self.lanes.values()
    }

    pub fn function(&self, lane: &Lane, kernel: u32) -> Function {
        self.functions[&(lane.context, kernel)]
    }

    /// `None` for an event that the host signals.
    pub fn event(&self, event: u32) -> Option<&(Event, Lane)> {
        self.events.get(&event)
    }

    /// In the order of the devices, since one that has failed may leave a later one waiting for ever.
    pub fn finish(&self) -> Result<()> {
        self.lanes().try_for_each(Lane::finish)
    }

    pub fn finish_queues(&self, queues: impl Iterator<Item = Queue> + Clone) -> Result<()> {
        let is_named =
            |&(device, stream): &(u32, u32)| queues.clone().any(|queue| queue == Queue::Gpu { device, stream });
        self.lanes.iter().filter(|(key, _)| is_named(key)).try_for_each(|(_, lane)| lane.finish())
    }

    pub fn free_bytes(&self, device: u32) -> Result<u64> {
        Ok(self.lane(device, 0).enter()?.free_bytes()?)
    }
}

fn load(lane: &Lane, kernel: &Kernel, in_graph: bool) -> Result<Function, DriverError> {
    let driver = lane.enter()?;
    let function = driver.load_function(&kernel.image, &kernel.name)?;
    if kernel.dynamic_shared_bytes > 0 {
        driver.set_attribute(function, FunctionAttribute::MaxDynamicSharedBytes(kernel.dynamic_shared_bytes))?;
    }
    if in_graph {
        driver.set_attribute(function, FunctionAttribute::SharedCarveoutPercent(GRAPH_CARVEOUT_PERCENT))?;
    }
    Ok(function)
}

fn refusal(plan: &Plan, kernel: &Kernel, card: &Card, driver_version: u32, error: DriverError) -> Error {
    let (major, minor) = plan.target.nvrtc.unwrap_or_default();
    Error::Unfit(format!(
        "{card} refused the kernel {kernel}: {error}. The kernel is for sm_{}, from NVRTC {major}.{minor}, and uses {} \
         bytes of shared memory; the card allows {} and its driver is for CUDA {}. Update the driver, or {}",
        kernel.arch,
        kernel.shared_bytes(),
        card.info.shared_bytes_per_block,
        driver::release(driver_version),
        machine::rebuild_advice(&plan.target, "auto")
    ))
}
