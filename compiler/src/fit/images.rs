//! What a plan's image encoder costs, for its report.

use serde::Serialize;
use std::collections::BTreeSet;
use strata_command::units::{grouped, size};
use strata_plan::{Place, Plan, ProgramKind, Role};

#[derive(Serialize)]
pub struct ImageCost {
    most_tokens: u32,
    weight_bytes: u64,
    /// Its weights stay in RAM, and pass through the GPU for each image.
    streamed: bool,
    /// It shares these with the scratch of the other programs, and with the expert cache.
    scratch_bytes: u64,
    /// For decoding images and keeping them.
    host_bytes: u64,
}

impl ImageCost {
    pub fn of(plan: &Plan) -> Option<Self> {
        let vision = plan.vision.as_ref()?;
        let encoder = plan.programs.iter().find(|program| program.kind == ProgramKind::Encode)?;
        let used: BTreeSet<_> = encoder.steps.iter().flat_map(|step| &step.accesses).map(|each| each.buffer).collect();
        let buffers = || used.iter().map(|id| &plan.buffers[id.index()]);
        let weights = || buffers().filter(|buffer| matches!(buffer.role, Role::Weight(_)));
        let scratch_ends = buffers().filter(|buffer| buffer.role == Role::Scratch).map(|each| each.offset + each.bytes);
        let ports = [vision.ports.pixels, vision.ports.encoded, vision.ports.embeddings];
        Some(Self {
            most_tokens: vision.most_tokens(),
            weight_bytes: weights().map(|weight| weight.bytes).sum(),
            streamed: weights().any(|weight| plan.arenas[weight.arena as usize].place == Place::Host),
            scratch_bytes: scratch_ends.max().unwrap_or(0),
            host_bytes: vision.host_overhead_bytes()
                + ports.iter().map(|port| plan.buffers[port.index()].bytes).sum::<u64>(),
        })
    }

    pub fn note(&self) -> String {
        let [weights, scratch, host] = [self.weight_bytes, self.scratch_bytes, self.host_bytes].map(size);
        format!(
            "An image has up to {} tokens (--image-tokens). Its encoder has {weights} of weights{}, borrows {scratch} of \
             scratch, and needs {host} of RAM for decoding; --vision none leaves it out.",
            grouped(self.most_tokens),
            if self.streamed { " that stay in RAM" } else { "" },
        )
    }
}
