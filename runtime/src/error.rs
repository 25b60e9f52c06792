//! Why the runtime stopped, by the exit code that it gives.

use crate::driver::DriverError;
use std::fmt::Display;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message names the thing, both numbers where there are two, and what to do next.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Usage(String),
    /// A file is missing or damaged, or cannot be written.
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    /// This is not the machine that the plan was made for.
    #[error("{0}")]
    Machine(String),
    #[error("{0}")]
    Fault(String),
    #[error(transparent)]
    Generation(#[from] strata_generate::Error),
}

impl Error {
    pub fn file(path: impl AsRef<Path>, cause: impl Display) -> Self {
        Self::File { path: path.as_ref().to_owned(), cause: cause.to_string() }
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) => 2,
            Self::File { .. } => 3,
            Self::Machine(_) => 4,
            Self::Fault(_) => 5,
            Self::Generation(error) => error.exit_code(),
        }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Fault(error.to_string())
    }
}

impl From<strata_generate::Fault> for Error {
    fn from(fault: strata_generate::Fault) -> Self {
        Self::Fault(fault.0)
    }
}

impl From<Error> for strata_generate::Fault {
    fn from(error: Error) -> Self {
        Self(error.to_string())
    }
}

/// A size for people, with the exact figure, since two sizes in one message may round alike.
pub fn size(bytes: u64) -> String {
    match bytes {
        0..0x10_0000 => format!("{bytes} bytes"),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB ({bytes} bytes)", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.2} GiB ({bytes} bytes)", bytes as f64 / f64::from(1 << 30)),
    }
}
