//! The calls for Linux.

#[path = "linux_bus_error.rs"]
mod bus_error;
#[path = "linux_ram.rs"]
mod linux_ram;
#[path = "linux_stop.rs"]
pub mod stop;

pub use bus_error::MappingGuard;

use crate::Ram;
use crate::cores::Core;
use crate::memory::HUGE_PAGE_BYTES;
use memmap2::{Mmap, MmapMut};
use std::collections::HashMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::{ffi::OsStrExt, fs::FileExt, fs::MetadataExt};
use std::path::Path;

pub const OS: strata_plan::Os = strata_plan::Os::Linux;
pub const CACHE_VARIABLE: &str = "XDG_CACHE_HOME";
pub const CACHE_IN_HOME: &str = ".cache";

pub fn ram() -> io::Result<Ram> {
    linux_ram::read(Path::new("/"))
}

/// `None`: Linux promises more memory than it has.
pub fn available_commit_bytes() -> Option<u64> {
    None
}

/// `None`: only Windows has such a budget.
pub fn gpu_shared_memory_left(_luid: [u8; 8]) -> Option<u64> {
    None
}

/// Does nothing: Linux does not slow a process for being in the background.
pub fn stay_at_full_speed() {}

pub fn file_identity(metadata: &fs::Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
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
    drop_cached_range(file, 0, 0);
}

/// The same for some bytes, or with a `length` of 0 for all from `offset` on.
pub fn drop_cached_range(file: &File, offset: u64, length: u64) {
    // SAFETY: the descriptor is open, and the call touches no memory.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), offset as i64, length as i64, libc::POSIX_FADV_DONTNEED) };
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
    // Asking for more than are free makes each page fault compact memory, which can take minutes in all.
    let lists = fs::read_to_string("/proc/buddyinfo").unwrap_or_default();
    // SAFETY: the call has no preconditions.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    if free_in_huge_blocks(&lists, page_bytes) >= range.len() {
        // Refused by kernels built without them, which costs only speed.
        let _ = map.advise_range(memmap2::Advice::HugePage, range.start, range.len());
    }
}

/// Each line names a node and a zone in four words, and then counts its free blocks of 1, 2, 4 and more pages.
fn free_in_huge_blocks(buddyinfo: &str, page_bytes: usize) -> usize {
    let blocks = buddyinfo.lines().flat_map(|line| line.split_whitespace().skip(4).enumerate());
    let sizes = blocks.filter_map(|(order, count)| Some((page_bytes << order, count.parse::<usize>().ok()?)));
    sizes.filter(|&(bytes, _)| bytes >= HUGE_PAGE_BYTES).map(|(bytes, count)| bytes * count).sum()
}

/// Past `RLIMIT_MEMLOCK`, which is usually 8 MiB, it is refused.
pub fn lock(bytes: &[u8]) {
    // SAFETY: the range is mapped, and locking changes no byte. Pages are locked as they are first touched.
    unsafe { libc::mlock2(bytes.as_ptr().cast(), bytes.len(), libc::MLOCK_ONFAULT) };
}

pub fn expect_random_reads(map: &Mmap, range: Range<usize>) {
    let _ = map.advise_range(memmap2::Advice::Random, range.start, range.len());
}

/// The page faults of this thread that had to read from a disk.
pub fn disk_waits() -> Option<u64> {
    let mut usage = std::mem::MaybeUninit::uninit();
    // SAFETY: the call fills the record if it succeeds.
    unsafe {
        (libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr()) == 0).then(|| usage.assume_init().ru_majflt as u64)
    }
}

pub fn will_need(addresses: impl Iterator<Item = Range<usize>>) {
    // SAFETY: the call takes no pointer.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    for range in addresses {
        let start = range.start / page_bytes * page_bytes;
        // SAFETY: this advice changes no byte, and the kernel refuses addresses that are not mapped.
        unsafe { libc::madvise(start as *mut libc::c_void, range.end - start, libc::MADV_WILLNEED) };
    }
}

/// Never: terminals bracket a paste, so its keys are not read one by one.
pub fn is_pasting() -> bool {
    false
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Has the calling thread give way to the others. It cannot be undone.
pub fn lower_thread_priority() {
    // SAFETY: the call takes no pointer. On Linux, niceness belongs to a thread.
    unsafe { libc::nice(10) };
}

/// Has large blocks go back to the system as soon as they are freed. Left alone, glibc comes to keep those of up to
/// 32 MiB, in a heap for each thread.
pub fn map_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, and glibc locks what it changes.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10)
    };
}

/// Gives the pages of small blocks that have been freed back to the system.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: as above.
    unsafe {
        libc::malloc_trim(0)
    };
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_free_blocks_of_a_huge_page_or_more_count() {
        let lists = "Node 0, zone    DMA32      9      9      9      9      9      9      9      9      9      1      0\n\
                     Node 0, zone   Normal  90000      9      9      9      9      9      9      9      9      2      5\n";
        assert_eq!(super::free_in_huge_blocks(lists, 4096), (3 * 2 + 5 * 4) << 20);
    }
}
