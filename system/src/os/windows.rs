//! The calls for Windows.

#[path = "windows_stop.rs"]
pub mod stop;

use crate::cores::Core;
use crate::{Advice, Ram};
use memmap2::{Mmap, MmapMut};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::{ffi::OsStrExt, fs::FileExt};
use std::path::Path;
use std::ptr::null_mut;
use windows_sys::Win32::Storage::FileSystem::GetDiskFreeSpaceExW;
use windows_sys::Win32::System::Memory::{PrefetchVirtualMemory, WIN32_MEMORY_RANGE_ENTRY};
use windows_sys::Win32::System::SystemInformation::{
    GROUP_AFFINITY, GetSystemCpuSetInformation, GlobalMemoryStatusEx, MEMORYSTATUSEX, SYSTEM_CPU_SET_INFORMATION,
};
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetCurrentThread, GetThreadGroupAffinity, SetThreadAffinityMask,
};

pub const OS: strata_plan::Os = strata_plan::Os::Windows;
pub const CACHE_VARIABLE: &str = "LOCALAPPDATA";
pub const CACHE_IN_HOME: &str = r"AppData\Local";

pub fn ram() -> io::Result<Ram> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the record states its own length.
    check(unsafe { GlobalMemoryStatusEx(&mut status) } != 0)?;
    // Windows does not overcommit, so an allocation also fails once the commit limit is reached.
    Ok(Ram { total_bytes: status.ullTotalPhys, available_bytes: status.ullAvailPhys.min(status.ullAvailPageFile) })
}

/// What this user may still write to the volume that holds `folder`.
pub fn free_disk_bytes(folder: &Path) -> io::Result<u64> {
    let folder: Vec<u16> = folder.join("").as_os_str().encode_wide().chain([0]).collect();
    let mut free = 0;
    // SAFETY: the path ends in a zero, and the two totals are optional.
    check(unsafe { GetDiskFreeSpaceExW(folder.as_ptr(), &mut free, null_mut(), null_mut()) } != 0)?;
    Ok(free)
}

/// Fills `bytes` from `offset`. Many threads may read one file at once.
pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    repeat(bytes.len(), io::ErrorKind::UnexpectedEof, |done| file.seek_read(&mut bytes[done..], offset + done as u64))
}

/// Writes all of `bytes` at `offset`. Many threads may write one file at once.
pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    repeat(bytes.len(), io::ErrorKind::WriteZero, |done| file.seek_write(&bytes[done..], offset + done as u64))
}

fn repeat(total: usize, stalled: io::ErrorKind, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < total {
        match step(done) {
            Ok(0) => return Err(stalled.into()),
            Ok(count) => done += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Does nothing: Windows has no such hint, and gives up standby pages by itself.
pub fn drop_file_cache(_file: &File) {}

/// The cores that the calling thread may run on, within its processor group of at most 64 logical CPUs.
pub(crate) fn cores() -> Vec<Core> {
    let (mut allowed, mut records) = (GROUP_AFFINITY::default(), vec![SYSTEM_CPU_SET_INFORMATION::default(); 4096]);
    let (room, mut bytes) = (size_of_val(records.as_slice()) as u32, 0);
    // SAFETY: the handles of the calling thread and process are always valid, and `room` is that in `records`.
    let answered = unsafe {
        GetThreadGroupAffinity(GetCurrentThread(), &mut allowed) != 0
            && GetSystemCpuSetInformation(records.as_mut_ptr(), room, &mut bytes, GetCurrentProcess(), 0) != 0
    };
    records.truncate(if answered { bytes as usize / size_of::<SYSTEM_CPU_SET_INFORMATION>() } else { 0 });
    let mut cores = BTreeMap::new();
    for record in records.iter().take_while(|record| record.Size as usize == size_of_val(*record)) {
        // SAFETY: the union has no other member.
        let set = unsafe { record.Anonymous.CpuSet };
        let cpu = usize::from(set.LogicalProcessorIndex);
        if set.Group == allowed.Group && allowed.Mask & mask(&[cpu]) != 0 {
            let core = Core { cpus: Vec::new(), rank: set.EfficiencyClass.into() };
            cores.entry(set.CoreIndex).or_insert(core).cpus.push(cpu);
        }
    }
    cores.into_values().collect()
}

/// Keeps the calling thread on these logical CPUs.
pub fn pin_thread(cpus: &[usize]) -> io::Result<()> {
    // SAFETY: the handle of the calling thread is always valid.
    check(unsafe { SetThreadAffinityMask(GetCurrentThread(), mask(cpus)) } != 0)
}

fn mask(cpus: &[usize]) -> usize {
    cpus.iter().filter(|&&cpu| cpu < usize::BITS as usize).fold(0, |mask, cpu| mask | (1 << cpu))
}

/// Does nothing: large pages need a privilege that users lack by default.
pub fn prefer_huge_pages(_map: &MmapMut, _range: Range<usize>) {}

pub fn advise(map: &Mmap, advice: Advice, range: Range<usize>) {
    if advice == Advice::WillNeed {
        let bytes = &map[range];
        let entry =
            WIN32_MEMORY_RANGE_ENTRY { VirtualAddress: bytes.as_ptr().cast_mut().cast(), NumberOfBytes: bytes.len() };
        // SAFETY: the one entry lies within the mapping, and prefetching changes no byte.
        unsafe { PrefetchVirtualMemory(GetCurrentProcess(), 1, &entry, 0) };
    }
}

fn check(succeeded: bool) -> io::Result<()> {
    if succeeded { Ok(()) } else { Err(io::Error::last_os_error()) }
}
