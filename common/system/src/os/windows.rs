//! The calls for Windows.

#[path = "windows_console.rs"]
mod console;
#[path = "windows_stop.rs"]
pub mod stop;

pub use console::is_pasting;

use crate::Ram;
use crate::cores::Core;
use memmap2::{Mmap, MmapMut};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::{ffi::OsStrExt, fs::FileExt, fs::MetadataExt};
use std::path::Path;
use std::ptr::null_mut;
use windows_sys::Wdk::Graphics::Direct3D::{
    D3DKMT_CLOSEADAPTER, D3DKMT_MEMORY_SEGMENT_GROUP_NON_LOCAL, D3DKMT_OPENADAPTERFROMLUID,
    D3DKMT_QUERYVIDEOMEMORYINFO, D3DKMTCloseAdapter, D3DKMTOpenAdapterFromLuid, D3DKMTQueryVideoMemoryInfo,
};
use windows_sys::Win32::Foundation::LUID;
use windows_sys::Win32::Storage::FileSystem::GetDiskFreeSpaceExW;
use windows_sys::Win32::System::Memory::{PrefetchVirtualMemory, VirtualLock, WIN32_MEMORY_RANGE_ENTRY};
use windows_sys::Win32::System::SystemInformation::{
    GROUP_AFFINITY, GetSystemCpuSetInformation, GlobalMemoryStatusEx, MEMORYSTATUSEX, SYSTEM_CPU_SET_INFORMATION,
};
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetCurrentThread, GetProcessWorkingSetSize, GetThreadGroupAffinity,
    PROCESS_POWER_THROTTLING_CURRENT_VERSION, PROCESS_POWER_THROTTLING_EXECUTION_SPEED, PROCESS_POWER_THROTTLING_STATE,
    ProcessPowerThrottling, SetProcessInformation, SetProcessWorkingSetSize, SetThreadAffinityMask,
};

pub const OS: strata_plan::Os = strata_plan::Os::Windows;
pub const CACHE_VARIABLE: &str = "LOCALAPPDATA";
pub const CACHE_IN_HOME: &str = r"AppData\Local";

fn memory_status() -> io::Result<MEMORYSTATUSEX> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the record states its own length.
    check(unsafe { GlobalMemoryStatusEx(&mut status) } != 0).map(|()| status)
}

pub fn ram() -> io::Result<Ram> {
    memory_status().map(|status| Ram { total_bytes: status.ullTotalPhys, available_bytes: status.ullAvailPhys })
}

/// What RAM and the page file can still back, which may grow. Allocations on a GPU count against it too.
pub fn available_commit_bytes() -> Option<u64> {
    memory_status().ok().map(|status| status.ullAvailPageFile)
}

/// What is left of this process's budget for RAM that the adapter can address, which pinned memory counts against.
pub fn gpu_shared_memory_left(luid: [u8; 8]) -> Option<u64> {
    let luid = u64::from_le_bytes(luid);
    let mut adapter = D3DKMT_OPENADAPTERFROMLUID {
        AdapterLuid: LUID { LowPart: luid as u32, HighPart: (luid >> 32) as i32 },
        hAdapter: 0,
    };
    // SAFETY: each call gets a live record of its own type, and the adapter is closed after its last use.
    unsafe {
        (D3DKMTOpenAdapterFromLuid(&mut adapter) == 0).then_some(())?;
        let mut memory = D3DKMT_QUERYVIDEOMEMORYINFO {
            hAdapter: adapter.hAdapter,
            MemorySegmentGroup: D3DKMT_MEMORY_SEGMENT_GROUP_NON_LOCAL,
            ..Default::default()
        };
        let status = D3DKMTQueryVideoMemoryInfo(&mut memory);
        D3DKMTCloseAdapter(&D3DKMT_CLOSEADAPTER { hAdapter: adapter.hAdapter });
        (status == 0 && memory.Budget > 0).then(|| memory.Budget.saturating_sub(memory.CurrentUsage))
    }
}

/// Windows moves a process whose window is in the background to slow cores and clocks, unless it opts out.
pub fn stay_at_full_speed() {
    let state = PROCESS_POWER_THROTTLING_STATE {
        Version: PROCESS_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: PROCESS_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    let (record, bytes) = (std::ptr::from_ref(&state).cast(), size_of_val(&state) as u32);
    // SAFETY: the record is of the class that is named, and of the size that is given.
    unsafe { SetProcessInformation(GetCurrentProcess(), ProcessPowerThrottling, record, bytes) };
}

/// A process may lock only as much as its least working set, so that grows first.
pub fn lock(bytes: &[u8]) {
    let (mut least, mut most) = (0, 0);
    // SAFETY: the handle of the calling process is always valid, the range is mapped, and locking changes no byte.
    unsafe {
        let process = GetCurrentProcess();
        if GetProcessWorkingSetSize(process, &mut least, &mut most) != 0
            && SetProcessWorkingSetSize(process, least + bytes.len(), most + bytes.len()) != 0
        {
            VirtualLock(bytes.as_ptr().cast(), bytes.len());
        }
    }
}

/// Its time of creation stands in for the file's index, which the standard library does not give.
pub fn file_identity(metadata: &std::fs::Metadata) -> (u64, u64) {
    (0, metadata.creation_time())
}

/// Windows does not let a mapped file be cut, so there is nothing to guard against.
pub struct MappingGuard;

impl MappingGuard {
    pub fn new(_mapping: &[u8]) -> io::Result<Self> {
        Ok(Self)
    }

    pub fn has_tripped(&self) -> bool {
        false
    }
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

pub fn drop_cached_range(_file: &File, _offset: u64, _length: u64) {}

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

/// Windows takes such a hint only as a file is opened.
pub fn expect_random_reads(_map: &Mmap, _range: Range<usize>) {}

/// Windows does not count a thread's hard faults.
pub fn disk_waits() -> Option<u64> {
    None
}

pub fn will_need(addresses: impl Iterator<Item = Range<usize>>) {
    let entry = |range: Range<usize>| WIN32_MEMORY_RANGE_ENTRY {
        VirtualAddress: range.start as *mut _,
        NumberOfBytes: range.len(),
    };
    let entries: Vec<_> = addresses.map(entry).collect();
    // SAFETY: the list is live, prefetching changes no byte, and Windows refuses addresses that are not mapped.
    unsafe { PrefetchVirtualMemory(GetCurrentProcess(), entries.len(), entries.as_ptr(), 0) };
}

fn check(succeeded: bool) -> io::Result<()> {
    if succeeded { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Has the calling thread give way to the others. It cannot be undone.
pub fn lower_thread_priority() {
    use windows_sys::Win32::System::Threading::{SetThreadPriority, THREAD_PRIORITY_BELOW_NORMAL};
    // SAFETY: the handle of the calling thread is always valid.
    unsafe { SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_BELOW_NORMAL) };
}

/// Does nothing: the heap already takes large blocks from the system one by one.
pub fn map_large_blocks() {}

/// Does nothing: all threads share one heap, which decommits free pages by itself.
pub fn trim_heap() {}
