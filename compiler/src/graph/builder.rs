//! Collects a graph's buffers and operations. `tensors.rs` has the methods that make buffers from tensors.

use super::{Graph, Node, Pack, Routine, Storage, Weight};
use crate::Result;
use crate::gguf::Gguf;
use std::collections::{BTreeMap, BTreeSet};
use strata_plan::op::{Embed, Linear, LinearAdd, Matrix, Op, Projection, Residual, RmsNorm, TopK, Update};
use strata_plan::{BufferId, Operation, Ports, ProgramKind};

/// Names given to its methods are relative to the layer last entered.
pub(crate) struct Builder<'a> {
    pub(super) graph: Graph,
    model_file: &'a Gguf,
    /// The model's again, unless the draft block has a file of its own.
    draft_file: &'a Gguf,
    /// The model's again, unless it is building an image encoder.
    encoder_file: &'a Gguf,
    pub(super) scope: Scope,
    /// The buffers that all programs share.
    pub(super) shared: BTreeMap<String, BufferId>,
    /// The tensors that the architecture knows, by pack.
    pub(super) known: BTreeSet<(Pack, String)>,
    chunk_rows: Option<(BufferId, Residual)>,
    operations: Vec<Operation>,
}

#[derive(Clone, Default)]
pub(super) struct Scope {
    pub pack: Pack,
    pub layer: Option<u32>,
    pub prefix: String,
}

impl<'a> Builder<'a> {
    pub(super) fn new(file: &'a Gguf, draft_file: &'a Gguf) -> Result<Self> {
        let mut buffers = Vec::new();
        let mut port = |name: &str, storage| {
            buffers.push(Node { name: name.into(), storage });
            BufferId(buffers.len() as u32 - 1)
        };
        let ports = Ports {
            control: port("control", Storage::Port),
            history: port("history", Storage::Port),
            fault: port("fault", Storage::Port),
            top_k: port("shortlists", Storage::Port),
            logits: port("logits", Storage::Exchange),
            conversations: port("conversations", Storage::Conversations),
        };
        let vocabulary = super::tensors::vocabulary(file)?;
        Ok(Self {
            graph: Graph {
                vocabulary,
                buffers,
                ports,
                vision: None,
                packs: BTreeMap::new(),
                programs: Vec::new(),
                notes: Vec::new(),
            },
            model_file: file,
            draft_file,
            encoder_file: file,
            scope: Scope::default(),
            shared: BTreeMap::new(),
            known: Default::default(),
            chunk_rows: None,
            operations: Vec::new(),
        })
    }

    /// Goes on with a finished graph. Tensors come from the encoder's file, and go to its pack.
    pub(super) fn for_encoder(graph: Graph, model_file: &'a Gguf, encoder_file: &'a Gguf) -> Result<Self> {
        let scope = Scope { pack: Pack::Encoder, ..Scope::default() };
        Ok(Self { graph, encoder_file, scope, ..Self::new(model_file, model_file)? })
    }

    pub fn enter_model(&mut self) {
        self.scope = Scope::default();
    }

    pub fn enter_layer(&mut self, layer: u32) {
        self.scope = Scope { pack: Pack::Model, layer: Some(layer), prefix: format!("blk.{layer}.") };
    }

    /// Tensors now come from the draft block's file, and go to its pack.
    pub fn enter_draft(&mut self, layer: u32) {
        self.enter_layer(layer);
        self.scope.pack = Pack::Draft;
    }

    /// Runs `work` on the model's own tensors, and returns to the present layer.
    pub fn in_model<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let scope = std::mem::take(&mut self.scope);
        let result = work(self);
        self.scope = scope;
        result
    }

    pub fn vocabulary(&self) -> u32 {
        self.graph.vocabulary
    }

    pub fn history(&self) -> BufferId {
        self.graph.ports.history
    }

    pub fn scratch(&mut self, name: &str) -> BufferId {
        self.add(self.full_name(name), Storage::Scratch)
    }

    pub fn recurrent(&mut self, name: &str) -> BufferId {
        self.share(name, |_| Storage::Recurrent)
    }

    pub fn per_position(&mut self, name: &str) -> BufferId {
        self.share(name, |_| Storage::PerPosition)
    }

    pub fn residual(&mut self, streams: u32, width: u32) -> Residual {
        Residual { buffer: self.scratch("residual"), streams, width }
    }

    /// The last few residuals, from which a draft block goes on.
    pub fn hidden_ring(&mut self) -> BufferId {
        self.in_model(|graph| graph.recurrent("hidden"))
    }

    pub fn push(&mut self, name: &str, op: Op) {
        self.operations.push(Operation { name: name.into(), layer: self.scope.layer, op });
    }

    /// Starts a trunk: a residual with the tokens' embeddings in every stream.
    pub fn embed(&mut self, streams: u32, width: u32, scale: f32) -> Result<Residual> {
        self.enter_model();
        let (table, output) = (self.embeddings(width)?, self.residual(streams, width));
        self.push("embed", Op::Embed(Embed { history: self.history(), table, scale, images: None, output }));
        Ok(output)
    }

    pub fn norm(&mut self, name: &str, input: Residual, epsilon: f32) -> Result<BufferId> {
        let (norm_weight, output) = (self.norm_weight(name, input.streams * input.width)?, self.scratch(name));
        self.push("norm", Op::RmsNorm(RmsNorm { input, norm_weight, epsilon, output, output_f32: false }));
        Ok(output)
    }

    /// The same, as a new residual.
    pub fn normalised_residual(&mut self, name: &str, input: Residual, epsilon: f32) -> Result<Residual> {
        let (norm_weight, output) = (self.norm_weight(name, input.streams * input.width)?, self.scratch("hidden"));
        self.push("hidden norm", Op::RmsNorm(RmsNorm { input, norm_weight, epsilon, output, output_f32: true }));
        Ok(Residual { buffer: output, ..input })
    }

    /// A new scratch buffer for what comes of `matrix`, named after it.
    pub fn product(&mut self, matrix: Matrix) -> Projection {
        let name = self.graph.buffers[matrix.buffer.index()].name.trim_end_matches(".weight").to_owned();
        Projection { matrix, output: self.add(name, Storage::Scratch) }
    }

    pub fn projection(&mut self, name: &str, columns: u32, rows: u32) -> Result<Projection> {
        self.matrix(name, columns, rows).map(|matrix| self.product(matrix))
    }

    /// All products of one input belong in one call, since they become one launch.
    pub fn project(&mut self, name: &str, input: BufferId, projections: impl IntoIterator<Item = Projection>) {
        self.push(name, Op::Linear(Linear { input, projections: projections.into_iter().collect(), scale: 1.0 }));
    }

    pub fn project_add(&mut self, name: &str, input: BufferId, matrix: Matrix, update: Update) {
        self.push(name, Op::LinearAdd(LinearAdd { input, matrix, update }));
    }

    /// Ends a head: the logits of `input`, times `scale`, and their shortlists.
    pub fn logits(&mut self, input: BufferId, width: u32, scale: f32) -> Result<()> {
        let vocabulary = self.vocabulary();
        let matrix = if self.scope.pack == Pack::Draft && self.has("nextn.shared_head_head.weight") {
            self.matrix("nextn.shared_head_head", width, vocabulary)?
        } else if self.model_file.tensors.contains_key("output.weight") {
            self.in_model(|graph| graph.matrix("output", width, vocabulary))?
        } else {
            self.embeddings(width)?
        };
        let Ports { logits, top_k, .. } = self.graph.ports;
        self.push(
            "logits",
            Op::Linear(Linear { input, projections: vec![Projection { matrix, output: logits }], scale }),
        );
        self.push("shortlist", Op::TopK(TopK { logits, vocabulary, output: top_k }));
        Ok(())
    }

    pub(super) fn keep_for_next_program(&mut self, scratch: BufferId) {
        self.graph.buffers[scratch.index()] = Node { name: "chunk residual".into(), storage: Storage::ChunkResult };
    }

    /// Starts a program with the rows of the last chunk's residual that a run asks for.
    pub(super) fn rows_of_chunk(&mut self, chunk: Residual) -> Residual {
        let rows = self.residual(chunk.streams, chunk.width);
        self.chunk_rows = Some((chunk.buffer, rows));
        rows
    }

    pub(super) fn end_program(&mut self, kind: ProgramKind, capacity: Option<u32>) {
        let (chunk_rows, operations) = (self.chunk_rows.take(), std::mem::take(&mut self.operations));
        self.graph.programs.push(Routine { kind, capacity, chunk_rows, operations });
        self.enter_model();
    }

    pub(super) fn finish(mut self, draft_file: Option<&Gguf>) -> Result<Graph> {
        self.graph.notes = self.check_unused_tensors(draft_file)?;
        Ok(self.graph)
    }

    pub(super) fn file(&self, pack: Pack) -> &'a Gguf {
        match pack {
            Pack::Model => self.model_file,
            Pack::Draft => self.draft_file,
            Pack::Encoder => self.encoder_file,
        }
    }

    pub(super) fn full_name(&self, name: &str) -> String {
        [&self.scope.prefix, name].concat()
    }

    /// The one buffer of this name, made on its first use.
    pub(super) fn share(&mut self, name: &str, storage: impl FnOnce(&mut Self) -> Storage) -> BufferId {
        let name = self.full_name(name);
        if let Some(&buffer) = self.shared.get(&name) {
            return buffer;
        }
        let storage = storage(self);
        let buffer = self.add(name.clone(), storage);
        self.shared.insert(name, buffer);
        buffer
    }

    pub(super) fn weight(&mut self, name: &str, source: super::Source) -> BufferId {
        self.share(name, |builder| {
            let (pack, name) = (builder.scope.pack, builder.full_name(name));
            let weights = builder.graph.packs.entry(pack).or_default();
            weights.push(Weight { name, source });
            Storage::Packed { pack, index: weights.len() - 1 }
        })
    }

    fn add(&mut self, name: String, storage: Storage) -> BufferId {
        self.graph.buffers.push(Node { name, storage });
        BufferId(self.graph.buffers.len() as u32 - 1)
    }
}
