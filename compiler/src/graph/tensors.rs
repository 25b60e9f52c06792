//! Finds tensors under either spelling, checks their shapes, and makes weight buffers of them.

use super::{Builder, Pack, Rows, Source, Storage};
use crate::Result;
use crate::gguf::{Gguf, Tensor};
use std::sync::Arc;
use strata_plan::op::{Dense, Matrix, Routed, Shape, WeightLayout};
use strata_plan::{BufferId, WeightType};
use strata_quant::layout::GROUP_VALUES;

const MAX_VOCABULARY: u64 = 1 << 22;
const MAX_COLUMNS: u32 = 1 << 18;
/// A draft block's experts are requantised only if they are larger than this, so small ones stay exact.
const REQUANTISE_ABOVE_BYTES: u64 = 256 << 20;

/// Matrices that a file may store apart, or as one whose name is `whole`.
#[derive(Clone, Copy)]
pub(crate) struct Merged<'a> {
    pub whole: &'a str,
    /// The name and the rows of each, in the order in which `whole` holds them.
    pub parts: &'a [(&'a str, u32)],
}

pub(super) fn vocabulary(file: &Gguf) -> Result<u32> {
    let table =
        file.tensors.get("token_embd.weight").ok_or_else(|| file.error("tensor token_embd.weight is missing"))?;
    match table.dimensions[..] {
        [_, rows @ 1..=MAX_VOCABULARY, ..] => Ok(rows as u32),
        _ => Err(table.error(format!("is {:?}, but must have 1 to {MAX_VOCABULARY} rows", table.dimensions))),
    }
}

/// Converters differ in the axes of length 1 that they keep.
fn squeezed(dimensions: &[u64]) -> Vec<u64> {
    let others = dimensions[1..].iter().filter(|&&length| length != 1);
    dimensions[..1].iter().chain(others).copied().collect()
}

pub(super) fn expect_shape(tensor: &Tensor, expected: &[u64]) -> Result<()> {
    let expected = squeezed(expected);
    if squeezed(&tensor.dimensions) != expected {
        return Err(tensor.error(format!("is {:?}, but the model's keys make it {expected:?}", tensor.dimensions)));
    }
    Ok(())
}

impl Builder<'_> {
    /// `name` is a tensor's whole name, as in `ssm_dt.bias`; so it is for `vector`, `table` and `ignore`.
    pub fn has(&self, name: &str) -> bool {
        self.file(self.scope.pack).tensors.contains_key(&self.full_name(name))
    }

    /// Lets the file hold a tensor that is not needed.
    pub fn ignore(&mut self, name: &str) {
        self.find(name);
    }

    pub fn vector(&mut self, name: &str, dimensions: &[u32]) -> Result<BufferId> {
        let tensor = self.tensor(name)?;
        let dimensions: Vec<u64> = dimensions.iter().map(|&n| n.into()).collect();
        // A gain over several streams may be stored with a row for each.
        let values = tensor.dimensions.iter().try_fold(1u64, |values, &n| values.checked_mul(n));
        if dimensions.len() > 1 || values != Some(dimensions[0]) {
            expect_shape(&tensor, &dimensions)?;
        }
        Ok(self.weight(name, Source::Vector(tensor)))
    }

    pub fn optional_vector(&mut self, name: &str, length: u32) -> Result<Option<BufferId>> {
        self.has(name).then(|| self.vector(name, &[length])).transpose()
    }

    pub fn norm_weight(&mut self, name: &str, length: u32) -> Result<BufferId> {
        self.vector(&[name, ".weight"].concat(), &[length])
    }

    pub fn matrix(&mut self, name: &str, columns: u32, rows: u32) -> Result<Matrix> {
        let rows = self.rows(name, columns, rows, 1)?;
        Ok(self.single(name, rows))
    }

    /// The one of `merged`'s parts that is called `name`.
    pub fn part(&mut self, name: &str, columns: u32, merged: Merged) -> Result<Matrix> {
        let rows = self.rows_of_part(name, columns, merged, 1)?;
        Ok(self.single(name, rows))
    }

    /// The first two parts.
    pub fn pair(&mut self, columns: u32, merged: Merged) -> Result<[Matrix; 2]> {
        Ok([self.part(merged.parts[0].0, columns, merged)?, self.part(merged.parts[1].0, columns, merged)?])
    }

    /// A matrix over two inputs of `columns` each, which a file may store as a half for each input.
    pub fn side_by_side(&mut self, whole: &str, [left, right]: [&str; 2], columns: u32, rows: u32) -> Result<Matrix> {
        if !self.has(&[left, ".weight"].concat()) {
            return self.matrix(whole, 2 * columns, rows);
        }
        let (left, right) = (self.rows(left, columns, rows, 1)?, self.rows(right, columns, rows, 1)?);
        if let Some(factors) = left.factors.as_ref().or(right.factors.as_ref()) {
            return Err(factors.error(format!("scales half of {whole}, which is not supported")));
        }
        // f32 holds the values of any two types.
        let format = if left.shape.format == right.shape.format { left.shape.format } else { WeightType::F32 };
        let shape = Shape { format, columns: 2 * columns, ..left.shape };
        Ok(self.single(whole, Rows { shape, right_half: Some(right.tensor), ..left }))
    }

    pub fn embeddings(&mut self, width: u32) -> Result<Matrix> {
        self.in_model(|graph| graph.matrix("token_embd", width, graph.vocabulary()))
    }

    /// The network `ffn_{gate,up,down}SUFFIX`.
    pub fn dense(&mut self, suffix: &str, width: u32, hidden: u32) -> Result<Dense> {
        Ok(Dense {
            gate: self.matrix(&format!("ffn_gate{suffix}"), width, hidden)?,
            up: self.matrix(&format!("ffn_up{suffix}"), width, hidden)?,
            down: self.matrix(&format!("ffn_down{suffix}"), hidden, width)?,
            output_gate: None,
        })
    }

    /// The router and the `count` experts of this layer.
    pub fn routed(&mut self, width: u32, hidden: u32, count: u32, used: u32) -> Result<Routed> {
        let router = self.matrix("ffn_gate_inp", width, count)?;
        let (gate, up) = ("ffn_gate_exps", "ffn_up_exps");
        let merged = Merged { whole: "ffn_gate_up_exps", parts: &[(gate, hidden), (up, hidden)] };
        let (gate, up) = (self.rows_of_part(gate, width, merged, count)?, self.rows_of_part(up, width, merged, count)?);
        let mut parts = [gate, up, self.rows("ffn_down_exps", hidden, width, count)?];
        if self.scope.pack == Pack::Draft {
            requantise_if_large(&mut parts, count);
        }
        let [gate, up, down] = parts.each_ref().map(|part| part.shape);
        let experts = self.weight("experts", Source::Matrices { parts: parts.into(), count });
        Ok(Routed { router, used, experts, gate, up, down, chosen: self.scratch("chosen experts") })
    }

    /// A table of at least `rows` that stays in its shard. Returns its type and all its rows too.
    pub fn table(&mut self, name: &str, width: u32, rows: u64) -> Result<(BufferId, WeightType, u64)> {
        let tensor = self.tensor(name)?;
        let rows = tensor.dimensions.get(1).map_or(rows, |&stored| stored.max(rows));
        expect_shape(&tensor, &[width.into(), rows])?;
        let format = tensor.format;
        Ok((self.share(name, |_| Storage::InPlace(tensor)), format, rows))
    }

    fn find(&mut self, name: &str) -> Option<Arc<Tensor>> {
        let name = self.full_name(name);
        let tensor = self.file(self.scope.pack).tensors.get(&name)?.clone();
        self.known.insert((self.scope.pack, name));
        Some(tensor)
    }

    pub(super) fn tensor(&mut self, name: &str) -> Result<Arc<Tensor>> {
        let file = self.file(self.scope.pack);
        self.find(name).ok_or_else(|| file.error(format!("tensor {} is missing", self.full_name(name))))
    }

    fn single(&mut self, name: &str, rows: Rows) -> Matrix {
        let shape = rows.shape;
        Matrix {
            buffer: self.weight(&[name, ".weight"].concat(), Source::Matrices { parts: vec![rows], count: 1 }),
            shape,
        }
    }

    fn rows(&mut self, name: &str, columns: u32, rows: u32, count: u32) -> Result<Rows> {
        let tensor = self.tensor(&[name, ".weight"].concat())?;
        expect_shape(&tensor, &[columns.into(), rows.into(), count.into()])?;
        if !columns.is_multiple_of(GROUP_VALUES) || columns > MAX_COLUMNS {
            let limits = format!("a multiple of {GROUP_VALUES} up to {MAX_COLUMNS}");
            return Err(tensor.error(format!("has rows of {columns} values, and only {limits} is supported")));
        }
        let factors = self.find(&[name, ".scale"].concat());
        if let Some(factors) = &factors {
            // It scales activations for four-bit arithmetic, which no kernel here uses.
            self.ignore(&[name, ".input_scale"].concat());
            expect_shape(factors, &[1]).or_else(|_| expect_shape(factors, &[count.into()]))?;
        }
        let shape =
            Shape { format: tensor.format, rows, columns, scaled: factors.is_some(), layout: WeightLayout::Tiled };
        Ok(Rows { tensor, right_half: None, first: 0, stride: rows, shape, factors })
    }

    fn rows_of_part(&mut self, name: &str, columns: u32, merged: Merged, count: u32) -> Result<Rows> {
        let index = merged.parts.iter().position(|(part, _)| *part == name).expect("it is one of the parts");
        let rows = merged.parts[index].1;
        if !self.has(&[merged.whole, ".weight"].concat()) {
            return self.rows(name, columns, rows, count);
        }
        let total = |parts: &[(&str, u32)]| parts.iter().map(|(_, rows)| rows).sum();
        let whole = self.rows(merged.whole, columns, total(merged.parts), count)?;
        Ok(Rows { first: total(&merged.parts[..index]), shape: Shape { rows, ..whole.shape }, ..whole })
    }
}

/// A draft changes only speed, and its experts are most of its size.
fn requantise_if_large(parts: &mut [Rows; 3], count: u32) {
    use WeightType::{BF16, F16, F32, Q2_0, Q8_0};
    let shapes = parts.each_ref().map(|part| part.shape);
    let expert_bytes: u64 =
        shapes.iter().map(|shape| shape.format.row_bytes(shape.columns) * u64::from(shape.rows)).sum();
    let suitable =
        |shape: &Shape| matches!(shape.format, Q8_0 | F16 | BF16 | F32) && shape.columns.is_multiple_of(Q2_0.block().0);
    if u64::from(count) * expert_bytes > REQUANTISE_ABOVE_BYTES && shapes.iter().all(suitable) {
        parts.iter_mut().for_each(|part| part.shape.format = Q2_0);
    }
}
