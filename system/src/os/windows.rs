#[path = "windows_stop.rs"]
pub mod stop;

use crate::{Advice, Ram};
use memmap2::{Mmap, MmapMut};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::{ffi::OsStrExt, fs::FileExt};
use std::path::Path;
use std::ptr::null_mut;
use windows_sys::Win32::Storage::FileSystem::GetDiskFreeSpaceExW;
use windows_sys::Win32::System::Memory::{PrefetchVirtualMemory, WIN32_MEMORY_RANGE_ENTRY};
use windows_sys::Win32::System::SystemInformation::{
    GetLogicalProcessorInformation, GlobalMemoryStatusEx, MEMORYSTATUSEX, RelationProcessorCore,
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetCurrentThread, SetThreadAffinityMask};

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
pub fn drop_file_cache(_file: &File, _range: Range<u64>) {}

/// The cores of this thread's processor group, which has at most 64 logical CPUs.
pub fn physical_cores() -> Vec<usize> {
    let mut records = vec![SYSTEM_LOGICAL_PROCESSOR_INFORMATION::default(); 1024];
    let mut bytes = size_of_val(records.as_slice()) as u32;
    // SAFETY: `bytes` is the room in `records`.
    if unsafe { GetLogicalProcessorInformation(records.as_mut_ptr(), &mut bytes) } == 0 {
        return Vec::new();
    }
    records.truncate(bytes as usize / size_of::<SYSTEM_LOGICAL_PROCESSOR_INFORMATION>());
    let cores = records.iter().filter(|record| record.Relationship == RelationProcessorCore);
    cores.map(|core| core.ProcessorMask.trailing_zeros() as usize).collect()
}

/// Keeps the calling thread on one logical CPU.
pub fn pin_thread(cpu: usize) -> io::Result<()> {
    if cpu >= usize::BITS as usize {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: the handle of the calling thread is always valid.
    check(unsafe { SetThreadAffinityMask(GetCurrentThread(), 1 << cpu) } != 0)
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
