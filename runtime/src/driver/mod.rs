//! The few CUDA driver calls that the runtime makes, as a trait, so that tests can put an emulator behind them.
//!
//! The rules are CUDA's. Calls act on the calling thread's current context. Work given to a stream is asynchronous,
//! and its errors surface in a later call. Only staging memory and graphs are freed one by one: the rest ends with its
//! context, or with the process.

mod cuda;

pub use cuda::open as open_cuda;

use std::sync::Arc;
use strata_plan::abi::KernelParameters;

pub type Result<T> = std::result::Result<T, DriverError>;

/// Loads and initialises a driver. It is called only for a plan with a GPU.
pub type OpenDriver = fn() -> Result<Arc<dyn Driver>>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{call} failed: {cause}")]
pub struct DriverError {
    /// `cuMemAlloc`.
    pub call: &'static str,
    /// `CUDA_ERROR_OUT_OF_MEMORY (out of memory)`.
    pub cause: String,
}

impl From<DriverError> for crate::Error {
    fn from(error: DriverError) -> Self {
        Self::Fault(error.to_string())
    }
}

/// `12.9` for [`Driver::version`]'s 12090.
pub(crate) fn release(version: u32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    pub name: String,
    pub uuid: [u8; 16],
    /// Compute capability, 86 for `sm_86`.
    pub arch: u32,
    pub multiprocessors: u32,
    /// The most that one block may opt in to.
    pub shared_bytes_per_block: u32,
    pub total_bytes: u64,
    /// Shares the host's memory.
    pub integrated: bool,
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident),*) => { $(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(usize);

        impl $name {
            /// # Safety
            /// The driver that is given the handle must have made `raw` for such a thing.
            pub unsafe fn from_raw(raw: usize) -> Self {
                Self(raw)
            }

            pub fn raw(self) -> usize {
                self.0
            }
        }
    )* };
}

handles!(Context, Stream, Event, Function, /** An instantiated graph. */ Graph);

/// Page-locked memory, by its address on the host and on every GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pinned {
    pub host: usize,
    pub device: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FunctionAttribute {
    /// Lets launches ask for this much dynamic shared memory, which beyond 48 KiB they otherwise may not.
    MaxDynamicSharedBytes(u32),
    /// The share of the L1 cache that the kernel would like as shared memory.
    SharedCarveoutPercent(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig {
    pub function: Function,
    pub grid: [u32; 3],
    pub threads: u32,
    pub dynamic_shared_bytes: u32,
    /// Programmatic stream serialization.
    pub dependent: bool,
}

/// One copy's two ends. Host ends are host addresses, of pinned or ordinary memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    ToDevice { from: usize, to: u64 },
    ToHost { from: u64, to: usize },
    OnDevice { from: u64, to: u64 },
}

pub trait Driver: Send + Sync {
    /// The newest CUDA that the driver supports, 12090 for 12.9.
    fn version(&self) -> Result<u32>;
    /// In the order of their ordinals.
    fn devices(&self) -> Result<Vec<DeviceInfo>>;
    /// The device's primary context, the same at every call. It does not become current.
    fn context(&self, ordinal: u32) -> Result<Context>;
    fn make_current(&self, context: Context) -> Result<()>;
    /// Ends every context of the process, which frees all that was allocated, pinned or loaded in it.
    ///
    /// # Safety
    /// No GPU may be at work, and nothing that came from those contexts may be used afterwards.
    unsafe fn release_contexts(&self) -> Result<()>;

    fn free_bytes(&self) -> Result<u64>;
    /// Uninitialised device memory, aligned to 256 bytes.
    fn allocate(&self, bytes: u64) -> Result<u64>;
    /// Uninitialised, aligned to 256 bytes, and mapped into every context.
    fn allocate_pinned(&self, bytes: u64) -> Result<Pinned>;
    /// Page-locks ordinary memory, and maps it into every context.
    ///
    /// # Safety
    /// The memory must stay allocated for as long as any GPU is given work.
    unsafe fn pin(&self, host: usize, bytes: u64) -> Result<Pinned>;
    /// Undoes [`Self::pin`].
    ///
    /// # Safety
    /// No GPU may use the memory any more.
    unsafe fn unpin(&self, host: usize) -> Result<()>;
    /// How much more the OS would let this device address of the host's memory, where it has such a budget.
    fn pinning_budget(&self, ordinal: u32) -> Option<u64>;
    /// # Safety
    /// Nothing may use the memory any more.
    unsafe fn free_pinned(&self, memory: Pinned) -> Result<()>;

    /// Loads a cubin at once, not at its first launch, and finds its entry point.
    fn load_function(&self, image: &[u8], entry: &str) -> Result<Function>;
    fn set_attribute(&self, function: Function, attribute: FunctionAttribute) -> Result<()>;

    /// A stream that synchronises with no other.
    fn create_stream(&self) -> Result<Stream>;
    /// # Safety
    /// The kernel reads and writes whatever the parameters point to, until the stream has run it.
    unsafe fn launch(&self, stream: Stream, config: &LaunchConfig, parameters: &KernelParameters) -> Result<()>;
    /// # Safety
    /// Both ends must be valid for `bytes`, and otherwise untouched, until the stream has run the copy.
    unsafe fn copy(&self, stream: Stream, transfer: Transfer, bytes: u64) -> Result<()>;
    /// Zeroes device memory.
    ///
    /// # Safety
    /// As for the target of a copy.
    unsafe fn zero(&self, stream: Stream, address: u64, bytes: u64) -> Result<()>;
    /// Whether the stream has finished all its work. Never blocks.
    fn is_idle(&self, stream: Stream) -> Result<bool>;

    fn create_event(&self, timed: bool) -> Result<Event>;
    fn record(&self, stream: Stream, event: Event) -> Result<()>;
    /// Holds the stream's later work back until the event's latest recording is reached.
    fn wait(&self, stream: Stream, event: Event) -> Result<()>;
    /// Between two timed events, both reached.
    fn elapsed_milliseconds(&self, start: Event, end: Event) -> Result<f32>;

    /// Until [`Self::end_capture`], the stream's launches and copies are noted, with their parameters, and not run.
    fn begin_capture(&self, stream: Stream) -> Result<()>;
    /// Also instantiates and uploads the graph.
    fn end_capture(&self, stream: Stream) -> Result<Graph>;
    /// # Safety
    /// As for each launch and copy in the graph.
    unsafe fn launch_graph(&self, stream: Stream, graph: Graph) -> Result<()>;
    /// # Safety
    /// The graph may not be used again.
    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()>;
}
