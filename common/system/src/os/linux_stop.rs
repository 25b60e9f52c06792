//! SIGINT, SIGTERM and SIGHUP. Their handler only writes to a pipe, which a thread reads.

use super::check;
use crate::stop::{Request, react};
use libc::c_int;
use std::io::{self, Read};
use std::os::fd::IntoRawFd;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicI32, Ordering};

const SIGNALS: [c_int; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// The end to write to, which is never closed.
static PIPE: AtomicI32 = AtomicI32::new(-1);

pub fn start() -> io::Result<()> {
    let (mut reader, writer) = io::pipe()?;
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        let mut signal = [0];
        while reader.read_exact(&mut signal).is_ok() {
            let request = match signal[0].into() {
                libc::SIGINT => Request::Interrupt,
                libc::SIGTERM => Request::Terminate,
                _ => Request::Close,
            };
            if !react(request) {
                // Ending by the signal itself tells a shell to stop its script too.
                let _ = set_action(signal[0].into(), libc::SIG_DFL);
                // SAFETY: the call touches no memory.
                unsafe { libc::raise(signal[0].into()) };
            }
        }
    })?;
    PIPE.store(writer.into_raw_fd(), Ordering::SeqCst);
    SIGNALS.into_iter().filter(|&signal| !is_ignored(signal)).try_for_each(catch)
}

/// SIGHUP stays as it is, so that `nohup` holds.
pub fn cease_ignoring() -> io::Result<()> {
    [libc::SIGINT, libc::SIGTERM].into_iter().try_for_each(catch)
}

fn catch(signal: c_int) -> io::Result<()> {
    set_action(signal, forward as extern "C" fn(c_int) as libc::sighandler_t)
}

extern "C" fn forward(signal: c_int) {
    let byte = signal as u8;
    // SAFETY: `write` may be called in a handler, the byte outlives it, and the interrupted code gets its errno back.
    unsafe {
        let errno = *libc::__errno_location();
        libc::write(PIPE.load(Ordering::SeqCst), (&raw const byte).cast(), 1);
        *libc::__errno_location() = errno;
    }
}

fn set_action(signal: c_int, handler: libc::sighandler_t) -> io::Result<()> {
    // SAFETY: all zeros is an action with an empty mask, and the handler is the default or `forward`.
    check(unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler, libc::SA_RESTART);
        libc::sigaction(signal, &action, null_mut())
    })
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid action, and the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
