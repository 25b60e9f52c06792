use crate::Fault;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller asked for something that cannot be done.
    #[error("{0}")]
    Usage(String),
    #[error("the plan is damaged: {0}; build it again")]
    Plan(strata_text::Error),
    #[error(
        "the prompt has {tokens} tokens, and the plan's context of {context} must hold the answer too; \
         shorten it, or build with a larger --ctx"
    )]
    Overflow { tokens: usize, context: u32 },
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl Error {
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) => 2,
            Self::Plan(_) => 3,
            Self::Overflow { .. } => 4,
            Self::Fault(_) => 5,
        }
    }
}
