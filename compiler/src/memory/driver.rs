//! The VRAM that the driver takes for a plan's programs.

use crate::lower::{Lowered, Step};
use crate::machine::CATALOGUE;
use std::collections::BTreeSet;
use strata_plan::{Action, Queue};

/// Page tables take 8 bytes of VRAM for each 4 KiB of pinned memory.
const BYTES_MAPPED_PER_TABLE_BYTE: u64 = 512;

/// Each GPU loads the kernels and holds the graphs of its own steps, and maps all pinned memory.
pub(super) fn bytes(lowered: &Lowered, gpu: u32, pinned_bytes: u64) -> u64 {
    let (mut kernels, mut graph_steps) = (BTreeSet::new(), 0);
    for program in &lowered.programs {
        let is_own = |step: &&Step| matches!(step.queue, Queue::Gpu { device, .. } if device == gpu);
        for step in program.steps.iter().filter(is_own) {
            graph_steps += usize::from(program.kind.is_graph());
            if let Action::Launch(launch) = &step.action {
                kernels.insert(launch.kernel);
            }
        }
    }
    CATALOGUE.program_bytes(kernels.len(), graph_steps) + pinned_bytes / BYTES_MAPPED_PER_TABLE_BYTE
}
