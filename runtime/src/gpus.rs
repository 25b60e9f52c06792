//! The plan's devices on this machine's cards: contexts, streams, events and loaded kernels.

use crate::driver::{self, Context, DriverError, Event, Function, FunctionAttribute, OpenDriver};
use crate::gpu_stream::{Deadline, GpuStream};
use crate::machine::{self, Card};
use crate::{Error, Result};
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;
use strata_plan::{Action, Kernel, Plan, Queue};

/// Two kernels share a multiprocessor only if they split its L1 cache alike, so all kernels in graphs ask for one split.
const GRAPH_CARVEOUT_PERCENT: u32 = 80;

/// Empty for a CPU plan.
#[derive(Default)]
pub struct Gpus {
    /// For each planned device.
    pub cards: Vec<Card>,
    pub driver_version: u32,
    /// By device and stream. Every device has stream 0.
    gpu_streams: BTreeMap<(u32, u32), GpuStream>,
    functions: HashMap<(Context, u32), Function>,
    /// The events that a GPU signals, each with the lane that does.
    events: HashMap<u32, (Event, GpuStream)>,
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
        let deadline = Arc::new(Deadline::new(deadline));
        for (device, card) in (0..).zip(&gpus.cards) {
            let refuse = |error: DriverError| {
                Error::Unfit(format!("cannot use {card}: {error}; see `nvidia-smi` for other programs on it"))
            };
            gpus.gpu_streams
                .insert((device, 0), GpuStream::open(driver.clone(), card.ordinal, deadline.clone()).map_err(refuse)?);
        }
        gpus.prepare_steps(plan)?;
        let free_bytes = (0..gpus.cards.len() as u32).map(|device| gpus.free_bytes(device));
        machine::check_vram(plan, &gpus.cards, &free_bytes.collect::<Result<Vec<_>>>()?)?;
        Ok(gpus)
    }

    fn prepare_steps(&mut self, plan: &Plan) -> Result<()> {
        // Graphs come first, so that a kernel which a chunk shares with them gets their carveout.
        let (chunks, graphs): (Vec<_>, Vec<_>) = plan.programs.iter().partition(|p| !p.kind.is_graph());
        for program in graphs.into_iter().chain(chunks) {
            for step in &program.steps {
                let Queue::Gpu { device, stream } = step.queue else { continue };
                if !self.gpu_streams.contains_key(&(device, stream)) {
                    self.gpu_streams.insert((device, stream), self.gpu_stream(device, 0).sibling()?);
                }
                let gpu_stream = &self.gpu_streams[&(device, stream)];
                match &step.action {
                    Action::Launch(launch) => {
                        if let Entry::Vacant(entry) = self.functions.entry((gpu_stream.context, launch.kernel)) {
                            let (kernel, card) = (&plan.kernels[launch.kernel as usize], &self.cards[device as usize]);
                            let function = load(gpu_stream, kernel, program.kind.is_graph());
                            entry.insert(
                                function.map_err(|error| refusal(plan, kernel, card, self.driver_version, error))?,
                            );
                        }
                    }
                    Action::Signal { event } => {
                        if let Entry::Vacant(entry) = self.events.entry(*event) {
                            entry.insert((gpu_stream.enter()?.create_event(false)?, gpu_stream.clone()));
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    pub fn gpu_stream(&self, device: u32, stream: u32) -> &GpuStream {
        &self.gpu_streams[&(device, stream)]
    }

    pub fn gpu_streams(&self) -> impl ExactSizeIterator<Item = &GpuStream> {
        self.gpu_streams.values()
    }

    pub fn function(&self, gpu_stream: &GpuStream, kernel: u32) -> Function {
        self.functions[&(gpu_stream.context, kernel)]
    }

    /// `None` for an event that the host signals.
    pub fn event(&self, event: u32) -> Option<&(Event, GpuStream)> {
        self.events.get(&event)
    }

    /// In the order of the devices, since one that has failed may leave a later one waiting for ever.
    pub fn finish(&self) -> Result<()> {
        self.gpu_streams().try_for_each(GpuStream::finish)
    }

    pub fn finish_queues(&self, queues: impl Iterator<Item = Queue> + Clone) -> Result<()> {
        let is_named =
            |&(device, stream): &(u32, u32)| queues.clone().any(|queue| queue == Queue::Gpu { device, stream });
        self.gpu_streams.iter().filter(|(key, _)| is_named(key)).try_for_each(|(_, gpu_stream)| gpu_stream.finish())
    }

    /// The least of the cards' budgets for pinned memory, since every card maps all of it.
    pub fn pinning_budget(&self) -> Option<u64> {
        let driver = self.gpu_streams().next()?.enter().ok()?;
        self.cards.iter().filter_map(|card| driver.pinning_budget(card.ordinal)).min()
    }

    pub fn free_bytes(&self, device: u32) -> Result<u64> {
        Ok(self.gpu_stream(device, 0).enter()?.free_bytes()?)
    }
}

fn load(gpu_stream: &GpuStream, kernel: &Kernel, in_graph: bool) -> Result<Function, DriverError> {
    let driver = gpu_stream.enter()?;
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
