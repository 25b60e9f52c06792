//! The driver calls, with CUDA's rules on contexts, limits and errors that stick.

use super::Options;
use super::machine::{Kernel, Machine, Part};
use super::streams::{Point, Queue, Work, run_until};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use strata_plan::abi::KernelParameters;
use strata_run::driver::*;

/// A device address is the host's with the device's number above this bit, so the host faults on it.
const DEVICE_SHIFT: u32 = 52;
/// Aligned, not null, and far from anything that a process maps.
const UNMAPPED: u64 = 1 << 36;
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

pub struct EmulatedDriver(Mutex<State>);

type Outcome<T> = std::result::Result<T, String>;

#[derive(Default)]
struct State {
    options: Options,
    current: HashMap<ThreadId, usize>,
    /// By the name of a call or a kernel.
    uses: HashMap<String, u32>,
    /// After a kernel has failed, so does every call.
    failure: Option<String>,
    allocations: Vec<Allocation>,
    functions: Vec<Loaded>,
    queues: Vec<Queue>,
    events: Vec<(usize, Option<Point>)>,
    graphs: Vec<Option<Vec<Work>>>,
}

struct Allocation {
    /// None for pinned memory.
    device: Option<usize>,
    address: u64,
    bytes: u64,
    /// The caller's own memory, which was only pinned.
    is_registered: bool,
    /// Some launch could write a part of it.
    is_written: bool,
}

struct Loaded {
    kernel: Arc<Kernel>,
    context: usize,
    most_shared_bytes: u32,
    was_launched: bool,
}

fn refuse<T>(code: &str, why: impl std::fmt::Display) -> Outcome<T> {
    Err(format!("CUDA_ERROR_{code} ({why})"))
}

impl EmulatedDriver {
    pub fn new(options: Options) -> Self {
        Self(Mutex::new(State { options, ..State::default() }))
    }

    fn call<T>(&self, call: &'static str, body: impl FnOnce(&mut State) -> Outcome<T>) -> Result<T> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let uses = state.count_use(call);
        let outcome = match (&state.failure, &state.options.error) {
            (Some(failure), _) => Err(failure.clone()),
            (_, Some((name, first))) if name == call && uses >= *first => refuse("UNKNOWN", "injected"),
            _ => body(&mut state),
        };
        outcome.map_err(|cause| DriverError { call, cause })
    }
}

impl State {
    fn count_use(&mut self, name: &str) -> u32 {
        *self.uses.entry(name.into()).and_modify(|uses| *uses += 1).or_insert(1)
    }

    fn context(&self) -> Outcome<usize> {
        let current = self.current.get(&thread::current().id());
        current.map_or_else(|| refuse("INVALID_CONTEXT", "the thread has no current context"), |&context| Ok(context))
    }

    fn own_context(&self, stream: Stream) -> Outcome<usize> {
        let (current, own) = (self.context()?, self.queues[stream.raw()].context);
        if current != own {
            return refuse("INVALID_HANDLE", format!("the stream is on device {own}, and device {current} is current"));
        }
        Ok(own)
    }

    fn free_bytes(&self, device: usize) -> u64 {
        let own = self.allocations.iter().filter(|allocation| allocation.device == Some(device));
        self.options.gpus[device].total_bytes - own.map(|allocation| allocation.bytes).sum::<u64>()
    }

    fn pinned_bytes(&self) -> u64 {
        self.allocations.iter().filter(|each| each.device.is_none()).map(|each| each.bytes).sum()
    }

    fn may_pin(&mut self, bytes: u64) -> Outcome<bool> {
        let (pinned, free_vram) = (self.pinned_bytes(), self.free_bytes(self.context()?));
        Ok(self.options.pinning.allows(bytes, pinned, free_vram))
    }

    fn take_pinned(&mut self, address: u64) -> Outcome<Allocation> {
        match self.allocations.iter().position(|each| each.device.is_none() && each.address == address) {
            Some(index) => Ok(self.allocations.swap_remove(index)),
            None => refuse("INVALID_VALUE", "the memory is not pinned"),
        }
    }

    fn allocate(&mut self, device: Option<usize>, bytes: u64) -> Outcome<u64> {
        if bytes == 0 {
            return refuse("INVALID_VALUE", "an allocation of 0 bytes");
        }
        let fits = match device {
            Some(device) => bytes <= self.free_bytes(device) && !self.options.pinning.starves_gpu(self.pinned_bytes()),
            None => self.may_pin(bytes)?,
        };
        let Some(host) = (if fits { Machine::lock()?.allocate(bytes) } else { None }) else {
            return refuse("OUT_OF_MEMORY", "out of memory");
        };
        let address = host as u64 | device.map_or(0, |device| device as u64 + 1) << DEVICE_SHIFT;
        self.allocations.push(Allocation { device, address, bytes, is_registered: false, is_written: false });
        Ok(address)
    }

    /// The host's address of bytes that `device` must be able to reach.
    fn translate(&self, device: usize, address: u64, bytes: u64) -> Outcome<usize> {
        let holds = |each: &&Allocation| each.address <= address && address + bytes <= each.address + each.bytes;
        match self.allocations.iter().find(holds).map(|allocation| allocation.device) {
            None => refuse("ILLEGAL_ADDRESS", format!("{bytes} bytes at {address:#x} are in no allocation")),
            Some(Some(owner)) if owner != device => {
                refuse("ILLEGAL_ADDRESS", format!("device {device} touches {address:#x}, which is on device {owner}"))
            }
            Some(_) => Ok((address % (1 << DEVICE_SHIFT)) as usize),
        }
    }

    fn translate_parameters(&self, device: usize, mut parameters: KernelParameters) -> Outcome<KernelParameters> {
        parameters.fault =
            self.translate(device, parameters.fault, size_of::<strata_plan::abi::Fault>() as u64)? as u64;
        let arguments = parameters.addresses.iter_mut().zip(parameters.bounds);
        for (address, bound) in arguments.take(parameters.argument_count as usize) {
            *address = self.translate(device, *address, bound.fixed)? as u64;
        }
        Ok(parameters)
    }

    fn check_launch(&self, context: usize, config: &LaunchConfig) -> Outcome<Arc<Kernel>> {
        let Loaded { kernel, context: home, most_shared_bytes, .. } = &self.functions[config.function.raw()];
        if *home != context {
            return refuse("INVALID_HANDLE", format!("{} was loaded on device {home}, not {context}", kernel.name));
        }
        let grid =
            config.grid.iter().zip([i32::MAX as u32, 65_535, 65_535]).all(|(size, most)| (1..=most).contains(size));
        let block = config.threads.is_multiple_of(32) && (32..=kernel.most_threads.min(1024)).contains(&config.threads);
        if !grid || !block || config.dynamic_shared_bytes > *most_shared_bytes {
            return refuse("INVALID_VALUE", format!("{} cannot be launched as {config:?}", kernel.name));
        }
        Ok(kernel.clone())
    }

    /// A dependent launch runs up to its wait beside the kernel ahead. So at its first launch, every kernel runs that far
    /// without the memory that kernels write. `parameters` have the device's addresses, and `translated` the host's.
    fn check_prologue(
        &mut self,
        config: &LaunchConfig,
        parameters: &KernelParameters,
        mut translated: KernelParameters,
    ) -> Outcome<()> {
        let arguments = || parameters.addresses.iter().zip(parameters.bounds).take(parameters.argument_count as usize);
        for each in &mut self.allocations {
            let range = each.address..each.address + each.bytes;
            each.is_written |= arguments().any(|(address, bound)| bound.writable != 0 && range.contains(address));
            for (hidden, (address, _)) in translated.addresses.iter_mut().zip(arguments()) {
                if each.is_written && range.contains(address) {
                    *hidden = UNMAPPED;
                }
            }
        }
        let loaded = &mut self.functions[config.function.raw()];
        if std::mem::replace(&mut loaded.was_launched, true) {
            return Ok(());
        }
        // SAFETY: the launch was checked, and each address is in an allocation or faults, which the machine catches.
        unsafe { Machine::lock()?.launch(&loaded.kernel, config, &translated, Part::Prologue) }
    }

    /// Queues work, with the faults that the options ask for. A graph's launches count each time that it runs.
    fn issue(&mut self, stream: Stream, work: Work) {
        let (Work::Launch { kernel, parameters, .. }, None) = (work.clone(), &self.queues[stream.raw()].capture) else {
            return self.queues[stream.raw()].push(work);
        };
        let this_launch = Some((kernel.name.clone(), self.count_use(&kernel.name)));
        let queue = &mut self.queues[stream.raw()];
        queue.push(work);
        if self.options.crash == this_launch {
            queue.push(Work::Fail("CUDA_ERROR_ILLEGAL_ADDRESS (injected)".into()));
        }
        if self.options.pauses.iter().any(|pause| Some(pause) == this_launch.as_ref()) {
            queue.push(Work::Pause { until: kernel.name.clone() });
        }
        if self.options.hang == this_launch {
            queue.push(Work::Hang);
        }
        if let Some((name, argument)) = &self.options.corruption
            && *name == kernel.name
            && *argument < parameters.argument_count
        {
            queue.push(Work::Fill {
                address: parameters.addresses[*argument as usize] as usize,
                bytes: 4,
                value: 0x7f,
            });
        }
    }

    fn end_of(&self, stream: Stream) -> Outcome<Point> {
        if self.queues[stream.raw()].capture.is_some() {
            return refuse("STREAM_CAPTURE_UNSUPPORTED", "the stream is being captured");
        }
        Ok(Point { stream: stream.raw(), done: self.queues[stream.raw()].issued() })
    }
}

fn add<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

impl Driver for EmulatedDriver {
    fn version(&self) -> Result<u32> {
        self.call("cuDriverGetVersion", |state| Ok(state.options.version.unwrap_or(13_000)))
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.call("cuDeviceGet", |state| {
            Ok((1..).zip(&state.options.gpus).map(|(id, gpu)| DeviceInfo { uuid: [id; 16], ..gpu.clone() }).collect())
        })
    }

    fn context(&self, ordinal: u32) -> Result<Context> {
        self.call("cuDevicePrimaryCtxRetain", |state| match state.options.gpus.get(ordinal as usize) {
            Some(_) => Ok(handle(Context::from_raw, ordinal as usize)),
            None => refuse("INVALID_DEVICE", "invalid device ordinal"),
        })
    }

    fn make_current(&self, context: Context) -> Result<()> {
        self.call("cuCtxSetCurrent", |state| {
            state.current.insert(thread::current().id(), context.raw());
            Ok(())
        })
    }

    unsafe fn release_contexts(&self) -> Result<()> {
        self.call("cuDevicePrimaryCtxRelease", |state| {
            let (options, uses) = (state.options.clone(), std::mem::take(&mut state.uses));
            let released = std::mem::replace(state, State { options, uses, ..State::default() });
            for Allocation { address, bytes, .. } in released.allocations.iter().filter(|each| !each.is_registered) {
                // SAFETY: the machine made this allocation, and the caller has finished with it.
                unsafe { Machine::lock()?.free((address % (1 << DEVICE_SHIFT)) as usize, *bytes) };
            }
            Ok(())
        })
    }

    fn free_bytes(&self) -> Result<u64> {
        self.call("cuMemGetInfo", |state| Ok(state.free_bytes(state.context()?)))
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        self.call("cuMemAlloc", |state| state.allocate(Some(state.context()?), bytes))
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<Pinned> {
        self.call("cuMemHostAlloc", |state| {
            state.context()?;
            state.allocate(None, bytes).map(|address| Pinned { host: address as usize, device: address })
        })
    }

    unsafe fn pin(&self, host: usize, bytes: u64) -> Result<Pinned> {
        self.call("cuMemHostRegister", |state| {
            if !state.may_pin(bytes)? {
                return refuse("OUT_OF_MEMORY", "out of memory");
            }
            state.allocations.push(Allocation {
                device: None,
                address: host as u64,
                bytes,
                is_registered: true,
                is_written: false,
            });
            Ok(Pinned { host, device: host as u64 })
        })
    }

    unsafe fn unpin(&self, host: usize) -> Result<()> {
        self.call("cuMemHostUnregister", |state| state.take_pinned(host as u64).map(drop))
    }

    fn pinning_budget(&self, _ordinal: u32) -> Option<u64> {
        self.call("cuDeviceGetLuid", |state| Ok(state.options.pinning.budget_left(state.pinned_bytes()))).ok()?
    }

    unsafe fn free_pinned(&self, memory: Pinned) -> Result<()> {
        self.call("cuMemFreeHost", |state| {
            let bytes = state.take_pinned(memory.device)?.bytes;
            // SAFETY: the allocation was just found, and the caller has finished with it.
            unsafe { Machine::lock()?.free(memory.host, bytes) };
            Ok(())
        })
    }

    fn load_function(&self, image: &[u8], entry: &str) -> Result<Function> {
        self.call("cuModuleLoadData", |state| {
            let context = state.context()?;
            let Ok(image) = strata_plan::cubin::section(image, super::cubin::LIBRARY) else {
                return refuse("NO_BINARY_FOR_GPU", "the emulator runs only plans from stratac-emulated");
            };
            let kernel =
                Machine::lock()?.load(image, entry).or_else(|error| refuse("INVALID_IMAGE", format!("{error:?}")))?;
            let loaded = Loaded {
                kernel: Arc::new(kernel),
                context,
                most_shared_bytes: DEFAULT_SHARED_BYTES,
                was_launched: false,
            };
            Ok(handle(Function::from_raw, add(&mut state.functions, loaded)))
        })
    }

    fn set_attribute(&self, function: Function, attribute: FunctionAttribute) -> Result<()> {
        self.call("cuFuncSetAttribute", |state| {
            let loaded = &mut state.functions[function.raw()];
            let limit = state.options.gpus[loaded.context].shared_bytes_per_block;
            match attribute {
                FunctionAttribute::MaxDynamicSharedBytes(bytes) if bytes <= limit => loaded.most_shared_bytes = bytes,
                FunctionAttribute::SharedCarveoutPercent(..=100) => {}
                _ => return refuse("INVALID_VALUE", format!("{attribute:?} is out of range")),
            }
            Ok(())
        })
    }

    fn create_stream(&self) -> Result<Stream> {
        self.call("cuStreamCreate", |state| {
            let queue = Queue::new(state.context()?);
            Ok(handle(Stream::from_raw, add(&mut state.queues, queue)))
        })
    }

    unsafe fn launch(&self, stream: Stream, config: &LaunchConfig, parameters: &KernelParameters) -> Result<()> {
        self.call("cuLaunchKernelEx", |state| {
            let device = state.own_context(stream)?;
            let kernel = state.check_launch(device, config)?;
            // A GPU accepts a bad pointer, and faults only when the kernel runs.
            let work = match state.translate_parameters(device, *parameters) {
                Ok(translated) => {
                    state.check_prologue(config, parameters, translated)?;
                    Work::Launch { kernel, config: *config, parameters: Arc::new(translated) }
                }
                Err(cause) => Work::Fail(format!("{cause} in kernel {}", kernel.name)),
            };
            state.issue(stream, work);
            Ok(())
        })
    }

    unsafe fn copy(&self, stream: Stream, transfer: Transfer, bytes: u64) -> Result<()> {
        self.call("cuMemcpyAsync", |state| {
            let device = state.own_context(stream)?;
            let translate = |address| state.translate(device, address, bytes);
            let (from, to) = match transfer {
                Transfer::ToDevice { from, to } => (from, translate(to)?),
                Transfer::ToHost { from, to } => (translate(from)?, to),
                Transfer::OnDevice { from, to } => (translate(from)?, translate(to)?),
            };
            state.issue(stream, Work::Copy { from, to, bytes: bytes as usize });
            Ok(())
        })
    }

    unsafe fn zero(&self, stream: Stream, address: u64, bytes: u64) -> Result<()> {
        self.call("cuMemsetD8Async", |state| {
            let address = state.translate(state.own_context(stream)?, address, bytes)?;
            state.issue(stream, Work::Fill { address, bytes: bytes as usize, value: 0 });
            Ok(())
        })
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        self.call("cuStreamQuery", |state| {
            let end = state.end_of(stream)?;
            let others = (0..state.queues.len()).filter(|&other| state.options.one_queue && other != end.stream);
            let ahead: Vec<_> = others.map(|stream| Point { stream, done: state.queues[stream].issued() }).collect();
            let mut points = ahead.into_iter().chain([end]);
            let reached = points.try_fold(true, |moves, point| Ok(moves && run_until(&mut state.queues, point)?));
            reached.inspect_err(|cause: &String| state.failure = Some(cause.clone()))
        })
    }

    fn create_event(&self, _timed: bool) -> Result<Event> {
        self.call("cuEventCreate", |state| {
            let context = state.context()?;
            Ok(handle(Event::from_raw, add(&mut state.events, (context, None))))
        })
    }

    fn record(&self, stream: Stream, event: Event) -> Result<()> {
        self.call("cuEventRecord", |state| {
            if state.events[event.raw()].0 != state.queues[stream.raw()].context {
                return refuse("INVALID_HANDLE", "the event and the stream are on different devices");
            }
            state.events[event.raw()].1 = Some(state.end_of(stream)?);
            Ok(())
        })
    }

    fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        self.call("cuStreamWaitEvent", |state| {
            state.end_of(stream)?;
            if let Some(point) = state.events[event.raw()].1 {
                state.issue(stream, Work::Wait(point));
            }
            Ok(())
        })
    }

    /// The emulated clock ticks a microsecond for each piece of work.
    fn elapsed_milliseconds(&self, start: Event, end: Event) -> Result<f32> {
        self.call("cuEventElapsedTime", |state| match (state.events[start.raw()].1, state.events[end.raw()].1) {
            (Some(start), Some(end)) => Ok(end.done.saturating_sub(start.done) as f32 / 1000.0),
            _ => refuse("INVALID_HANDLE", "an event was never recorded"),
        })
    }

    fn begin_capture(&self, stream: Stream) -> Result<()> {
        self.call("cuStreamBeginCapture", |state| {
            state.end_of(stream)?;
            state.queues[stream.raw()].capture = Some(Vec::new());
            Ok(())
        })
    }

    fn end_capture(&self, stream: Stream) -> Result<Graph> {
        self.call("cuStreamEndCapture", |state| match state.queues[stream.raw()].capture.take() {
            Some(graph) => Ok(handle(Graph::from_raw, add(&mut state.graphs, Some(graph)))),
            None => refuse("ILLEGAL_STATE", "the stream is not being captured"),
        })
    }

    unsafe fn launch_graph(&self, stream: Stream, graph: Graph) -> Result<()> {
        self.call("cuGraphLaunch", |state| {
            state.own_context(stream)?;
            let Some(graph) = state.graphs[graph.raw()].clone() else {
                return refuse("INVALID_VALUE", "the graph is destroyed");
            };
            graph.into_iter().for_each(|work| state.issue(stream, work));
            Ok(())
        })
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        self.call("cuGraphExecDestroy", |state| match state.graphs[graph.raw()].take() {
            Some(_) => Ok(()),
            None => refuse("INVALID_VALUE", "the graph is destroyed"),
        })
    }
}

fn handle<T>(from_raw: unsafe fn(usize) -> T, index: usize) -> T {
    // SAFETY: the emulator's handles are indices, which it tests as it uses them.
    unsafe { from_raw(index) }
}
