//! Turns a model's graph into a plan for one target: `lower` makes the steps, and `arenas` places the buffers.

mod arenas;
mod files;
mod liveness;
mod lower;
mod offload;
mod operands;
mod paging;
mod peer;
mod placement;
mod split;
mod tiers;

pub use placement::Placement;
pub use tiers::place_experts;

use crate::graph::Node;
use crate::model::Model;
use crate::pack::Packs;
use crate::{Error, Result};
use files::Origin;
use std::path::Path;
use strata_kernels::cuda::KernelSource;
use strata_plan::abi::MAX_WINDOW;
use strata_plan::op::KvFormat;
use strata_plan::{Kernel, Plan, Resources, SamplingDefaults, Target, Text, Vocabulary};

pub const MIN_CONTEXT: u32 = MAX_WINDOW;
pub const MAX_CONTEXT: u32 = 1 << 24;
pub const MAX_CHUNK: u32 = 1 << 16;
pub const DEFAULT_GPU_CHUNK: u32 = 8192;
pub const DEFAULT_CPU_CHUNK: u32 = 512;

#[derive(Clone, Debug)]
pub struct Options {
    pub context: u32,
    pub kv: KvFormat,
    /// Prompt tokens in one run. It is capped by the context.
    pub chunk: Option<u32>,
    /// Host memory for snapshots and parked conversations.
    pub conversation_bytes: u64,
    pub placement: Placement,
}

/// All of a plan that can be known from headers alone.
pub struct Layout {
    /// Its sizes are final, but it has no text, cubins, hashes or paths yet.
    pub plan: Plan,
    /// The source of each of the plan's kernels.
    pub sources: Vec<KernelSource>,
    pub chunk: u32,
    origins: Vec<Origin>,
    /// What each of the plan's buffers is.
    nodes: Vec<Node>,
}

/// The plan's target is `target`, with the CPU's workspace added to the host's overhead.
pub fn layout(model: &Model, target: &Target, options: &Options) -> Result<Layout> {
    options.placement.check(target.devices.len(), model.layers())?;
    let context = options.context;
    let chunk = options.chunk.unwrap_or(if target.devices.is_empty() { DEFAULT_CPU_CHUNK } else { DEFAULT_GPU_CHUNK });
    for (name, value, least, most) in [("context", context, MIN_CONTEXT, MAX_CONTEXT), ("chunk", chunk, 1, MAX_CHUNK)] {
        if !(least..=most).contains(&value) {
            return Err(Error::Usage(format!("a {name} of {value} tokens is not possible; give {least} to {most}")));
        }
    }
    let chunk = chunk.min(context);

    let lowered = lower::lower(model, target, options, chunk)?;
    let memory = arenas::place(&model.graph, &lowered, !target.devices.is_empty(), options);
    let mut target = target.clone();
    target.host.overhead_bytes += lowered.workspace_bytes;
    let kernel = |(source, arch): &(KernelSource, u32)| Kernel {
        name: source.name.into(),
        variant: source.variant.clone(),
        arch: *arch,
        threads: source.threads,
        dynamic_shared_bytes: source.dynamic_shared_bytes,
        resources: Resources::default(),
        image: Vec::new(),
    };
    let plan = Plan {
        model: strata_plan::Model { name: model.name().into(), vocabulary: model.vocabulary(), context },
        kernels: lowered.kernels.iter().map(kernel).collect(),
        target,
        files: memory.origins.iter().map(|origin| origin.placeholder(model)).collect(),
        arenas: memory.arenas,
        buffers: memory.buffers,
        ports: model.graph.ports.clone(),
        programs: lowered.programs,
        text: no_text(),
    };
    let sources = lowered.kernels.into_iter().map(|(source, _)| source).collect();
    Ok(Layout { plan, sources, chunk, origins: memory.origins, nodes: lowered.buffers })
}

impl Layout {
    /// `cubins` are in the order of [`Self::sources`]. Without `packs`, the plan can be verified but not run.
    pub fn finish(
        self,
        text: Text,
        cubins: Vec<(Vec<u8>, Resources)>,
        packs: Option<&Packs>,
        plan_folder: &Path,
    ) -> Result<Plan> {
        let mut plan = Plan { text, ..self.plan };
        if cubins.len() != plan.kernels.len() {
            return Err(Error::Fault(format!("{} cubins were made for {} kernels", cubins.len(), plan.kernels.len())));
        }
        for (kernel, (image, resources)) in plan.kernels.iter_mut().zip(cubins) {
            (kernel.image, kernel.resources) = (image, resources);
        }
        if let Some(packs) = packs {
            files::bind(&mut plan, &self.origins, &self.nodes, packs, plan_folder)?;
        }
        Ok(plan)
    }
}

fn no_text() -> Text {
    let vocabulary = Vocabulary {
        splitter: String::new(),
        tokens: Vec::new(),
        kinds: Vec::new(),
        merges: Vec::new(),
        normalize_nfc: false,
        begin: None,
        add_begin: false,
        ends: Vec::new(),
    };
    Text { vocabulary, chat_template: None, sampling: SamplingDefaults::default() }
}
