//! This machine's GPUs, from the driver, which is loaded at run time. No context is made, so no GPU memory is taken.

use super::catalogue::Card;
use libloading::Library;
use std::ffi::{CStr, c_int, c_uint};
use std::sync::OnceLock;
use strata_command::units::{GIB, MIB};

const STUB_LIBRARY: c_int = 34;
const NO_DEVICE: c_int = 100;

/// Values of `CUdevice_attribute`.
#[repr(C)]
enum Attribute {
    Multiprocessors = 16,
    Watchdog = 17,
    Integrated = 18,
    MemoryKilohertz = 36,
    MemoryBusBits = 37,
    Major = 75,
    Minor = 76,
}

/// Empty without a driver or a GPU. A driver that is there but broken is an error, and no reason to use the CPU.
pub fn local_cards() -> Result<&'static [Card], &'static str> {
    static CARDS: OnceLock<Result<Vec<Card>, String>> = OnceLock::new();
    CARDS.get_or_init(ask_driver).as_deref().map_err(String::as_str)
}

fn ask_driver() -> Result<Vec<Card>, String> {
    // SAFETY: the driver's initialisers ask nothing of the process.
    let Ok(driver) = (unsafe { Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }) }) else {
        return Ok(Vec::new());
    };
    // The driver starts threads, so it must never be unloaded.
    let driver = Box::leak(Box::new(driver));
    macro_rules! call {
        ($name:literal, $($argument:expr => $kind:ty),+) => {
            // SAFETY: each use gives the function's signature in cuda.h, and pointers to values that outlive the call.
            unsafe { driver.get::<unsafe extern "system" fn($($kind),+) -> c_int>($name).map(|call| call($($argument),+)) }
                .map_err(|_| format!("the NVIDIA driver has no {}", $name))
        };
    }
    let check = |status| if status == 0 { Ok(()) } else { Err(format!("the NVIDIA driver gave CUDA error {status}")) };
    match call!("cuInit", 0 => c_uint)? {
        NO_DEVICE | STUB_LIBRARY => return Ok(Vec::new()),
        status => check(status)?,
    }
    let mut count = 0;
    check(call!("cuDeviceGetCount", &raw mut count => *mut c_int)?)?;
    let card = |index| {
        let (mut device, mut name, mut total) = (0, [0u8; 256], 0);
        check(call!("cuDeviceGet", &raw mut device => *mut c_int, index => c_int)?)?;
        check(call!("cuDeviceGetName", name.as_mut_ptr() => *mut u8, 255 => c_int, device => c_int)?)?;
        check(call!("cuDeviceTotalMem_v2", &raw mut total => *mut usize, device => c_int)?)?;
        let attribute = |which| {
            let mut value = 0;
            check(call!("cuDeviceGetAttribute", &raw mut value => *mut u32, which => Attribute, device => c_int)?)
                .map(|()| value)
        };
        let bits_per_millisecond = [Attribute::MemoryKilohertz, Attribute::MemoryBusBits]
            .map(|which| u64::from(attribute(which).unwrap_or(0)));
        Ok(Card {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            aliases: Vec::new(),
            arch: attribute(Attribute::Major)? * 10 + attribute(Attribute::Minor)?,
            nominal_gb: (total as u64).div_ceil(GIB),
            linux_mib: total as u64 / MIB,
            windows_mib: None,
            multiprocessors: attribute(Attribute::Multiprocessors)?,
            // Two transfers a clock.
            gigabytes_per_second: (bits_per_millisecond.iter().product::<u64>() / 4_000_000) as u32,
            display: attribute(Attribute::Watchdog)? != 0,
            unified: attribute(Attribute::Integrated)? != 0,
            estimated: false,
            minor: false,
        })
    };
    (0..count).map(card).collect()
}
