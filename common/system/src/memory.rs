//! Large allocations and mapped files.

use crate::os;
use memmap2::{Mmap, MmapMut};
use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Zeroed memory straight from the OS, on huge pages where it offers them. A page costs nothing until touched.
#[derive(Debug)]
pub struct Pages {
    map: MmapMut,
    used: Range<usize>,
}

impl Pages {
    pub fn zeroed(bytes: usize) -> io::Result<Self> {
        // Only aligned ranges get huge pages, and a small allocation would be rounded up to one.
        let alignment = if bytes >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 1 };
        let map = MmapMut::map_anon(bytes.checked_add(alignment).ok_or(io::ErrorKind::OutOfMemory)?)?;
        let start = map.as_ptr().addr().next_multiple_of(alignment) - map.as_ptr().addr();
        if alignment == HUGE_PAGE_BYTES {
            os::prefer_huge_pages(&map, start..start + bytes);
        }
        Ok(Self { map, used: start..start + bytes })
    }

    /// Keeps the pages in RAM, as far as the OS allows this user.
    pub fn lock(&mut self) {
        os::lock(self);
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.used.clone()]
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.used.clone()]
    }
}

/// Has the OS start to read these addresses of mapped files, all at once, where page faults would take them one by one.
/// It is a hint that changes no byte, so any address will do.
pub fn will_need(addresses: impl IntoIterator<Item = Range<usize>>) {
    os::will_need(addresses.into_iter().filter(|range| !range.is_empty()));
}

static HINTS_LEFT: AtomicU32 = AtomicU32::new(0);

/// Whether [`read_scattered`] has lately had to wait for the disk.
pub fn reads_wait_for_disk() -> bool {
    HINTS_LEFT.load(Relaxed) > 0
}

/// Runs `read`, which touches these scattered addresses of a mapped file. The hint costs more than reading them from
/// the file cache does, so it is given only for a while after a read has had to wait for the disk.
pub fn read_scattered(addresses: impl IntoIterator<Item = Range<usize>>, read: impl FnOnce()) {
    const HINTS_AFTER_A_WAIT: u32 = 1024;
    let is_due = HINTS_LEFT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
    let waits = if is_due { None } else { os::disk_waits() };
    if waits.is_none() {
        will_need(addresses);
    }
    read();
    if waits.is_some() && waits != os::disk_waits() {
        HINTS_LEFT.store(HINTS_AFTER_A_WAIT, Relaxed);
    }
}

/// A whole file, mapped read-only.
#[derive(Debug)]
pub struct Mapping(Mmap);

impl Mapping {
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: the bytes must not change while mapped. This project only ever replaces its files by rename, which
        // leaves a mapping intact. No process can keep another from writing in place; `WatchedFile` notices it.
        unsafe { Mmap::map(file) }.map(Self)
    }

    /// A hint that reading on from a page fault is wasted here. Any part of the range outside the file is left out.
    pub fn expect_random_reads(&self, range: Range<usize>) {
        let range = range.start..range.end.min(self.len());
        if !range.is_empty() {
            os::expect_random_reads(&self.0, range);
        }
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_zeroed_aligned_and_writable() {
        for bytes in [0, 1, 5000, 2 * HUGE_PAGE_BYTES + 1] {
            let mut pages = Pages::zeroed(bytes).unwrap();
            assert_eq!(pages.len(), bytes);
            assert_eq!(pages.as_ptr().addr() % if bytes > HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 4096 }, 0);
            assert!(pages.iter().all(|&byte| byte == 0));
            pages.fill(7);
        }
        assert!(Pages::zeroed(usize::MAX).is_err());
    }

    #[test]
    fn a_mapping_shows_the_file_and_ignores_advice_past_its_end() {
        let file = tempfile::tempfile().unwrap();
        assert!(Mapping::new(&file).unwrap().is_empty());
        crate::write_at(&file, b"rows", 0).unwrap();
        let mapping = Mapping::new(&file).unwrap();
        will_need([mapping.as_ptr().addr() + 2..mapping.as_ptr().addr() + 4, 1..9]);
        mapping.expect_random_reads(9..12);
        assert_eq!(&*mapping, b"rows");
    }
}
