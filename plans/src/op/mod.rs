//! The operations of a plan. The CPU runs them as they stand, and a GPU as one or a few launches each.
//!
//! Shapes are row-major, and `T` is the run's row count. Norm weights and other vectors are f32. `rms(x; g)` is the
//! RMSNorm `g * x / sqrt(mean(x^2) + epsilon)`, stream by stream where there are several. A *ring* of length `n` keeps
//! the row of position `p` at `p % n`; its length is the history that it serves plus [`crate::abi::MAX_ROLLBACK`], so that
//! a decode step never overwrites what rolling it back would need.
//!
//! Each operation is described for one sequence. Every sequence has its own state and rings, and its own part of the
//! caches and the history: see [`crate::abi::Row`].
//!
//! Whatever is stored as f16 saturates: a value beyond its range becomes the largest of its sign, and a NaN stays one.

mod attention;
mod delta_net;
mod draft;
mod encoder;
mod feed_forward;
mod linear;
mod ngram;
mod parts;
mod rows;

pub use attention::*;
pub use delta_net::*;
pub use draft::*;
pub use encoder::*;
pub use feed_forward::*;
pub use linear::*;
pub use ngram::*;
pub use parts::*;
pub use rows::*;

macro_rules! operations {
    ($dollar:tt $($name:ident $feature:expr),*) => {
        #[allow(clippy::large_enum_variant)]
        #[derive(Clone, Debug, PartialEq)]
        pub enum Op { $($name($name)),* }

        impl Op {
            pub(crate) const FEATURES: &[Option<&str>] = &[$($feature),*];

            pub(crate) fn feature(&self) -> Option<&'static str> {
                match self { $(Self::$name(_) => $feature),* }
            }
        }

        /// Evaluates the body with the operation's own type. The verifier, the CPU and the GPU each have a trait for
        /// operations, which a new one must implement before they build.
        #[macro_export]
        macro_rules! with_op {
            ($dollar op:expr, |$dollar inner:ident| $dollar body:expr) => {
                match $dollar op { $(Op::$name($dollar inner) => $dollar body),* }
            };
        }
    };
}

// Each with the feature that a plan needs for it, unless every runtime of its format has it.
operations!($
    Embed None, RmsNorm None, HyperConnection None, Linear None, LinearAdd None, DeltaNet None, Attention None,
    FeedForward None, NgramGather None, NgramAdd None, GatherRows None, TopK None,
    DraftInput Some("draft-block"), KeepHidden Some("draft-block"),
    LayerNorm Some("images"), Affine Some("images"), PositionEmbedding Some("images"), PatchAttention Some("images")
);

impl Op {
    pub fn routed(&self) -> Option<&Routed> {
        if let Self::FeedForward(op) = self { op.routed.as_ref() } else { None }
    }
}
