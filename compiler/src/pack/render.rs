//! Makes any range of a weight's packed bytes from its tensors.

use super::header::Findings;
use crate::Result;
use crate::gguf::Tensor;
use crate::graph::{Rows, Source, Weight};
use strata_plan::WeightType;
use strata_quant::layout::{Layout, TILE_ROWS, factor_offset, matrix_bytes, tiles};
use strata_quant::{decode_gguf, first_non_finite, quantise_q2_0, repack};

/// About this much of a tensor is read at once, so that it stays in a core's cache.
const RUN_BYTES: u64 = 1 << 20;
/// Trained weights have no run of zeros this long, though padding at the end of a vocabulary comes near it.
const BLANK_BYTES: usize = 512 << 10;

pub(super) fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; 4096] = [0; 4096];
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// Whether any value would round to an infinity as an f16. Quantised types have f16 scales, and are not looked at.
pub(super) fn exceeds_f16(format: WeightType, values: &[u8]) -> bool {
    const LEAST: u32 = 65_520f32.to_bits();
    let exceeds = |any, bits: u32| any | (bits & !(1 << 31) >= LEAST);
    match format {
        WeightType::F32 => values.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).fold(false, exceeds),
        WeightType::BF16 => {
            values.as_chunks().0.iter().map(|&[low, high]| u32::from_le_bytes([0, 0, low, high])).fold(false, exceeds)
        }
        _ => false,
    }
}

/// One thread's working memory.
#[derive(Default)]
pub(super) struct Renderer {
    stored: Vec<u8>,
    values: Vec<f32>,
    converted: Vec<u8>,
    tiles: Vec<u8>,
}

/// The wanted range of a weight, which keeps its share of whatever it is given.
struct Target<'a> {
    start: u64,
    bytes: &'a mut [u8],
    findings: Findings,
}

impl Target<'_> {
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
    /// Fills all of `bytes` with the weight from `start` on.
    pub fn render(&mut self, weight: &Weight, start: u64, bytes: &mut [u8]) -> Result<Findings> {
        let mut target = Target { start, bytes, findings: Findings::default() };
        match &weight.source {
            Source::Vector(tensor) => {
                let values = floats(tensor)?;
                target.findings.blank = !weight.name.ends_with(".bias") && values.iter().all(|&value| value == 0.0);
                target.put(0, &values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
            }
            Source::Joined(joined) => {
                let (bytes, beyond_f16) = super::joined::render(joined)?;
                target.findings.beyond_f16 = beyond_f16.then_some(0);
                target.put(0, &bytes);
            }
            Source::Matrices { parts, count } => {
                let blob_bytes = weight.bytes() / u64::from(*count);
                for blob in start / blob_bytes..target.end().div_ceil(blob_bytes) {
                    let mut at = blob * blob_bytes;
                    for (index, part) in (0..).zip(parts) {
                        self.matrix(part, index, blob, at, &mut target)?;
                        at += matrix_bytes(part.shape);
                    }
                }
            }
        }
        Ok(target.findings)
    }

    /// Matrix `blob` of `part`, which starts at byte `at` of the weight.
    fn matrix(&mut self, part: &Rows, index: u8, blob: u64, at: u64, target: &mut Target) -> Result<()> {
        let Rows { tensor, shape, .. } = part;
        let tile_bytes = Layout::of(shape.format).planes(shape.columns).tile_bytes as u64;
        let (tile_count, tile_rows) = (u64::from(tiles(*shape)), u64::from(TILE_ROWS));
        let row_bytes = shape.format.row_bytes(shape.columns);
        let run_tiles = RUN_BYTES.div_ceil(row_bytes * tile_rows);
        let end_tile = tile_count.min(target.end().saturating_sub(at).div_ceil(tile_bytes));

        for tile in (target.start.saturating_sub(at) / tile_bytes..end_tile).step_by(run_tiles as usize) {
            let run = run_tiles.min(end_tile - tile);
            let rows = (run * tile_rows).min(u64::from(shape.rows) - tile * tile_rows);
            let row = blob * u64::from(part.stride) + u64::from(part.first) + tile * tile_rows;
            let stored = if shape.format == tensor.format && part.right_half.is_none() {
                let stored = room(&mut self.stored, (rows * row_bytes) as usize);
                read_finite(tensor, row * row_bytes, stored)?;
                target.findings.blank |= (stored.len() >= BLANK_BYTES || run == tile_count) && is_zero(stored);
                stored
            } else {
                target.findings.blank |= self.convert(part, row, rows)?;
                &mut self.converted[..(rows * row_bytes) as usize]
            };
            if exceeds_f16(shape.format, stored) {
                target.findings.beyond_f16 = Some(index);
            }
            let tiles = room(&mut self.tiles, (run * tile_bytes) as usize);
            repack(shape.format, shape.columns, stored, tiles);
            target.put(at + tile * tile_bytes, tiles);
        }

        let mut tail = vec![0; (matrix_bytes(*shape) - tile_count * tile_bytes) as usize];
        if let Some(factors) = &part.factors {
            let factors = floats(factors)?;
            let factor = factors.get(blob as usize).unwrap_or(&factors[0]);
            target.findings.blank |= *factor == 0.0;
            tail[(factor_offset(*shape) - tile_count * tile_bytes) as usize..][..4]
                .copy_from_slice(&factor.to_le_bytes());
        }
        target.put(at + tile_count * tile_bytes, &tail);
        Ok(())
    }

    /// Leaves `rows` rows in `converted`, with their halves joined and in the packed type. Returns whether it read a
    /// long run of zeros.
    fn convert(&mut self, part: &Rows, first: u64, rows: u64) -> Result<bool> {
        let (format, mut blank) = (part.shape.format, false);
        let row_bytes = format.row_bytes(part.shape.columns) as usize;
        let converted = room(&mut self.converted, rows as usize * row_bytes);
        for (half, tensor) in [&part.tensor].into_iter().chain(&part.right_half).enumerate() {
            let columns = tensor.dimensions[0] as u32;
            let (from_bytes, to_bytes) = (tensor.format.row_bytes(columns), format.row_bytes(columns) as usize);
            let stored = room(&mut self.stored, (rows * from_bytes) as usize);
            read_finite(tensor, first * from_bytes, stored)?;
            blank |= stored.len() >= BLANK_BYTES && is_zero(stored);
            let values = room(&mut self.values, columns as usize);
            for (from, row) in stored.chunks(from_bytes as usize).zip(converted.chunks_mut(row_bytes)) {
                let to = &mut row[half * to_bytes..][..to_bytes];
                if format == tensor.format {
                    to.copy_from_slice(from);
                    continue;
                }
                decode_gguf(tensor.format, from, values);
                if format == WeightType::F32 {
                    to.as_chunks_mut().0.iter_mut().zip(&*values).for_each(|(to, value)| *to = value.to_le_bytes());
                } else {
                    quantise_q2_0(values, to);
                }
            }
        }
        Ok(blank)
    }
}

pub(super) fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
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
