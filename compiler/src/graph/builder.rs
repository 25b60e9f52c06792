//! Collects a graph's buffers and operations. `tensors.rs` has the methods that make buffers from tensors.

use super::{Graph, Node, Routine, Storage, Weight};
use crate::Result;
use crate::gguf::Gguf;
use std::collections::{BTreeMap, BTreeSet};
use strata_plan::op::{Embed, Matrix, Norm, Op, Product, Project, ProjectAdd, Residual, Shortlist, Update};
use strata_plan::{BufferId, Operation, Ports, ProgramKind};

/// Names given to its methods are relative to the layer last entered.
pub(crate) struct Builder<'a> {
    pub(super) graph: Graph,
    /// The files of the model and of its draft block, by pack.
    pub(super) files: [&'a Gguf; 2],
    pub(super) scope: Scope,
    /// The buffers that all programs share.
    pub(super) shared: BTreeMap<String, BufferId>,
    /// The tensors that the architecture knows, by pack.
    pub(super) known: [BTreeSet<String>; 2],
    operations: Vec<Operation>,
}

#[derive(Clone, Default)]
pub(super) struct Scope {
    pub pack: usize,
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
            shortlists: port("shortlists", Storage::Port),
            logits: port("logits", Storage::Exchange),
            conversations: port("conversations", Storage::Conversations),
        };
        let vocabulary = super::tensors::vocabulary(file)?;
        Ok(Self {
            graph: Graph { vocabulary, buffers, ports, packs: vec![Vec::new()], programs: Vec::new() },
            files: [file, draft_file],
            scope: Scope::default(),
            shared: BTreeMap::new(),
            known: Default::default(),
            operations: Vec::new(),
        })
    }

    pub fn enter_model(&mut self) {
        self.scope = Scope::default();
    }

    pub fn enter_layer(&mut self, layer: u32) {
        self.scope = Scope { pack: 0, layer: Some(layer), prefix: format!("blk.{layer}.") };
    }

    /// Tensors now come from the draft block's file, and go to its pack.
    pub fn enter_draft(&mut self, layer: u32) {
        self.enter_layer(layer);
        self.scope.pack = 1;
        self.graph.packs.resize_with(2, Vec::new);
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
        self.push("embed", Op::Embed(Embed { history: self.history(), table, scale, output }));
        Ok(output)
    }

    pub fn norm(&mut self, name: &str, input: Residual, epsilon: f32) -> Result<BufferId> {
        let (gain, output) = (self.gain(name, input.streams * input.width)?, self.scratch(name));
        self.push("norm", Op::Norm(Norm { input, gain, epsilon, output }));
        Ok(output)
    }

    /// A new scratch buffer for what comes of `matrix`, named after it.
    pub fn product(&mut self, matrix: Matrix) -> Product {
        let name = self.graph.buffers[matrix.buffer.index()].name.trim_end_matches(".weight").to_owned();
        Product { matrix, output: self.add(name, Storage::Scratch) }
    }

    /// All products of one input belong in one call, since they become one launch.
    pub fn project(&mut self, name: &str, input: BufferId, products: impl IntoIterator<Item = Product>) {
        self.push(name, Op::Project(Project { input, products: products.into_iter().collect(), scale: 1.0 }));
    }

    pub fn project_add(&mut self, name: &str, input: BufferId, matrix: Matrix, update: Update) {
        self.push(name, Op::ProjectAdd(ProjectAdd { input, matrix, update }));
    }

    /// Ends a head: the logits of `input`, times `scale`, and their shortlists.
    pub fn logits(&mut self, input: BufferId, width: u32, scale: f32) -> Result<()> {
        let vocabulary = self.vocabulary();
        let matrix = self.in_model(|graph| match graph.has("output.weight") {
            true => graph.matrix("output", width, vocabulary),
            false => graph.embeddings(width),
        })?;
        let Ports { logits, shortlists, .. } = self.graph.ports;
        self.push("logits", Op::Project(Project { input, products: vec![Product { matrix, output: logits }], scale }));
        self.push("shortlist", Op::Shortlist(Shortlist { logits, vocabulary, output: shortlists }));
        Ok(())
    }

    pub(super) fn keep_for_next_program(&mut self, scratch: BufferId) {
        self.graph.buffers[scratch.index()] = Node { name: "chunk residual".into(), storage: Storage::Exchange };
    }

    pub(super) fn end_program(&mut self, kind: ProgramKind, capacity: Option<u32>) {
        self.graph.programs.push(Routine { kind, capacity, operations: std::mem::take(&mut self.operations) });
        self.enter_model();
    }

    pub(super) fn finish(self, draft_file: Option<&Gguf>) -> Result<Graph> {
        self.refuse_unknown_tensors(draft_file)?;
        Ok(self.graph)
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
            builder.graph.packs[pack].push(Weight { name, source });
            Storage::Packed { pack, index: builder.graph.packs[pack].len() - 1 }
        })
    }

    fn add(&mut self, name: String, storage: Storage) -> BufferId {
        self.graph.buffers.push(Node { name, storage });
        BufferId(self.graph.buffers.len() as u32 - 1)
    }
}
