//! Adds an image encoder to a model's graph.

use super::{Builder, Graph, Join, Joined, Pack, Source, Storage};
use crate::arch::ImageEncoder;
use crate::gguf::{Gguf, Tensor};
use crate::{Error, Result};
use std::sync::Arc;
use strata_plan::op::{DraftInput, Embed, Matrix, Op, Shape, WeightLayout, padded};
use strata_plan::{BufferId, ProgramKind, VisionPorts, WeightType};

const MAX_ROWS: u64 = 1 << 15;

pub(crate) fn embedding_width(graph: &Graph) -> u32 {
    let width = |op: &Op| if let Op::Embed(embed) = op { Some(embed.output.width) } else { None };
    graph.programs[0].operations.iter().find_map(|each| width(&each.op)).unwrap_or(0)
}

pub(crate) fn with_encoder(graph: Graph, model: &Gguf, file: &Gguf, encoder: &ImageEncoder) -> Result<Graph> {
    let mut builder = Builder::for_encoder(graph, model, file)?;
    let [pixels, encoded, embeddings] =
        ["pixels", "encoded image", "image embeddings"].map(|name| builder.share(name, |_| Storage::Port));
    let vision = encoder.vision(VisionPorts { pixels, encoded, embeddings });
    encoder.build(&mut builder, vision.ports)?;
    builder.end_program(ProgramKind::Encode, Some(vision.tile_tokens()));
    // A file may hold an encoder for sound too.
    let is_needed = |name: &str| !name.starts_with("a.") && !name.starts_with("mm.a.");
    let is_unknown =
        |(name, _): &(&String, _)| is_needed(name) && !builder.known.contains(&(Pack::Encoder, (*name).clone()));
    if let Some((_, tensor)) = file.tensors.iter().find(is_unknown) {
        return Err(
            tensor.error("is no part of the encoder that the file's keys describe, so the results would be wrong")
        );
    }

    let mut graph = builder.graph;
    // A draft program's token is a guess, and so never an image's.
    let readers = graph.programs.iter_mut().filter(|program| program.kind != ProgramKind::Draft);
    for operation in readers.flat_map(|program| &mut program.operations) {
        if let Op::Embed(Embed { images, .. }) | Op::DraftInput(DraftInput { images, .. }) = &mut operation.op {
            *images = Some(embeddings);
        }
    }
    Ok(Graph { vision: Some(vision), ..graph })
}

/// Names are tensors' whole names.
impl Builder<'_> {
    pub fn encoder_error(&self, cause: String) -> Error {
        self.file(Pack::Encoder).error(cause)
    }

    pub fn rows_of(&mut self, name: &str) -> Result<u32> {
        let tensor = self.tensor(name)?;
        match tensor.dimensions[..] {
            [_, rows @ 1..=MAX_ROWS] => Ok(rows as u32),
            _ => Err(tensor.error(format!("is {:?}, but must have 1 to {MAX_ROWS} rows", tensor.dimensions))),
        }
    }

    /// One matrix from tensors of `rows` rows, whose dimensions within a row are `row`. Its columns are [`padded`].
    pub fn joined_matrix(&mut self, names: &[String], join: Join, row: &[u32], rows: u32) -> Result<Matrix> {
        let (tensors, columns) = (self.tensors(names, &[row, &[rows]].concat())?, row.iter().product());
        if let ([name], [_]) = (names, row)
            && padded(columns) == columns
        {
            return self.matrix(name.trim_end_matches(".weight"), columns, rows);
        }
        let (format, count) = (tensors[0].format, tensors.len() as u32);
        let is_alike = tensors.iter().all(|tensor| tensor.format == format) && (join == Join::Stack || count == 1);
        let keeps_format = is_alike && (padded(columns) == columns || format.block().0 == 1);
        let shape = Shape {
            format: if keeps_format { format } else { WeightType::F32 },
            rows: if join == Join::Stack { count * rows } else { rows },
            columns: padded(columns),
            scaled: false,
            layout: WeightLayout::Tiled,
        };
        let source = Source::Joined(Joined { tensors, join, columns, shape: Some(shape) });
        Ok(Matrix { buffer: self.weight(&names[0], source), shape })
    }

    /// One after another.
    pub fn joined_vector(&mut self, names: &[String], length: u32) -> Result<BufferId> {
        let tensors = self.tensors(names, &[length])?;
        Ok(self.weight(&names[0], Source::Joined(Joined { tensors, join: Join::Stack, columns: length, shape: None })))
    }

    fn tensors(&mut self, names: &[String], dimensions: &[u32]) -> Result<Vec<Arc<Tensor>>> {
        let dimensions: Vec<u64> = dimensions.iter().map(|&length| length.into()).collect();
        let tensor = |name: &String| {
            let tensor = self.tensor(name)?;
            super::tensors::expect_shape(&tensor, &dimensions).map(|()| tensor)
        };
        names.iter().map(tensor).collect()
    }
}
