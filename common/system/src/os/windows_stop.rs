//! Ctrl-C, Ctrl-Break and closing the console. Windows calls their handler on a new thread, and ends the process if that
//! returns false.

use super::check;
use crate::stop::{Request, react};
use std::io;
use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT, CTRL_CLOSE_EVENT, SetConsoleCtrlHandler};
use windows_sys::core::BOOL;

pub fn start() -> io::Result<()> {
    // SAFETY: the handler has the signature that Windows expects, and may run on any thread.
    check(unsafe { SetConsoleCtrlHandler(Some(handle), 1) } != 0)
}

pub fn cease_ignoring() -> io::Result<()> {
    // SAFETY: with no handler, the call only changes a flag of the process.
    check(unsafe { SetConsoleCtrlHandler(None, 0) } != 0)
}

extern "system" fn handle(event: u32) -> BOOL {
    BOOL::from(match event {
        CTRL_C_EVENT => react(Request::Interrupt),
        CTRL_BREAK_EVENT => react(Request::Terminate),
        CTRL_CLOSE_EVENT => react(Request::Close),
        _ => false,
    })
}
