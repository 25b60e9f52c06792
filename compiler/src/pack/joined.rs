//! The packed bytes of a weight that is put together from several tensors, or padded. Such weights are small.

use super::render::{exceeds_f16, floats, read_finite};
use crate::Result;
use crate::gguf::Tensor;
use crate::graph::{Join, Joined};
use strata_plan::WeightType;
use strata_quant::layout::{Layout, matrix_bytes, tiles};
use strata_quant::repack;

/// Also says whether a value of a matrix is too large for f16.
pub(super) fn render(joined: &Joined) -> Result<(Vec<u8>, bool)> {
    let format = joined.shape.map_or(WeightType::F32, |shape| shape.format);
    let values = match joined.join {
        Join::Sum if joined.tensors.len() > 1 => {
            let parts = joined.tensors.iter().map(|tensor| floats(tensor)).collect::<Result<Vec<_>>>()?;
            bytes_of((0..parts[0].len()).map(|index| parts.iter().map(|part| part[index]).sum()))
        }
        _ => joined.tensors.iter().map(|tensor| stored_as(tensor, format)).collect::<Result<Vec<_>>>()?.concat(),
    };
    let Some(shape) = joined.shape else { return Ok((values, false)) };
    let (own_bytes, row_bytes) = (format.row_bytes(joined.columns) as usize, format.row_bytes(shape.columns) as usize);
    let mut rows = vec![0; shape.rows as usize * row_bytes];
    rows.chunks_mut(row_bytes)
        .zip(values.chunks(own_bytes))
        .for_each(|(row, own)| row[..own_bytes].copy_from_slice(own));
    let (mut packed, tile_bytes) =
        (vec![0; matrix_bytes(shape) as usize], Layout::of(format).planes(shape.columns).tile_bytes);
    repack(format, shape.columns, &rows, &mut packed[..tiles(shape) as usize * tile_bytes]);
    Ok((packed, exceeds_f16(format, &rows)))
}

/// `format` is the tensor's own, or f32.
fn stored_as(tensor: &Tensor, format: WeightType) -> Result<Vec<u8>> {
    if tensor.format != format {
        return Ok(bytes_of(floats(tensor)?.into_iter()));
    }
    let mut stored = vec![0; tensor.bytes as usize];
    read_finite(tensor, 0, &mut stored).map(|()| stored)
}

fn bytes_of(values: impl Iterator<Item = f32>) -> Vec<u8> {
    values.map(f32::to_le_bytes).collect::<Vec<_>>().into_flattened()
}
