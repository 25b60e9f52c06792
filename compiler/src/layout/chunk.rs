//! How many prompt tokens a plan reads at once, unless the user says or memory is short.

use crate::model::Model;
use strata_cuda::attending_seconds;
use strata_plan::op::Op;
use strata_plan::{Device, ProgramKind, Target};

pub const DEFAULT_GPU_CHUNK: u32 = 8192;
/// A CPU's, and the least that a GPU's shrinks to.
pub const CPU_CHUNK: u32 = 512;
/// A chunk cannot be interrupted, and every start rehearses one at the end of the context.
const MOST_ATTENDING_SECONDS: f64 = 10.0;

/// It is smaller where dense attention over a long context is slow.
pub fn default_chunk(model: &Model, target: &Target, context: u32) -> u32 {
    let chunks = model.graph.programs.iter().filter(|routine| routine.kind == ProgramKind::Prefill);
    let attentions = chunks.flat_map(|routine| &routine.operations).filter_map(|operation| match &operation.op {
        Op::Attention(attention) => Some(attention),
        _ => None,
    });
    let per_token = |device: &Device| attentions.clone().map(|op| attending_seconds(op, device, context)).sum::<f64>();
    let Some(slowest) = target.devices.iter().map(per_token).reduce(f64::max) else { return CPU_CHUNK };
    1 << ((MOST_ATTENDING_SECONDS / slowest) as u32).clamp(CPU_CHUNK, DEFAULT_GPU_CHUNK).ilog2()
}
