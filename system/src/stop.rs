//! Requests to stop: Ctrl-C, and SIGTERM or Ctrl-Break. Reactions run on a thread of their own, not in a signal handler.

use crate::os;
use std::io;
use std::sync::{Mutex, PoisonError};

enum Reaction {
    CleanUp(fn()),
    Handle(Box<dyn FnMut() + Send>),
}

static REACTION: Mutex<Option<Reaction>> = Mutex::new(None);

/// A request still ends the process, but only after `clean_up`. One that the process was started to ignore stays so.
pub fn clean_up_on_stop(clean_up: fn()) -> io::Result<()> {
    set(Reaction::CleanUp(clean_up))
}

/// From now on each request calls `handle`, and the process goes on.
pub fn handle_stop_requests(handle: impl FnMut() + Send + 'static) -> io::Result<()> {
    set(Reaction::Handle(Box::new(handle)))
}

fn set(new: Reaction) -> io::Result<()> {
    let mut reaction = REACTION.lock().unwrap_or_else(PoisonError::into_inner);
    if reaction.is_none() {
        os::stop::start()?;
    }
    if matches!(reaction.insert(new), Reaction::Handle(_)) {
        os::stop::cease_ignoring()?;
    }
    Ok(())
}

/// Says whether the process goes on.
pub(crate) fn react() -> bool {
    match &mut *REACTION.lock().unwrap_or_else(PoisonError::into_inner) {
        Some(Reaction::Handle(handle)) => {
            handle();
            true
        }
        Some(Reaction::CleanUp(clean_up)) => {
            clean_up();
            false
        }
        None => false,
    }
}
