//! Why a request was refused or broke off.

use crate::Fault;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller asked for something that cannot be done.
    #[error("{0}")]
    Usage(String),
    /// The plan's tokenizer or template is unusable.
    #[error("{0}; build the plan again")]
    Text(strata_text::Error),
    #[error(
        "the prompt has {tokens} tokens, and the plan's context of {context} must hold the answer too; \
         shorten it, or build with a larger --ctx"
    )]
    Overflow { tokens: usize, context: u32 },
    #[error(transparent)]
    Stopped(#[from] strata_text::Stopped),
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl From<Error> for strata_command::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Usage(message) => Self::Usage(message),
            Error::Text(_) => Self::file("the plan", error),
            Error::Overflow { .. } | Error::Stopped(_) => Self::Unfit(error.to_string()),
            Error::Fault(fault) => fault.into(),
        }
    }
}

impl From<Fault> for strata_command::Error {
    fn from(fault: Fault) -> Self {
        fault.0
    }
}
