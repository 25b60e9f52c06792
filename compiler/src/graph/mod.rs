//! A model as programs of operations over named buffers. It depends on no target, context or option.

mod builder;
mod tensors;
mod weight;

pub(crate) use builder::Builder;
pub(crate) use tensors::Merged;
pub(crate) use weight::{Rows, Source, Weight};

use crate::Result;
use crate::gguf::{Gguf, Tensor};
use std::sync::Arc;
use strata_plan::abi::MAX_WINDOW;
use strata_plan::op::{KeepHidden, Op, Pick, Residual};
use strata_plan::{BufferId, Operation, Ports, ProgramKind};

const WINDOW_CAPACITIES: [u32; 3] = [1, 4, MAX_WINDOW];

/// An architecture. Its methods are called once for each program that they are part of.
pub(crate) trait Network {
    /// From the tokens to the residual after the last layer.
    fn trunk(&self, graph: &mut Builder) -> Result<Residual>;

    /// From that residual to the logits.
    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()>;

    /// The draft block in `file`, which is the model's own or a draft file.
    fn drafter(&self, _file: &Gguf) -> Result<Option<Box<dyn Drafter>>> {
        Ok(None)
    }
}

pub(crate) trait Drafter {
    /// Fills the block's caches for the run's tokens. `hidden` is the trunk's residual, unless the run has one token.
    fn follow(&self, graph: &mut Builder, hidden: Option<BufferId>) -> Result<()>;

    /// Runs the whole block on one token, and returns its residual.
    fn guess(&self, graph: &mut Builder) -> Result<Residual>;

    /// From that residual to the logits.
    fn head(&self, graph: &mut Builder, residual: Residual) -> Result<()>;
}

pub(crate) struct Graph {
    pub vocabulary: u32,
    pub buffers: Vec<Node>,
    pub ports: Ports,
    /// The weights of the model, then those of its draft block if it has one, each in the order of first use.
    pub packs: Vec<Vec<Weight>>,
    pub programs: Vec<Routine>,
}

/// A program before lowering. Its caches are f16 and its `Pick` has no rows, until the options are known.
pub(crate) struct Routine {
    pub kind: ProgramKind,
    /// `None` for a chunk, whose size is an option.
    pub capacity: Option<u32>,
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
    /// `Graph::packs[pack][index]`.
    Packed {
        pack: usize,
        index: usize,
    },
    /// Read from its shard by the host.
    InPlace(Arc<Tensor>),
    /// Belongs to one program.
    Scratch,
    /// Scratch in pinned memory, through which one GPU passes a buffer to the next.
    HandOff,
    Recurrent,
    PerPosition,
    /// The same, but kept in pinned memory.
    Paged,
    /// Lists the pages of a paged buffer.
    Directory(BufferId),
    /// Passed between programs on the device that computes.
    Exchange,
    /// Passed between programs and the runtime.
    Port,
    Conversations,
    /// Copies of some of a layer's routed experts, which then live on the host.
    Slots {
        experts: BufferId,
        slot_bytes: u32,
    },
}

pub(crate) fn build(
    file: &Gguf,
    draft_file: Option<&Gguf>,
    network: &dyn Network,
    drafter: Option<&dyn Drafter>,
) -> Result<Graph> {
    let mut graph = Builder::new(file, draft_file.unwrap_or(file))?;
    let keep_hidden = |graph: &mut Builder, input| {
        let recent = graph.hidden_ring();
        graph.push("keep hidden", Op::KeepHidden(KeepHidden { input, recent }));
    };
    let follow = |graph: &mut Builder, residual: Residual, one_token: bool| -> Result<()> {
        if let Some(drafter) = drafter {
            drafter.follow(graph, (!one_token).then_some(residual.buffer))?;
            keep_hidden(graph, residual);
        }
        Ok(())
    };

    for capacity in WINDOW_CAPACITIES {
        let residual = network.trunk(&mut graph)?;
        graph.enter_model();
        network.head(&mut graph, residual)?;
        follow(&mut graph, residual, capacity == 1)?;
        graph.end_program(ProgramKind::Window, Some(capacity));
    }

    let residual = network.trunk(&mut graph)?;
    graph.keep_for_next_program(residual.buffer);
    follow(&mut graph, residual, false)?;
    graph.end_program(ProgramKind::Chunk, None);

    let picked = graph.residual(residual.streams, residual.width);
    graph.push("pick", Op::Pick(Pick { input: residual.buffer, rows: 0, output: picked }));
    network.head(&mut graph, picked)?;
    graph.end_program(ProgramKind::Head, Some(MAX_WINDOW));

    if let Some(drafter) = drafter {
        let residual = drafter.guess(&mut graph)?;
        keep_hidden(&mut graph, residual);
        drafter.head(&mut graph, residual)?;
        graph.end_program(ProgramKind::Draft, Some(1));
    }
    graph.finish(draft_file)
}
