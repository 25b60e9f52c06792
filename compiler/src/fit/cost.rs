//! Estimates how long a plan takes to read and to answer, in order to compare ways of using several GPUs.
//!
//! The rates are round figures from published reports, not measurements of this runtime. They serve to rank plans.

use super::experts::expected_hit_rate;
use serde::Serialize;
use std::collections::BTreeSet;
use std::ops::Range;
use strata_kernels::accesses;
use strata_kernels::weights::layout::expert_bytes;
use strata_plan::op::Op;
use strata_plan::{Action, BufferId, Cpu, Device, Os, Place, Plan, Program, ProgramKind, Role};

/// The request whose time is compared.
pub const PROMPT_TOKENS: u32 = 32_768;
pub const ANSWER_TOKENS: u32 = 2048;

/// The share of its nominal bandwidth that a GPU reaches in decoding.
const BANDWIDTH_SHARE: f64 = 0.6;
const LAUNCH_SECONDS: f64 = 2e-6;
/// What prompts get out of one multiprocessor.
const FLOPS_PER_MULTIPROCESSOR: f64 = 4e11;
/// A board with two cards usually gives each eight lanes.
const LINK_BYTES_PER_SECOND: f64 = 12e9;
/// For a layer to ask the host about its picks.
const SERVING_SECONDS: f64 = 10e-6;

fn cpu_bytes_per_second(cpu: Cpu) -> f64 {
    if cpu == Cpu::X86_64 { 8e9 } else { 30e9 }
}

/// For the host to start work on another GPU and learn that it has ended.
fn crossing_seconds(os: Os) -> f64 {
    if os == Os::Windows { 120e-6 } else { 50e-6 }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub prompt_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
}

impl Estimate {
    pub fn request_seconds(self) -> f64 {
        f64::from(PROMPT_TOKENS) / self.prompt_tokens_per_second
            + f64::from(ANSWER_TOKENS) / self.decode_tokens_per_second
    }
}

/// What one layer takes on whichever GPU has it.
#[derive(Clone, Copy, Default)]
struct Layer {
    /// Of VRAM, without its routed experts.
    fixed_bytes: f64,
    /// All its routed experts, and those of one token.
    expert_bytes: f64,
    picked_bytes: f64,
    picks: f64,
    /// The other weights, all of which a token reads.
    dense_bytes: f64,
    launches: f64,
    flops_per_token: f64,
}

/// One GPU's memory.
#[derive(Clone, Copy, Default)]
struct Room {
    /// What is left for layers, with no expert on the GPU.
    for_layers: f64,
    /// What a chunk's scratch takes, which holds experts between prompts if they are in slots.
    scratch: f64,
    /// What holds experts in the plan that was surveyed.
    for_experts: f64,
}

/// What one plan shows about the model and the machine, from which other cuts are estimated without laying them out.
pub struct Survey<'a> {
    plan: &'a Plan,
    layers: Vec<Layer>,
    /// The head, which follows the last layer.
    head: Layer,
    rooms: Vec<Room>,
    shares: Vec<Range<u32>>,
    chunk: f64,
}

impl<'a> Survey<'a> {
    /// `shares` are the layers of each GPU in `plan`. A GPU after those is a peer.
    pub fn new(plan: &'a Plan, shares: Vec<Range<u32>>) -> Self {
        let count = shares.last().map_or(0, |last| last.end) as usize;
        let program = |kind| plan.programs.iter().find(|each| each.kind == kind).expect("every plan has one");
        let (window, chunk) = (program(ProgramKind::Window), program(ProgramKind::Chunk));
        let on_gpu = |buffer: BufferId| match plan.arenas[plan.buffers[buffer.index()].arena as usize].place {
            Place::Gpu { device } => Some(device as usize),
            _ => None,
        };
        // The head and the draft block count as one more layer, which never moves.
        let mut layers = vec![Layer::default(); count + 1];
        let layer_of = |program: &Program, operation: usize| {
            program.operations[operation].layer.map_or(count, |layer| count.min(layer as usize))
        };
        let mut rooms = vec![Room::default(); plan.target.devices.len()];
        let mut seen = BTreeSet::new();
        for (index, operation) in window.operations.iter().enumerate() {
            let (place, routed) = (layer_of(window, index), operation.op.routed());
            let layer = &mut layers[place];
            let looks_up = matches!(operation.op, Op::Embed(_) | Op::DraftInput(_));
            for id in accesses(&operation.op).iter().map(|access| access.buffer).filter(|&id| seen.insert(id)) {
                let (buffer, device) = (&plan.buffers[id.index()], on_gpu(id));
                let bytes = buffer.bytes as f64;
                if let Some(routed) = routed.filter(|routed| routed.experts == id) {
                    layer.expert_bytes += bytes;
                    layer.picks += f64::from(routed.used);
                    layer.picked_bytes += f64::from(routed.used) * expert_bytes(routed) as f64;
                    device.into_iter().for_each(|device| rooms[device].for_experts += bytes);
                } else if let Some(device) = device.filter(|_| buffer.role != Role::Scratch) {
                    layer.dense_bytes += if matches!(buffer.role, Role::Weight(_)) && !looks_up { bytes } else { 0.0 };
                    if place < count {
                        layer.fixed_bytes += bytes;
                        rooms[device].for_layers += bytes;
                    }
                }
            }
        }
        for program in [window, chunk] {
            for step in &program.steps {
                let (Action::Launch(launch), Some(operation)) = (&step.action, step.operation) else { continue };
                let layer = &mut layers[layer_of(program, operation as usize)];
                match program.kind {
                    ProgramKind::Chunk => layer.flops_per_token += launch.flops_per_token as f64,
                    _ => layer.launches += 1.0,
                }
            }
        }
        for (device, room) in rooms.iter_mut().enumerate() {
            let own = (0..).map(BufferId).zip(&plan.buffers).filter(|(id, _)| on_gpu(*id) == Some(device));
            let (mut scratch_end, mut slots_end, mut slots) = (0, 0, 0);
            for (_, buffer) in own {
                match buffer.role {
                    Role::Scratch => scratch_end = scratch_end.max(buffer.offset + buffer.bytes),
                    Role::Slots { .. } => {
                        slots_end = slots_end.max(buffer.offset + buffer.bytes);
                        slots += buffer.bytes;
                    }
                    _ => {}
                }
            }
            let spare = plan.target.devices[device].budget_bytes as f64 - plan.device_bytes(device as u32) as f64;
            room.for_layers += spare + room.for_experts + slots_end.saturating_sub(scratch_end) as f64;
            room.for_experts += slots as f64;
            room.scratch = scratch_end as f64;
        }
        let head = layers.pop().expect("there is one more than the layers");
        Self { plan, layers, head, rooms, shares, chunk: chunk.capacity.into() }
    }

    /// For the plan as it is.
    pub fn estimate(&self) -> Estimate {
        let held: Vec<_> = self.rooms.iter().map(|room| room.for_experts).collect();
        self.estimate_for(&self.shares, &held, self.plan.offloaded_experts().next().is_some())
    }

    /// For other shares: the bytes that the worst GPU lacks, and the seconds that the request takes.
    pub fn predict(&self, shares: &[Range<u32>]) -> (f64, f64) {
        let total = |share, bytes: fn(&Layer) -> f64| self.own(share).iter().map(bytes).sum::<f64>();
        let gpus = || shares.iter().zip(&self.rooms);
        let spare: Vec<_> =
            gpus().map(|(share, room)| room.for_layers - total(share, |each| each.fixed_bytes)).collect();
        let offloads = shares.iter().zip(&spare).any(|(share, &spare)| spare < total(share, |each| each.expert_bytes));
        let held: Vec<_> = gpus().zip(&spare).map(|((_, room), spare)| spare + room.scratch).collect();
        let short = spare.iter().fold(0.0, |short: f64, spare| short.max(-spare));
        (short, self.estimate_for(shares, &held, offloads).request_seconds())
    }

    fn own(&self, share: &Range<u32>) -> &[Layer] {
        &self.layers[share.start as usize..share.end as usize]
    }

    /// `held` is the bytes of experts on each GPU.
    fn estimate_for(&self, shares: &[Range<u32>], held: &[f64], offloads: bool) -> Estimate {
        let (devices, crossing) = (&self.plan.target.devices, crossing_seconds(self.plan.target.host.os));
        let peer = devices.get(shares.len()).zip(held.get(shares.len()));
        let miss_rate = cpu_bytes_per_second(self.plan.target.host.cpu) + LINK_BYTES_PER_SECOND;
        let chunk = self.chunk.min(PROMPT_TOKENS.into());
        let last = &devices[shares.len() - 1];
        let mut token = crossing * (shares.len() - 1) as f64 + dense_seconds(&self.head, last);
        let mut stages = Vec::new();
        for ((share, device), held) in shares.iter().zip(devices).zip(held) {
            let experts = self.own(share).iter().map(|layer| layer.expert_bytes).sum::<f64>().max(1.0);
            let resident = if offloads { (held / experts).clamp(0.0, 1.0) } else { 1.0 };
            let hits = expected_hit_rate(resident);
            let peer_hits = peer.map_or(0.0, |(_, more)| expected_hit_rate(resident + more / experts) - hits);
            for layer in self.own(share) {
                let here = hits * layer.picked_bytes / bandwidth(device);
                let on_host = (1.0 - hits - peer_hits) * layer.picked_bytes / miss_rate;
                let asks_peer = 1.0 - (1.0 - peer_hits).powf(layer.picks);
                let on_peer = peer
                    .map_or(0.0, |(peer, _)| asks_peer * crossing + peer_hits * layer.picked_bytes / bandwidth(peer));
                let serving = if offloads && layer.picks > 0.0 { SERVING_SECONDS } else { 0.0 };
                token += dense_seconds(layer, device) + serving + here.max(on_host).max(on_peer);
            }
            let flops = chunk * self.own(share).iter().map(|layer| layer.flops_per_token).sum::<f64>();
            let computing = flops / (FLOPS_PER_MULTIPROCESSOR * f64::from(device.multiprocessors));
            stages.push(computing.max((1.0 - resident) * experts / LINK_BYTES_PER_SECOND));
        }
        // The first chunk passes every stage, and each further one adds the slowest.
        let further = (f64::from(PROMPT_TOKENS) / chunk).ceil() - 1.0;
        let prompt = stages.iter().sum::<f64>() + further * stages.iter().copied().fold(0.0, f64::max);
        Estimate { prompt_tokens_per_second: f64::from(PROMPT_TOKENS) / prompt, decode_tokens_per_second: 1.0 / token }
    }
}

fn bandwidth(device: &Device) -> f64 {
    BANDWIDTH_SHARE * 1e9 * f64::from(device.gigabytes_per_second.max(1))
}

fn dense_seconds(layer: &Layer, device: &Device) -> f64 {
    layer.dense_bytes / bandwidth(device) + layer.launches * LAUNCH_SECONDS
}
