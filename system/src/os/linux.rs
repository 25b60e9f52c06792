//! The calls for Linux.

#[path = "linux_ram.rs"]
mod linux_ram;
#[path = "linux_stop.rs"]
pub mod stop;

use crate::cores::Core;
use crate::{Advice, Ram};
use memmap2::{Mmap, MmapMut};
use std::collections::HashMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::{ffi::OsStrExt, fs::FileExt};
use std::path::Path;

pub const OS: strata_plan::Os = strata_plan::Os::Linux;
pub const CACHE_VARIABLE: &str = "XDG_CACHE_HOME";
pub const CACHE_IN_HOME: &str = ".cache";

pub fn ram() -> io::Result<Ram> {
    linux_ram::read(Path::new("/"))
}

/// What an ordinary user may still write to the file system that holds `folder`.
pub fn free_disk_bytes(folder: &Path) -> io::Result<u64> {
    let folder = CString::new(folder.as_os_str().as_bytes())?;
    let mut status = MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: the path ends in a zero and `status` has room for the answer.
    check(unsafe { libc::statvfs(folder.as_ptr(), status.as_mut_ptr()) })?;
    // SAFETY: the call succeeded, so it filled `status`.
    let status = unsafe { status.assume_init() };
    Ok(status.f_bavail.saturating_mul(status.f_frsize))
}

/// Fills `bytes` from `offset`. Many threads may read one file at once.
pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

/// Writes all of `bytes` at `offset`. Many threads may write one file at once.
pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Hints that the file's cached pages may go.
pub fn drop_file_cache(file: &File) {
    // SAFETY: the descriptor is open, and the call touches no memory.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
}

/// The cores that the calling thread may run on.
pub(crate) fn cores() -> Vec<Core> {
    // SAFETY: all zeros is the empty set.
    let mut allowed: libc::cpu_set_t = unsafe { zeroed() };
    // SAFETY: the size is the set's own.
    if unsafe { libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed) } != 0 {
        return Vec::new();
    }
    let (mut cores, mut places) = (Vec::<Core>::new(), HashMap::new());
    // SAFETY: the index is below the set's size.
    for cpu in (0..libc::CPU_SETSIZE as usize).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &allowed) }) {
        let read = |file: &str| fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{file}")).ok();
        let siblings = read("topology/thread_siblings_list").unwrap_or_else(|| cpu.to_string());
        let place = *places.entry(siblings).or_insert_with(|| {
            // Some hybrid x86 CPUs state one capacity for all cores, but their clocks tell the kinds apart.
            let number = |file| read(file).and_then(|text| text.trim().parse().ok()).unwrap_or(1u32);
            let rank = number("cpu_capacity").saturating_mul(number("cpufreq/cpuinfo_max_freq").div_ceil(1000));
            cores.push(Core { cpus: Vec::new(), rank });
            cores.len() - 1
        });
        cores[place].cpus.push(cpu);
    }
    cores
}

/// Keeps the calling thread, and the threads that it starts, on these logical CPUs.
pub fn pin_thread(cpus: &[usize]) -> io::Result<()> {
    // SAFETY: all zeros is the empty set, each index is below its size, and the size passed is the set's own.
    check(unsafe {
        let mut set: libc::cpu_set_t = zeroed();
        cpus.iter().filter(|&&cpu| cpu < libc::CPU_SETSIZE as usize).for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set)
    })
}

pub fn prefer_huge_pages(map: &MmapMut, range: Range<usize>) {
    // Refused by kernels built without them, which costs only speed.
    let _ = map.advise_range(memmap2::Advice::HugePage, range.start, range.len());
}

pub fn advise(map: &Mmap, advice: Advice, range: Range<usize>) {
    let advice = match advice {
        Advice::Random => memmap2::Advice::Random,
        Advice::WillNeed => memmap2::Advice::WillNeed,
    };
    let _ = map.advise_range(advice, range.start, range.len());
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
