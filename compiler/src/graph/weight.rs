//! What a weight buffer is made from.

use crate::gguf::Tensor;
use std::sync::Arc;
use strata_kernels::weights::layout::matrix_bytes;
use strata_plan::op::Shape;

pub(crate) struct Weight {
    pub name: String,
    pub source: Source,
}

pub(crate) enum Source {
    /// A whole tensor as f32.
    Vector(Arc<Tensor>),
    /// `count` blobs, each with one matrix from every part.
    Matrices { parts: Vec<Rows>, count: u32 },
}

/// The same run of rows in each of a tensor's matrices.
#[derive(Clone)]
pub(crate) struct Rows {
    pub tensor: Arc<Tensor>,
    pub first: u32,
    /// Rows in each of the tensor's matrices.
    pub stride: u32,
    /// As packed. Only a draft block's format may differ from its tensor's.
    pub shape: Shape,
    /// One factor, or one for each matrix.
    pub factors: Option<Arc<Tensor>>,
}

impl Weight {
    pub fn bytes(&self) -> u64 {
        match &self.source {
            Source::Vector(tensor) => 4 * tensor.dimensions.iter().product::<u64>(),
            Source::Matrices { parts, count } => {
                u64::from(*count) * parts.iter().map(|part| matrix_bytes(part.shape)).sum::<u64>()
            }
        }
    }

    pub fn tensors(&self) -> Vec<&Tensor> {
        match &self.source {
            Source::Vector(tensor) => vec![tensor],
            Source::Matrices { parts, .. } => {
                parts.iter().flat_map(|part| [Some(&*part.tensor), part.factors.as_deref()]).flatten().collect()
            }
        }
    }
}
