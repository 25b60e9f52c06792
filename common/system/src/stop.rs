//! Requests to stop. Reactions run on a thread of their own, not in a signal handler.

use crate::os;
use std::io;
use std::sync::{Mutex, PoisonError};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Request {
    /// Ctrl-C.
    Interrupt,
    /// SIGTERM or Ctrl-Break.
    Terminate,
    /// The terminal's window was closed. This always ends the process.
    Close,
}

#[derive(Default)]
struct Reactions {
    clean_up: Option<fn()>,
    handle: Option<Box<dyn FnMut() + Send>>,
    handled: &'static [Request],
}

static REACTIONS: Mutex<Option<Reactions>> = Mutex::new(None);

/// A request still ends the process, but only after `clean_up`. One that the process was started to ignore stays so.
pub fn clean_up_on_stop(clean_up: fn()) -> io::Result<()> {
    change(|reactions| reactions.clean_up = Some(clean_up))
}

/// From now on Ctrl-C, SIGTERM and Ctrl-Break call `handle`, and the process goes on.
pub fn handle_stop_requests(handle: impl FnMut() + Send + 'static) -> io::Result<()> {
    set_handler(Box::new(handle), &[Request::Interrupt, Request::Terminate])
}

/// As [`handle_stop_requests`], but for Ctrl-C alone.
pub fn handle_interrupts(handle: fn()) -> io::Result<()> {
    set_handler(Box::new(handle), &[Request::Interrupt])
}

fn set_handler(handle: Box<dyn FnMut() + Send>, handled: &'static [Request]) -> io::Result<()> {
    change(|reactions| (reactions.handle, reactions.handled) = (Some(handle), handled))?;
    os::stop::cease_ignoring()
}

fn change(edit: impl FnOnce(&mut Reactions)) -> io::Result<()> {
    let mut reactions = REACTIONS.lock().unwrap_or_else(PoisonError::into_inner);
    if reactions.is_none() {
        os::stop::start()?;
    }
    edit(reactions.get_or_insert_default());
    Ok(())
}

/// Says whether the process goes on.
pub(crate) fn react(request: Request) -> bool {
    match &mut *REACTIONS.lock().unwrap_or_else(PoisonError::into_inner) {
        Some(Reactions { handle: Some(handle), handled, .. }) if handled.contains(&request) => {
            handle();
            true
        }
        Some(Reactions { clean_up: Some(clean_up), .. }) => {
            clean_up();
            false
        }
        _ => false,
    }
}
