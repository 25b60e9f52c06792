//! A model as programs of operations over named buffers. It depends on no target, context or option.

mod builder;
mod encoder;
mod tensors;
mod unused;
mod weight;

pub(crate) use builder::Builder;
pub(crate) use encoder::{embedding_width, with_encoder};
pub(crate) use tensors::Merged;
pub(crate) use weight::{Join, Joined, Rows, Source, Weight};

use crate::Result;
use crate::arch::Keys;
use crate::gguf::{Gguf, Tensor};
use std::collections::BTreeMap;
use std::sync::Arc;
use strata_plan::abi::MAX_ROLLBACK;
use strata_plan::op::{KeepHidden, Op, Residual};
use strata_plan::{BufferId, Operation, Ports, ProgramKind, Vision};

const DECODE_CAPACITIES: [u32; 3] = [1, 4, MAX_ROLLBACK];

/// An architecture. Its methods are called once for each program that they are part of.
pub(crate) trait Network {
    /// From the tokens to the residual after the last layer.
    fn trunk(&self, graph: &mut Builder) -> Result<Residual>;

    /// From that residual to the logits.
    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()>;

    /// From that residual to the hidden state that a draft block goes on from.
    fn hidden(&self, _graph: &mut Builder, residual: Residual) -> Result<Residual> {
        Ok(residual)
    }

    /// The draft block in the file of `keys`, which is the model's own or a draft file.
    fn drafter(&self, _keys: Keys) -> Result<Option<Box<dyn Drafter>>> {
        Ok(None)
    }
}

pub(crate) trait Drafter {
    /// Fills the block's caches for the run's tokens. `hidden` is the trunk's, unless the run has one token.
    fn follow(&self, graph: &mut Builder, hidden: Option<BufferId>) -> Result<()>;

    /// Runs the whole block on one token, and returns its residual.
    fn guess(&self, graph: &mut Builder) -> Result<Residual>;

    /// From that residual to the hidden state that the next guess goes on from.
    fn hidden(&self, _graph: &mut Builder, residual: Residual) -> Result<Residual> {
        Ok(residual)
    }

    /// From that residual to the logits.
    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()>;
}

/// A file of repacked weights. A plan lists those that it has in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pack {
    #[default]
    Model,
    Draft,
    Encoder,
}

impl Pack {
    pub fn arena_name(self) -> &'static str {
        match self {
            Self::Model => "weights",
            Self::Draft => "draft weights",
            Self::Encoder => "image encoder",
        }
    }
}

#[derive(Clone)]
pub(crate) struct Graph {
    pub vocabulary: u32,
    pub buffers: Vec<Node>,
    pub ports: Ports,
    pub vision: Option<Vision>,
    /// The weights of each pack, in the order of first use.
    pub packs: BTreeMap<Pack, Vec<Weight>>,
    pub programs: Vec<Routine>,
    /// Sentences on what the files hold that is left out.
    pub notes: Vec<String>,
}

/// A program before lowering. Its KV caches are f16.
#[derive(Clone)]
pub(crate) struct Routine {
    pub kind: ProgramKind,
    /// `None` for a chunk, whose size is an option.
    pub capacity: Option<u32>,
    /// If it starts from some rows of the last chunk: that chunk's residual, and where they are gathered.
    pub chunk_rows: Option<(BufferId, Residual)>,
    pub operations: Vec<Operation>,
}

/// A buffer before it has a size and a place.
#[derive(Clone)]
pub(crate) struct Node {
    pub name: String,
    pub storage: Storage,
}

#[derive(Clone)]
pub(crate) enum Storage {
    /// `Graph::packs[&pack][index]`.
    Packed {
        pack: Pack,
        index: usize,
    },
    /// Read from its shard by the host.
    InPlace(Arc<Tensor>),
    /// Belongs to one program.
    Scratch,
    Recurrent,
    PerPosition,
    /// Passed between programs on the device that computes.
    Exchange,
    /// The same, but only from a chunk to the head that follows it.
    ChunkResult,
    /// Passed between programs and the runtime.
    Port,
    Conversations,
}

pub(crate) fn build(
    file: &Gguf,
    draft_file: Option<&Gguf>,
    network: &dyn Network,
    drafter: Option<&dyn Drafter>,
) -> Result<Graph> {
    let mut graph = Builder::new(file, draft_file.unwrap_or(file))?;
    let keep_hidden = |graph: &mut Builder, input| {
        let ring = graph.hidden_ring();
        graph.push("keep hidden", Op::KeepHidden(KeepHidden { input, ring }));
    };
    let follow = |graph: &mut Builder, residual: Residual, one_token: bool| -> Result<()> {
        if let Some(drafter) = drafter {
            let hidden = graph.in_model(|graph| network.hidden(graph, residual))?;
            drafter.follow(graph, (!one_token).then_some(hidden.buffer))?;
            keep_hidden(graph, hidden);
        }
        Ok(())
    };

    for capacity in DECODE_CAPACITIES {
        let residual = network.trunk(&mut graph)?;
        graph.enter_model();
        network.head(&mut graph, residual)?;
        follow(&mut graph, residual, capacity == 1)?;
        graph.end_program(ProgramKind::Decode, Some(capacity));
    }

    let residual = network.trunk(&mut graph)?;
    graph.keep_for_next_program(residual.buffer);
    follow(&mut graph, residual, false)?;
    graph.end_program(ProgramKind::Prefill, None);

    let rows = graph.rows_of_chunk(residual);
    network.head(&mut graph, rows)?;
    graph.end_program(ProgramKind::Head, Some(MAX_ROLLBACK));

    if let Some(drafter) = drafter {
        let residual = drafter.guess(&mut graph)?;
        let hidden = drafter.hidden(&mut graph, residual)?;
        keep_hidden(&mut graph, hidden);
        drafter.head(&mut graph, residual)?;
        graph.end_program(ProgramKind::Draft, Some(1));
    }
    graph.finish(draft_file)
}
