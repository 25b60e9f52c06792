//! Standard output, for results, and standard error, for all else. Unlike `println!`, nothing here panics.

use crate::{Error, Result};
use std::io::{self, Write};

/// Whole lines of a result. A reader that has gone away is no error.
pub fn print(text: &str) -> Result<()> {
    write(&(printable(text.trim_end()) + "\n")).map(drop)
}

/// Part of a result, unchanged and at once. Says whether the reader is still there.
pub fn write(text: &str) -> Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::file("standard output", format!("cannot write: {error}"))),
    }
}

/// A line on standard error, which has nowhere to report its own failure.
pub fn log(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Names and answers come from a model, and must not be able to steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}
