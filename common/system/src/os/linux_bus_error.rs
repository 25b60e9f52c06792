//! Survives SIGBUS, which Linux raises for a mapped page that its file no longer has or that the disk cannot read.

use std::io;
use std::mem::zeroed;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

/// A signal handler may take no lock, so the guarded mappings are in a fixed table.
static ENTRIES: [Entry; 256] =
    [const { Entry { start: AtomicUsize::new(0), bytes: AtomicUsize::new(0), tripped: AtomicBool::new(false) } }; 256];
static EARLIER_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

struct Entry {
    /// 0 if the entry is free.
    start: AtomicUsize,
    bytes: AtomicUsize,
    tripped: AtomicBool,
}

/// Must be dropped before its mapping.
pub struct MappingGuard(&'static Entry);

impl MappingGuard {
    pub fn new(mapping: &[u8]) -> io::Result<Self> {
        // SAFETY: all zeros is a valid action, and the handler has the signature that SA_SIGINFO asks for.
        EARLIER_ACTION.get_or_init(|| unsafe {
            let (mut action, mut earlier): (libc::sigaction, _) = (zeroed(), zeroed());
            action.sa_sigaction = on_bus_error as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut earlier);
            earlier
        });
        let claim = |entry: &&Entry| entry.start.compare_exchange(0, mapping.as_ptr().addr(), SeqCst, SeqCst).is_ok();
        let entry = ENTRIES.iter().find(claim).ok_or_else(|| io::Error::other("too many files are mapped"))?;
        entry.tripped.store(false, SeqCst);
        entry.bytes.store(mapping.len(), SeqCst);
        Ok(Self(entry))
    }

    pub fn has_tripped(&self) -> bool {
        self.0.tripped.load(SeqCst)
    }
}

impl Drop for MappingGuard {
    fn drop(&mut self) {
        self.0.bytes.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

/// The instruction runs again on return: it then reads zeros, or meets the action that was there before.
extern "C" fn on_bus_error(signal: libc::c_int, details: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid record, which for this signal has an address.
    let address = unsafe { (*details).si_addr() }.addr();
    for entry in &ENTRIES {
        let (start, bytes) = (entry.start.load(SeqCst), entry.bytes.load(SeqCst));
        if address.wrapping_sub(start) < bytes {
            entry.tripped.store(true, SeqCst);
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            // SAFETY: this replaces one read-only mapping by another of the same extent, in a single system call.
            if unsafe { libc::mmap(start as *mut _, bytes, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED {
                return;
            }
        }
    }
    // SAFETY: the action is one that the system gave out, or all zeros, which is the default.
    unsafe { libc::sigaction(signal, &EARLIER_ACTION.get().copied().unwrap_or(zeroed()), std::ptr::null_mut()) };
}
