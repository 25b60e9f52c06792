//! The binding to `tests/emulator/machine.cpp` and to compiled kernels.

use libloading::Library;
use std::error::Error;
use std::ffi::{CStr, c_char};
use std::io::Write;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use strata_plan::abi::KernelParameters;
use strata_run::driver::LaunchConfig;

type Entry = unsafe extern "C" fn(*const KernelParameters);

#[repr(C)]
struct Launch {
    kernel: Entry,
    parameters: *const KernelParameters,
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
    dependent: u32,
    prologue_only: u32,
}

/// How much of a kernel a launch runs.
#[derive(PartialEq)]
pub enum Part {
    Whole,
    /// Each thread ends at its wait for the kernels ahead.
    Prologue,
}

pub struct Kernel {
    pub name: String,
    pub most_threads: u32,
    entry: Entry,
    _library: Library,
    /// The loader knows a library by its path and inode, so these must not be reused while it is loaded.
    _file: std::fs::File,
}

pub struct Machine {
    allocate: unsafe extern "C" fn(u64) -> *mut u8,
    free: unsafe extern "C" fn(*mut u8, u64),
    launch: unsafe extern "C" fn(*const Launch) -> *const c_char,
    _library: Library,
}

impl Machine {
    /// The library keeps its state in globals, so a process has one, which one thread uses at a time.
    pub fn lock() -> Result<MutexGuard<'static, Self>, String> {
        static MACHINE: LazyLock<Result<Mutex<Machine>, String>> =
            LazyLock::new(|| Machine::open().map(Mutex::new).map_err(|error| error.to_string()));
        Ok(MACHINE.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn open() -> Result<Self, Box<dyn Error>> {
        // SAFETY: the library is built from this crate's own sources, which export these names with these types.
        unsafe {
            let library = Library::new(super::assembler::library()?)?;
            Ok(Self {
                allocate: *library.get("emulator_allocate")?,
                free: *library.get("emulator_free")?,
                launch: *library.get("emulator_launch")?,
                _library: library,
            })
        }
    }

    pub fn load(&self, image: &[u8], name: &str) -> Result<Kernel, Box<dyn Error>> {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(image)?;
        // SAFETY: a plan is trusted code, and the `KERNEL` macro exports both names with these types.
        let (entry, most_threads, library) = unsafe {
            let library = Library::new(file.path())?;
            (*library.get(name)?, **library.get::<*const u32>("emulator_most_threads")?, library)
        };
        Ok(Kernel { name: name.into(), most_threads, entry, _library: library, _file: file.into_file() })
    }

    /// Poisoned memory that ends at a guard.
    pub fn allocate(&self, bytes: u64) -> Option<usize> {
        // SAFETY: the function takes any size.
        Some(unsafe { (self.allocate)(bytes) } as usize).filter(|&address| address != 0)
    }

    /// # Safety
    /// Both numbers are those of an allocation that nothing uses any more.
    pub unsafe fn free(&self, address: usize, bytes: u64) {
        // SAFETY: as the caller promises.
        unsafe { (self.free)(address as *mut u8, bytes) }
    }

    /// # Safety
    /// The parameters hold host addresses that the kernel may use, and the block has 1 to 32 whole warps and at most
    /// 256 KiB of shared memory.
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        config: &LaunchConfig,
        parameters: &KernelParameters,
        part: Part,
    ) -> Result<(), String> {
        let &LaunchConfig { grid, threads, dynamic_shared_bytes: shared_bytes, dependent, .. } = config;
        let (dependent, prologue_only) = (dependent.into(), (part == Part::Prologue).into());
        let launch = Launch { kernel: kernel.entry, parameters, grid, threads, shared_bytes, dependent, prologue_only };
        // SAFETY: as the caller promises. The result is null, or a string that lasts until the next launch.
        let failure = unsafe { (self.launch)(&launch).as_ref().map(|text| CStr::from_ptr(text)) };
        failure.map_or(Ok(()), |text| Err(format!("{} in kernel {}", text.to_string_lossy(), kernel.name)))
    }
}
