//! Turns a model's graph into a plan for one target, by running the passes: `partition`, `lower` and `memory`.

mod chunk;
mod files;

pub use crate::partition::Placement;
pub use chunk::{CPU_CHUNK, DEFAULT_GPU_CHUNK, default_chunk};
pub(crate) use files::relative;

use crate::lower::{self, Lowered};
use crate::memory::{self, MemoryPlan, Origin};
use crate::model::Model;
use crate::pack::Packs;
use crate::partition::{Buffers, partition};
use crate::{Error, Result};
use std::path::Path;
use strata_cuda::{KernelSource, LONGEST_LAUNCH_SECONDS, TuningOverrides};
use strata_plan::abi::{Abi, MAX_ROLLBACK};
use strata_plan::op::KvFormat;
use strata_plan::{Kernel, Plan, Program, Resources, SamplingDefaults, Step, Target, Text, Vocabulary};

pub const MIN_CONTEXT: u32 = MAX_ROLLBACK;
pub const MAX_CONTEXT: u32 = 1 << 24;
pub const MAX_CHUNK: u32 = 1 << 16;

#[derive(Clone, Debug)]
pub struct Options {
    pub context: u32,
    /// Conversations that are decoded together, and the KV pool that they share, which is at least the context.
    pub sequences: u32,
    pub pool: u32,
    pub kv: KvFormat,
    /// Prompt tokens in one run. It is capped by the context, and by what a display's watchdog allows one launch.
    pub chunk: Option<u32>,
    /// Host memory for the prefix cache.
    pub conversation_bytes: u64,
    pub placement: Placement,
    pub tuning: TuningOverrides,
}

/// All of a plan that can be known from headers alone.
pub struct Layout {
    /// Its sizes are final, but it has no text, cubins, hashes or paths yet.
    pub plan: Plan,
    /// The source of each of the plan's kernels.
    pub sources: Vec<KernelSource>,
    pub chunk: u32,
    /// An upper estimate.
    pub longest_launch_seconds: f64,
    origins: Vec<Origin>,
    /// What each of the plan's buffers is.
    buffers: Buffers,
}

/// The plan's target is `target`, with what its programs take added to the overheads.
pub fn layout(model: &Model, target: &Target, options: &Options) -> Result<Layout> {
    options.placement.check(target.devices.len(), model.layers())?;
    let context = options.context;
    let chunk = options.chunk.unwrap_or_else(|| default_chunk(model, target, MIN_CONTEXT));
    for (name, value, least, most) in [("context", context, MIN_CONTEXT, MAX_CONTEXT), ("chunk", chunk, 1, MAX_CHUNK)] {
        if !(least..=most).contains(&value) {
            return Err(Error::Usage(format!("a {name} of {value} tokens is not possible; give {least} to {most}")));
        }
    }
    let mut chunk = chunk.min(context);

    // The image encoder gets VRAM only where nothing else wants it.
    let (placement, gpu) = (&options.placement, options.placement.encoder_device());
    let may_stream = target.devices.get(gpu as usize).filter(|device| !device.unified && model.has_encoder());
    let mut streams =
        may_stream.is_some() && (placement.offloading.contains(&gpu) || placement.first_cpu_layer.is_some());

    loop {
        let lowered = lower::lower(model, partition(&model.graph, target, options, chunk, streams)?, target, options)?;
        if lowered.longest_launch_seconds > LONGEST_LAUNCH_SECONDS && chunk > MAX_ROLLBACK {
            chunk /= 2;
            continue;
        }
        let memory = memory::plan(&model.graph, &lowered, target, options);
        let layout = assemble(model, lowered, memory, options, chunk);
        if streams || may_stream.is_none_or(|device| layout.plan.device_bytes(gpu) <= device.budget_bytes) {
            return Ok(layout);
        }
        streams = true;
    }
}

fn assemble(model: &Model, lowered: Lowered, memory: MemoryPlan, options: &Options, chunk: u32) -> Layout {
    let Options { context, sequences, pool, .. } = *options;
    let Lowered { buffers, programs, kernels, longest_launch_seconds, .. } = lowered;
    let step = |lower::Step { operation, queue, action, regions }| Step {
        operation,
        queue,
        action,
        accesses: memory.resolve(&regions),
    };
    let program = |lower::Program { kind, capacity, operations, steps, stages }| Program {
        kind,
        capacity,
        operations,
        steps: steps.into_iter().map(step).collect(),
        stages,
    };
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
        format_version: strata_plan::file::FORMAT_VERSION,
        abi: Abi::CURRENT,
        model: strata_plan::Model {
            name: model.name().into(),
            vocabulary: model.vocabulary(),
            context,
            sequences,
            pool,
        },
        programs: programs.into_iter().map(program).collect(),
        kernels: kernels.iter().map(kernel).collect(),
        target: memory.target,
        files: memory.files.iter().map(|origin| files::sized(origin, model)).collect(),
        arenas: memory.arenas,
        buffers: memory.buffers,
        ports: model.graph.ports.clone(),
        text: no_text(),
        vision: model.graph.vision.clone(),
    };
    let sources = kernels.into_iter().map(|(source, _)| source).collect();
    Layout { plan, sources, chunk, longest_launch_seconds, origins: memory.files, buffers }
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
            files::bind(&mut plan, &self.origins, &self.buffers, packs, plan_folder)?;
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
