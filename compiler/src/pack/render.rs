//! Makes any range of a weight's packed bytes from its tensors.

use crate::Result;
use crate::gguf::Tensor;
use crate::graph::{Rows, Source, Weight};
use strata_kernels::weights::layout::{Layout, TILE_ROWS, factor_offset, matrix_bytes, tiles};
use strata_kernels::weights::{decode_gguf, first_non_finite, quantise_q2_0, repack};

/// About this much of a tensor is read at once, so that it stays in a core's cache.
const RUN_BYTES: u64 = 1 << 20;
/// Trained weights have no run of zeros this long, though padding at the end of a vocabulary comes near it.
const BLANK_BYTES: usize = 512 << 10;

pub(super) fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; 4096] = [0; 4096];
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// One thread's working memory.
#[derive(Default)]
pub(super) struct Renderer {
    stored: Vec<u8>,
    values: Vec<f32>,
    requantised: Vec<u8>,
    tiles: Vec<u8>,
}

/// The wanted range of a weight, which keeps its share of whatever it is given.
struct Window<'a> {
    start: u64,
    bytes: &'a mut [u8],
    blank: bool,
}

impl Window<'_> {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn put(&mut self, at: u64, bytes: &[u8]) {
        let (start, end) = (at.max(self.start), (at + bytes.len() as u64).min(self.end()));
        if start < end {
            self.bytes[(start - self.start) as usize..(end - self.start) as usize]
                .copy_from_slice(&bytes[(start - at) as usize..(end - at) as usize]);
        }
    }
}

/// Grows `buffer` if need be; `resize` would fill it one item at a time in a development build.
pub(super) fn room<T: Clone + Default>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        *buffer = vec![T::default(); length];
    }
    &mut buffer[..length]
}

impl Renderer {
    /// Fills all of `bytes` with the weight from `start` on. Returns whether a tensor had a long run of zeros there.
    pub fn render(&mut self, weight: &Weight, start: u64, bytes: &mut [u8]) -> Result<bool> {
        let mut window = Window { start, bytes, blank: false };
        match &weight.source {
            Source::Vector(tensor) => {
                let values = floats(tensor)?;
                window.blank = !tensor.name.ends_with(".bias") && values.iter().all(|&value| value == 0.0);
                window.put(0, &values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
            }
            Source::Matrices { parts, count } => {
                let blob_bytes = weight.bytes() / u64::from(*count);
                for blob in start / blob_bytes..window.end().div_ceil(blob_bytes) {
                    let mut at = blob * blob_bytes;
                    for part in parts {
                        self.matrix(part, blob, at, &mut window)?;
                        at += matrix_bytes(part.shape);
                    }
                }
            }
        }
        Ok(window.blank)
    }

    /// Matrix `blob` of `part`, which starts at byte `at` of the weight.
    fn matrix(&mut self, part: &Rows, blob: u64, at: u64, window: &mut Window) -> Result<()> {
        let Rows { tensor, shape, .. } = part;
        let tile_bytes = Layout::of(shape.format).planes(shape.columns).tile_bytes as u64;
        let (tile_count, tile_rows) = (u64::from(tiles(*shape)), u64::from(TILE_ROWS));
        let row_bytes = tensor.format.row_bytes(shape.columns);
        let run_tiles = RUN_BYTES.div_ceil(row_bytes * tile_rows);
        let end_tile = tile_count.min(window.end().saturating_sub(at).div_ceil(tile_bytes));

        for tile in (window.start.saturating_sub(at) / tile_bytes..end_tile).step_by(run_tiles as usize) {
            let run = run_tiles.min(end_tile - tile);
            let rows = (run * tile_rows).min(u64::from(shape.rows) - tile * tile_rows);
            let row = blob * u64::from(part.stride) + u64::from(part.first) + tile * tile_rows;
            let mut stored = room(&mut self.stored, (rows * row_bytes) as usize);
            read_finite(tensor, row * row_bytes, stored)?;
            window.blank |= (stored.len() >= BLANK_BYTES || run == tile_count) && is_zero(stored);
            if shape.format != tensor.format {
                let values = room(&mut self.values, rows as usize * shape.columns as usize);
                decode_gguf(tensor.format, stored, values);
                stored = room(&mut self.requantised, (rows * shape.format.row_bytes(shape.columns)) as usize);
                quantise_q2_0(values, stored);
            }
            let tiles = room(&mut self.tiles, (run * tile_bytes) as usize);
            repack(shape.format, shape.columns, stored, tiles);
            window.put(at + tile * tile_bytes, tiles);
        }

        let mut tail = vec![0; (matrix_bytes(*shape) - tile_count * tile_bytes) as usize];
        if let Some(factors) = &part.factors {
            let factors = floats(factors)?;
            let factor = factors.get(blob as usize).unwrap_or(&factors[0]);
            window.blank |= *factor == 0.0;
            tail[(factor_offset(*shape) - tile_count * tile_bytes) as usize..][..4]
                .copy_from_slice(&factor.to_le_bytes());
        }
        window.put(at + tile_count * tile_bytes, &tail);
        Ok(())
    }
}

fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    let mut stored = vec![0; tensor.bytes as usize];
    read_finite(tensor, 0, &mut stored)?;
    let mut values = vec![0.0; tensor.dimensions.iter().product::<u64>() as usize];
    decode_gguf(tensor.format, &stored, &mut values);
    Ok(values)
}

pub(super) fn read_finite(tensor: &Tensor, offset: u64, blocks: &mut [u8]) -> Result<()> {
    tensor.read_at(offset, blocks)?;
    let Some(block) = first_non_finite(tensor.format, blocks) else { return Ok(()) };
    let at = tensor.offset + offset + block as u64 * u64::from(tensor.format.block().1);
    Err(tensor.error(format!("has a value or a scale that is not finite, at byte {at}; download the file again")))
}
