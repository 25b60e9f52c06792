//! [`Driver`] on NVIDIA's driver, which is loaded at run time.

use super::*;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// cudarc panics at the first use of a symbol that the library lacks, so all are looked up at the start.
#[rustfmt::skip]
const SYMBOLS: &[&str] = &[
    "cuInit", "cuGetErrorName", "cuGetErrorString", "cuDriverGetVersion", "cuDeviceGetCount", "cuDeviceGet",
    "cuDeviceGetName", "cuDeviceGetUuid_v2", "cuDeviceGetAttribute", "cuDeviceTotalMem_v2", "cuDevicePrimaryCtxRetain",
    "cuCtxSetCurrent", "cuMemGetInfo_v2", "cuMemAlloc_v2", "cuMemHostAlloc", "cuMemHostGetDevicePointer_v2",
    "cuMemFreeHost", "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute", "cuStreamCreate",
    "cuLaunchKernelEx", "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2", "cuMemsetD8Async",
    "cuStreamQuery", "cuEventCreate", "cuEventRecord", "cuStreamWaitEvent", "cuEventElapsedTime",
    "cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuGraphInstantiateWithFlags", "cuGraphDestroy", "cuGraphUpload",
    "cuGraphLaunch", "cuGraphExecDestroy", "cuMemHostRegister_v2", "cuEventQuery",
    "cuMemHostUnregister", "cuDeviceGetLuid", "cuDevicePrimaryCtxRelease_v2",
];

macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: handles came from this driver, and results go to live locals of the types that it expects.
        // Memory that work on a stream touches is the concern of the trait's unsafe methods' callers.
        let status = unsafe { sys::$function($($argument),*) };
        check(stringify!($function), status)
    }};
}

fn check(call: &'static str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let describe = |lookup: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = null();
        // SAFETY: the driver leaves either null or a static C string.
        unsafe {
            lookup(status, &mut text);
            if text.is_null() { "unknown".into() } else { CStr::from_ptr(text).to_string_lossy() }
        }
    };
    let cause = format!("{} ({})", describe(sys::cuGetErrorName), describe(sys::cuGetErrorString));
    Err(DriverError { call: call.trim_end_matches("_v2"), cause })
}

struct Cuda;

/// What lasts until the contexts are released. Like them, it belongs to the process.
struct Retained {
    /// A device for each time that its context was retained.
    devices: Vec<sys::CUdevice>,
    images: Vec<Vec<u64>>,
}

fn retained() -> MutexGuard<'static, Retained> {
    static RETAINED: Mutex<Retained> = Mutex::new(Retained { devices: Vec::new(), images: Vec::new() });
    RETAINED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn open() -> Result<Arc<dyn Driver>> {
    let unusable = |cause| Err(DriverError { call: "loading NVIDIA's driver", cause });
    // SAFETY: the library's initialisers have no preconditions.
    let Some(library) = (unsafe { sys::is_culib_present().then(|| sys::culib()) }) else {
        return unusable("its library (libcuda.so.1 or nvcuda.dll) was not found".into());
    };
    // SAFETY: the symbols are only looked up here, not called.
    let missing = SYMBOLS.iter().find(|name| unsafe { library.get::<*const c_void>(name.as_bytes()) }.is_err());
    if let Some(name) = missing {
        return unusable(format!("it has no {name}, so it is older than CUDA 12"));
    }
    call!(cuInit(0))?;
    Ok(Arc::new(Cuda))
}

fn device(ordinal: c_int) -> Result<sys::CUdevice> {
    let mut device = 0;
    call!(cuDeviceGet(&mut device, ordinal))?;
    Ok(device)
}

fn describe(device: sys::CUdevice) -> Result<DeviceInfo> {
    let attribute = |attribute| {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as u32)
    };
    let (mut name, mut uuid, mut total_bytes) = ([0u8; 256], sys::CUuuid { bytes: [0; 16] }, 0);
    call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
    call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
    call!(cuDeviceTotalMem_v2(&mut total_bytes, device))?;
    Ok(DeviceInfo {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        uuid: bytemuck::cast(uuid.bytes),
        arch: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes_per_block: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        total_bytes: total_bytes as u64,
        integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
    })
}

fn pointer<T>(handle: usize) -> *mut T {
    handle as *mut T
}

impl Driver for Cuda {
    fn version(&self) -> Result<u32> {
        let mut version = 0;
        call!(cuDriverGetVersion(&mut version))?;
        Ok(version as u32)
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let mut count = 0;
        call!(cuDeviceGetCount(&mut count))?;
        (0..count).map(|ordinal| describe(device(ordinal)?)).collect()
    }

    fn context(&self, ordinal: u32) -> Result<Context> {
        let (device, mut context) = (device(ordinal as c_int)?, null_mut());
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        retained().devices.push(device);
        Ok(Context(context as usize))
    }

    unsafe fn release_contexts(&self) -> Result<()> {
        let mut retained = retained();
        // The driver resets a primary context when its last reference goes.
        while let Some(device) = retained.devices.pop() {
            call!(cuDevicePrimaryCtxRelease_v2(device))?;
        }
        retained.images.clear();
        Ok(())
    }

    fn make_current(&self, context: Context) -> Result<()> {
        call!(cuCtxSetCurrent(pointer(context.0)))
    }

    fn free_bytes(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok(free as u64)
    }

    fn allocate(&self, bytes: u64) -> Result<u64> {
        let mut address = 0;
        call!(cuMemAlloc_v2(&mut address, bytes as usize))?;
        Ok(address)
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<Pinned> {
        let (mut host, mut device) = (null_mut(), 0);
        call!(cuMemHostAlloc(
            &mut host,
            bytes as usize,
            sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP
        ))?;
        call!(cuMemHostGetDevicePointer_v2(&mut device, host, 0))?;
        Ok(Pinned { host: host as usize, device })
    }

    unsafe fn pin(&self, host: usize, bytes: u64) -> Result<Pinned> {
        let (flags, mut device) = (sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP, 0);
        call!(cuMemHostRegister_v2(pointer(host), bytes as usize, flags))?;
        call!(cuMemHostGetDevicePointer_v2(&mut device, pointer(host), 0))?;
        Ok(Pinned { host, device })
    }

    unsafe fn unpin(&self, host: usize) -> Result<()> {
        call!(cuMemHostUnregister(pointer(host)))
    }

    fn pinning_budget(&self, ordinal: u32) -> Option<u64> {
        let (device, mut luid, mut nodes) = (device(ordinal as c_int).ok()?, [0u8; 8], 0);
        // Only a device under WDDM has one.
        call!(cuDeviceGetLuid(luid.as_mut_ptr().cast(), &mut nodes, device)).ok()?;
        strata_system::gpu_shared_memory_left(luid)
    }

    unsafe fn free_pinned(&self, memory: Pinned) -> Result<()> {
        call!(cuMemFreeHost(pointer(memory.host)))
    }

    fn load_function(&self, image: &[u8], entry: &str) -> Result<Function> {
        let entry = CString::new(entry)
            .map_err(|error| DriverError { call: "cuModuleGetFunction", cause: error.to_string() })?;
        // The driver may read the ELF image's headers in place, and under lazy loading may come back to it.
        let mut aligned = vec![0u64; image.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut aligned)[..image.len()].copy_from_slice(image);
        let (mut module, mut function) = (null_mut(), null_mut());
        call!(cuModuleLoadData(&mut module, aligned.as_ptr().cast()))?;
        retained().images.push(aligned);
        // Under lazy loading, this is the call that puts the code on the device.
        call!(cuModuleGetFunction(&mut function, module, entry.as_ptr()))?;
        Ok(Function(function as usize))
    }

    fn set_attribute(&self, function: Function, attribute: FunctionAttribute) -> Result<()> {
        use sys::CUfunction_attribute as Name;
        let (name, value) = match attribute {
            FunctionAttribute::MaxDynamicSharedBytes(bytes) => {
                (Name::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes)
            }
            FunctionAttribute::SharedCarveoutPercent(percent) => {
                (Name::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, percent)
            }
        };
        call!(cuFuncSetAttribute(pointer(function.0), name, value as c_int))
    }

    fn create_stream(&self) -> Result<Stream> {
        let mut stream = null_mut();
        call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Stream(stream as usize))
    }

    unsafe fn launch(&self, stream: Stream, config: &LaunchConfig, parameters: &KernelParameters) -> Result<()> {
        let mut dependent = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        dependent.value.programmaticStreamSerializationAllowed = 1;
        let launch = sys::CUlaunchConfig {
            gridDimX: config.grid[0],
            gridDimY: config.grid[1],
            gridDimZ: config.grid[2],
            blockDimX: config.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: config.dynamic_shared_bytes,
            hStream: pointer(stream.0),
            attrs: &mut dependent,
            numAttrs: config.dependent.into(),
        };
        let mut arguments = [std::ptr::from_ref(parameters).cast_mut().cast::<c_void>()];
        call!(cuLaunchKernelEx(&launch, pointer(config.function.0), arguments.as_mut_ptr(), null_mut()))
    }

    unsafe fn copy(&self, stream: Stream, transfer: Transfer, bytes: u64) -> Result<()> {
        let (stream, bytes) = (pointer(stream.0), bytes as usize);
        match transfer {
            Transfer::ToDevice { from, to } => call!(cuMemcpyHtoDAsync_v2(to, pointer(from), bytes, stream)),
            Transfer::ToHost { from, to } => call!(cuMemcpyDtoHAsync_v2(pointer(to), from, bytes, stream)),
            Transfer::OnDevice { from, to } => call!(cuMemcpyDtoDAsync_v2(to, from, bytes, stream)),
        }
    }

    unsafe fn zero(&self, stream: Stream, address: u64, bytes: u64) -> Result<()> {
        call!(cuMemsetD8Async(address, 0, bytes as usize, pointer(stream.0)))
    }

    fn is_idle(&self, stream: Stream) -> Result<bool> {
        // SAFETY: the stream came from this driver.
        match unsafe { sys::cuStreamQuery(pointer(stream.0)) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuStreamQuery", status).map(|()| true),
        }
    }

    fn create_event(&self, timed: bool) -> Result<Event> {
        use sys::CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
        let mut event = null_mut();
        call!(cuEventCreate(&mut event, if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING } as u32))?;
        Ok(Event(event as usize))
    }

    fn record(&self, stream: Stream, event: Event) -> Result<()> {
        call!(cuEventRecord(pointer(event.0), pointer(stream.0)))
    }

    fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        // Windows holds work back until the driver is asked about it, and nobody may ask the stream that records this.
        // SAFETY: the event came from this driver.
        match unsafe { sys::cuEventQuery(pointer(event.0)) } {
            CUresult::CUDA_ERROR_NOT_READY => {}
            status => check("cuEventQuery", status)?,
        }
        call!(cuStreamWaitEvent(pointer(stream.0), pointer(event.0), 0))
    }

    fn elapsed_milliseconds(&self, start: Event, end: Event) -> Result<f32> {
        let mut milliseconds = 0.0;
        call!(cuEventElapsedTime(&mut milliseconds, pointer(start.0), pointer(end.0)))?;
        Ok(milliseconds)
    }

    fn begin_capture(&self, stream: Stream) -> Result<()> {
        call!(cuStreamBeginCapture_v2(pointer(stream.0), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    }

    fn end_capture(&self, stream: Stream) -> Result<Graph> {
        let (mut template, mut graph) = (null_mut(), null_mut());
        call!(cuStreamEndCapture(pointer(stream.0), &mut template))?;
        call!(cuGraphInstantiateWithFlags(&mut graph, template, 0))?;
        call!(cuGraphDestroy(template))?;
        call!(cuGraphUpload(graph, pointer(stream.0)))?;
        Ok(Graph(graph as usize))
    }

    unsafe fn launch_graph(&self, stream: Stream, graph: Graph) -> Result<()> {
        call!(cuGraphLaunch(pointer(graph.0), pointer(stream.0)))
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        call!(cuGraphExecDestroy(pointer(graph.0)))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_function_that_is_called_is_looked_up_first() {
        let words = include_str!("cuda.rs").split(|c: char| !c.is_alphanumeric() && c != '_');
        let is_function =
            |word: &&str| word.strip_prefix("cu").is_some_and(|rest| rest.starts_with(char::is_uppercase));
        for name in words.filter(is_function) {
            assert!(super::SYMBOLS.contains(&name), "{name}");
        }
    }
}
