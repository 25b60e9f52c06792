//! What a weight buffer is made from.

use crate::gguf::Tensor;
use std::sync::Arc;
use strata_plan::op::Shape;
use strata_quant::layout::matrix_bytes;

#[derive(Clone)]
pub(crate) struct Weight {
    pub name: String,
    pub source: Source,
}

#[derive(Clone)]
pub(crate) enum Source {
    /// A whole tensor as f32.
    Vector(Arc<Tensor>),
    /// `count` blobs, each with one matrix from every part.
    Matrices {
        parts: Vec<Rows>,
        count: u32,
    },
    Joined(Joined),
}

/// One matrix or vector from tensors of one shape.
#[derive(Clone)]
pub(crate) struct Joined {
    pub tensors: Vec<Arc<Tensor>>,
    pub join: Join,
    /// The values in each of their rows.
    pub columns: u32,
    /// Of a matrix, whose further columns are zero. A vector is f32.
    pub shape: Option<Shape>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Join {
    /// Their rows follow one another.
    Stack,
    Sum,
}

/// The same run of rows in each of a tensor's matrices.
#[derive(Clone)]
pub(crate) struct Rows {
    pub tensor: Arc<Tensor>,
    /// Has the second half of each row, if `tensor` has only the first.
    pub right_half: Option<Arc<Tensor>>,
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
            Source::Joined(Joined { shape: Some(shape), .. }) => matrix_bytes(*shape),
            Source::Joined(Joined { tensors, columns, .. }) => 4 * u64::from(*columns) * tensors.len() as u64,
            Source::Matrices { parts, count } => {
                u64::from(*count) * parts.iter().map(|part| matrix_bytes(part.shape)).sum::<u64>()
            }
        }
    }

    pub fn tensors(&self) -> Vec<&Tensor> {
        match &self.source {
            Source::Vector(tensor) => vec![tensor],
            Source::Joined(joined) => joined.tensors.iter().map(Arc::as_ref).collect(),
            Source::Matrices { parts, .. } => parts
                .iter()
                .flat_map(|part| [Some(&*part.tensor), part.right_half.as_deref(), part.factors.as_deref()])
                .flatten()
                .collect(),
        }
    }
}
