//! How a plan's layers and experts share each GPU's memory.

use std::collections::BTreeSet;
use strata_plan::{BufferId, Place, Plan, Role};

/// One GPU's, in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Vram {
    /// What is left for layers, with no expert on the GPU.
    pub for_layers: f64,
    /// What a chunk's scratch takes, which holds cached experts between prompts.
    pub scratch: f64,
    /// What holds experts in this plan.
    pub experts: f64,
    /// The part of that which a chunk's scratch leaves alone.
    pub experts_in_prefill: f64,
}

/// Also gives what each of the trunk's `layers` takes, without its routed experts.
pub(super) fn survey(plan: &Plan, layers: usize) -> (Vec<Vram>, Vec<f64>) {
    let on_gpu = |buffer: BufferId| match plan.arenas[plan.buffers[buffer.index()].arena as usize].place {
        Place::Gpu { device } => Some(device as usize),
        _ => None,
    };
    let (mut gpus, mut layer_bytes) = (vec![Vram::default(); plan.target.devices.len()], vec![0.0; layers]);
    let mut seen = BTreeSet::new();
    for operation in &plan.programs[0].operations {
        let Some(layer) = operation.layer.and_then(|layer| layer_bytes.get_mut(layer as usize)) else { continue };
        for id in operation.op.operands().iter().map(|operand| operand.buffer).filter(|&id| seen.insert(id)) {
            let (buffer, Some(device)) = (&plan.buffers[id.index()], on_gpu(id)) else { continue };
            if operation.op.routed().is_some_and(|routed| routed.experts == id) {
                gpus[device].experts += buffer.bytes as f64;
            } else if buffer.role != Role::Scratch {
                *layer += buffer.bytes as f64;
                gpus[device].for_layers += buffer.bytes as f64;
            }
        }
    }
    let scratch = plan.buffers.iter().filter(|buffer| buffer.role == Role::Scratch);
    let has_scratch: BTreeSet<_> = scratch.map(|buffer| buffer.arena).collect();
    for (device, gpu) in gpus.iter_mut().enumerate() {
        let (mut scratch_end, mut caches_end, mut caches) = (0, 0, 0);
        for (_, buffer) in (0..).map(BufferId).zip(&plan.buffers).filter(|(id, _)| on_gpu(*id) == Some(device)) {
            match buffer.role {
                Role::Scratch | Role::Exchange if has_scratch.contains(&buffer.arena) => {
                    scratch_end = scratch_end.max(buffer.offset + buffer.bytes)
                }
                // The draft block's slots do nothing for the trunk.
                Role::Slots { experts, .. } if seen.contains(&experts) => {
                    caches_end = caches_end.max(buffer.offset + buffer.bytes);
                    caches += buffer.bytes;
                }
                _ => {}
            }
        }
        let spare = plan.target.devices[device].budget_bytes as f64 - plan.device_bytes(device as u32) as f64;
        gpu.experts_in_prefill = gpu.experts + caches_end.saturating_sub(scratch_end) as f64;
        gpu.for_layers += spare + gpu.experts_in_prefill;
        gpu.experts += caches as f64;
        gpu.scratch = scratch_end as f64;
    }
    (gpus, layer_bytes)
}
