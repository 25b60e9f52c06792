//! Why a command stopped, by the exit code that it gives.

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message names the thing, both numbers where there are two, and what to do next.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The options make no sense.
    #[error("{0}")]
    Usage(String),
    /// A file is missing, damaged or of a kind that is not supported, or cannot be written.
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    /// The model does not fit, or this is not the machine that the plan was made for.
    #[error("{0}")]
    Unfit(String),
    /// A GPU, a kernel or the program itself went wrong.
    #[error("{0}")]
    Fault(String),
}

impl Error {
    pub fn file(path: impl AsRef<Path>, cause: impl Display) -> Self {
        Self::File { path: path.as_ref().to_owned(), cause: cause.to_string() }
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) => 2,
            Self::File { .. } => 3,
            Self::Unfit(_) => 4,
            Self::Fault(_) => 5,
        }
    }
}
