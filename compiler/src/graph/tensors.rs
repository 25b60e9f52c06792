//! Finds tensors under either spelling, checks their shapes, and makes weight buffers of them.

use super::{Builder, Rows, Source, Storage};
use crate::Result;
use crate::gguf::{Gguf, Tensor};
use std::sync::Arc;
use strata_kernels::weights::layout::GROUP_VALUES;
use strata_plan::op::{Dense, Matrix, Routed, Shape};
use strata_plan::{BufferId, WeightType};

const MAX_VOCABULARY: u64 = 1 << 22;
const MAX_COLUMNS: u32 = 1 << 18;
/// A draft block's experts are requantised only if they are larger than this, so small ones stay exact.
const REQUANTISE_ABOVE_BYTES: u64 = 256 << 20;

/// Two matrices that a file may store apart, or as one whose name is `whole`.
pub(crate) struct Merged<'a> {
    pub whole: &'a str,
    /// The name and the rows of each, in the order in which `whole` holds them.
    pub parts: [(&'a str, u32); 2],
}

pub(super) fn vocabulary(file: &Gguf) -> Result<u32> {
    let table =
        file.tensors.get("token_embd.weight").ok_or_else(|| file.error("tensor token_embd.weight is missing"))?;
    match table.dimensions[..] {
        [_, rows @ 1..=MAX_VOCABULARY, ..] => Ok(rows as u32),
        _ => Err(table.error(format!("is {:?}, but must have 1 to {MAX_VOCABULARY} rows", table.dimensions))),
    }
}

fn without_trailing_ones(dimensions: &[u64]) -> &[u64] {
    &dimensions[..dimensions.iter().rposition(|&n| n != 1).map_or(1, |last| last + 1)]
}

fn expect_shape(tensor: &Tensor, expected: &[u64]) -> Result<()> {
    let expected = without_trailing_ones(expected);
    if without_trailing_ones(&tensor.dimensions) != expected {
        return Err(tensor.error(format!("is {:?}, but the model's keys make it {expected:?}", tensor.dimensions)));
    }
    Ok(())
}

impl Builder<'_> {
    /// `name` is a tensor's whole name, as in `ssm_dt.bias`; so it is for `vector`, `table` and `ignore`.
    pub fn has(&self, name: &str) -> bool {
        self.files[self.scope.pack].tensors.contains_key(&self.full_name(name))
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

    pub fn gain(&mut self, name: &str, length: u32) -> Result<BufferId> {
        self.vector(&[name, ".weight"].concat(), &[length])
    }

    pub fn matrix(&mut self, name: &str, columns: u32, rows: u32) -> Result<Matrix> {
        let rows = self.rows(name, columns, rows, 1)?;
        Ok(self.single(name, rows))
    }

    pub fn pair(&mut self, columns: u32, merged: Merged) -> Result<[Matrix; 2]> {
        let [first, second] = self.split(columns, &merged, 1)?;
        Ok([self.single(merged.parts[0].0, first), self.single(merged.parts[1].0, second)])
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
        let merged = Merged { whole: "ffn_gate_up_exps", parts: [("ffn_gate_exps", hidden), ("ffn_up_exps", hidden)] };
        let [gate, up] = self.split(width, &merged, count)?;
        let mut parts = [gate, up, self.rows("ffn_down_exps", hidden, width, count)?];
        if self.scope.pack > 0 {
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

    /// A tensor that is left over would change the results: a bias, or a layer of some other kind.
    pub(super) fn refuse_unknown_tensors(&self, draft_file: Option<&Gguf>) -> Result<()> {
        let [file, _] = self.files;
        let layers = self.graph.programs.iter().flat_map(|program| &program.operations);
        let last_layer = layers.filter_map(|operation| operation.layer).max();
        let has_draft_block = file.has_draft_block();
        let spare = |name: &str| {
            let layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')?.0.parse::<u32>().ok());
            // Draft blocks that are not in use, or whose place a draft file takes.
            let replaced = draft_file.is_some() && layer == last_layer;
            let unused = has_draft_block && layer > last_layer;
            replaced || unused || self.known.iter().any(|known| known.contains(name))
        };
        let copied = |name: &str| name.starts_with("token_embd.") || name.starts_with("output.");
        let in_model = file.tensors.values().find(|tensor| !spare(&tensor.name));
        let mut in_draft = draft_file.into_iter().flat_map(|draft| draft.tensors.values());
        match in_model.or_else(|| in_draft.find(|t| !copied(&t.name) && !self.known[1].contains(&t.name))) {
            Some(tensor) => Err(tensor.error(format!(
                "is no part of the {} architecture that the file's keys describe, so the results would be wrong",
                file.architecture
            ))),
            None => Ok(()),
        }
    }

    fn find(&mut self, name: &str) -> Option<Arc<Tensor>> {
        let name = self.full_name(name);
        let tensor = self.files[self.scope.pack].tensors.get(&name)?.clone();
        self.known[self.scope.pack].insert(name);
        Some(tensor)
    }

    fn tensor(&mut self, name: &str) -> Result<Arc<Tensor>> {
        let file = self.files[self.scope.pack];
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
        let shape = Shape { format: tensor.format, rows, columns, scaled: factors.is_some() };
        Ok(Rows { tensor, first: 0, stride: rows, shape, factors })
    }

    fn split(&mut self, columns: u32, merged: &Merged, count: u32) -> Result<[Rows; 2]> {
        let [(first_name, first_rows), (second_name, second_rows)] = merged.parts;
        if !self.has(&[merged.whole, ".weight"].concat()) {
            let first = self.rows(first_name, columns, first_rows, count)?;
            return Ok([first, self.rows(second_name, columns, second_rows, count)?]);
        }
        let whole = self.rows(merged.whole, columns, first_rows + second_rows, count)?;
        let part = |first, rows| Rows { first, shape: Shape { rows, ..whole.shape }, ..whole.clone() };
        Ok([part(0, first_rows), part(first_rows, second_rows)])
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
