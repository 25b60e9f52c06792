//! Every call to the operating system, for Linux and Windows.
//!
//! This crate's Rust interface is internal to the workspace and unstable.

#![deny(unsafe_code)]

mod cores;
mod disk;
#[allow(unsafe_code, reason = "maps files")]
mod memory;
#[allow(unsafe_code, reason = "calls the OS")]
#[cfg_attr(target_os = "linux", path = "os/linux.rs")]
#[cfg_attr(windows, path = "os/windows.rs")]
mod os;
mod stop;
mod watched;
mod wsl;

pub use cores::{cpu_shares, physical_cores};
pub use disk::{allocated_bytes, same_disk};
pub use memory::{Mapping, Pages, read_scattered, reads_wait_for_disk, will_need};
pub use os::{OS, available_commit_bytes, drop_cached_range, drop_file_cache, free_disk_bytes, gpu_shared_memory_left};
pub use os::{is_pasting, pin_thread, ram, read_at, stay_at_full_speed, write_at};
pub use os::{lower_thread_priority, map_large_blocks, trim_heap};
pub use stop::{clean_up_on_stop, handle_interrupts, handle_stop_requests};
pub use watched::{Change, WatchedFile};
pub use wsl::driver_os;

use std::path::PathBuf;
use strata_plan::Cpu;

/// Host memory as this process may use it: under the tightest cgroup limit, with file cache counted as free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ram {
    pub total_bytes: u64,
    pub available_bytes: u64,
}

/// The highest level that this CPU meets.
#[cfg(target_arch = "x86_64")]
pub fn cpu_level() -> Cpu {
    macro_rules! has {
        ($($feature:tt),+) => { $(std::arch::is_x86_feature_detected!($feature))&&+ };
    }
    if !has!("avx2", "fma", "f16c", "bmi1", "bmi2") {
        Cpu::X86_64
    } else if has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl") {
        Cpu::X86_64V4
    } else {
        Cpu::X86_64V3
    }
}

/// The highest level that this CPU meets.
#[cfg(target_arch = "aarch64")]
pub fn cpu_level() -> Cpu {
    Cpu::Aarch64
}

pub fn home_folder() -> Option<PathBuf> {
    std::env::home_dir().filter(|home| home.is_absolute())
}

/// Where this project keeps what it can make again. It may not exist yet.
pub fn cache_folder() -> Option<PathBuf> {
    let named = std::env::var_os(os::CACHE_VARIABLE).map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(named.or_else(|| Some(home_folder()?.join(os::CACHE_IN_HOME)))?.join("strata"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_machine_has_memory_and_disk() {
        let ram = ram().unwrap();
        assert!(0 < ram.available_bytes && ram.available_bytes <= ram.total_bytes, "{ram:?}");
        assert!(free_disk_bytes(&std::env::temp_dir()).unwrap() > 0);
        assert!(free_disk_bytes("/no/such/folder".as_ref()).is_err());
    }

    #[test]
    fn positioned_reads_see_positioned_writes_and_stop_at_the_end() {
        let file = tempfile::tempfile().unwrap();
        write_at(&file, b"plan", 5).unwrap();
        let mut bytes = [1; 6];
        read_at(&file, &mut bytes, 3).unwrap();
        assert_eq!(&bytes, b"\0\0plan");
        assert_eq!(read_at(&file, &mut bytes, 4).unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
    }
}
