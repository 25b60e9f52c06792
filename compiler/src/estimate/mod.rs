//! Predicts how fast a plan decodes and reads prompts. `docs/estimates.md` has the model, and how far off it is.

mod hardware;
#[cfg(test)]
mod measured;
mod times;
mod vram;
mod work;

pub use hardware::Hardware;
pub use times::DISK_BYTES_PER_SECOND;

use serde::Serialize;
use std::ops::Range;
use strata_command::units::grouped;
use strata_plan::{Place, Plan, ProgramKind};
use vram::Vram;
use work::{Experts, Layer};

/// Decoding is estimated at this position, and prefill as the mean up to it, as `strata-run --bench` measures them.
pub const DEPTH: u32 = 8192;
/// The request whose time is compared.
pub const PROMPT_TOKENS: u32 = 32_768;
pub const ANSWER_TOKENS: u32 = 2048;
/// The chunks of that prompt, over which a pipeline of GPUs fills and drains.
const PIPELINED_CHUNKS: f64 = 4.0;

/// Tokens a second, for one sequence and without speculation.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub decode: f64,
    pub prefill: f64,
}

impl Estimate {
    pub fn request_seconds(self) -> f64 {
        f64::from(PROMPT_TOKENS) / self.prefill + f64::from(ANSWER_TOKENS) / self.decode
    }

    /// To three digits, which is already more than it knows.
    pub fn rounded(self) -> Self {
        let round = |speed: f64| format!("{speed:.2e}").parse().unwrap_or(speed);
        Self { decode: round(self.decode), prefill: round(self.prefill) }
    }

    /// Decode, then prefill.
    pub fn for_people(self) -> [String; 2] {
        let Self { decode, prefill } = self.rounded();
        [decode, prefill].map(|speed| if speed < 10.0 { format!("{speed:.1}") } else { grouped(speed.round() as u64) })
    }
}

/// The share of a token's experts that are cached, when the cache holds the most used `share` of them all. It is within
/// 4 points of the measured runs, and of figures published for Qwen3.8-Flash-Next: 64% for 17%, and 87% for 31%.
pub fn expected_hit_rate(share: f64) -> f64 {
    1.0 - (1.0 - share.clamp(0.0, 1.0)).powi(6)
}

/// What one plan shows about its model, from which other cuts are estimated too, without laying them out.
pub struct CostModel {
    hardware: Hardware,
    layers: Vec<Layer>,
    /// It follows the last layer.
    head: Layer,
    /// Of VRAM, without routed experts.
    layer_bytes: Vec<f64>,
    vram: Vec<Vram>,
    shares: Vec<Range<u32>>,
    chunk: f64,
    offloads: bool,
    /// The share of the experts on disk that the file cache has room for.
    file_cached: f64,
}

/// The bytes of experts on one GPU.
#[derive(Clone, Copy)]
struct Held {
    in_decode: f64,
    in_prefill: f64,
}

impl CostModel {
    /// `shares` are the layers of each GPU in `plan`. A GPU after those is a peer.
    pub fn new(plan: &Plan, shares: Vec<Range<u32>>, hardware: Hardware) -> Self {
        let count = shares.last().map_or(0, |last| last.end) as usize;
        let (mut layers, (vram, layer_bytes)) = (work::survey(plan, count), vram::survey(plan, count));
        let head = layers.pop().expect("there is one more than the layers");
        let prefill = plan.programs.iter().find(|program| program.kind == ProgramKind::Prefill);
        let on_disk = layers.iter().filter_map(|layer| layer.experts).filter(is_on_disk).map(all_bytes).sum::<f64>();
        let spare_ram = plan.target.host.budget_bytes.saturating_sub(plan.host_bytes()) as f64;
        Self {
            hardware,
            layers,
            head,
            layer_bytes,
            vram,
            shares,
            chunk: prefill.expect("every plan has one").capacity.min(DEPTH).into(),
            offloads: plan.offloaded_experts().next().is_some(),
            file_cached: (spare_ram / on_disk.max(1.0)).min(1.0),
        }
    }

    /// For the plan as it is.
    pub fn estimate(&self) -> Estimate {
        let held = |vram: &Vram| Held { in_decode: vram.experts, in_prefill: vram.experts_in_prefill };
        self.with_shares(&self.shares, &self.vram.iter().map(held).collect::<Vec<_>>(), self.offloads)
    }

    /// For other shares: the bytes that the worst GPU lacks, and the seconds that the request takes.
    pub fn predict(&self, shares: &[Range<u32>]) -> (f64, f64) {
        let (mut short, mut offloads, mut held) = (0.0_f64, false, Vec::new());
        for (share, vram) in shares.iter().zip(&self.vram) {
            let spare = vram.for_layers - part(&self.layer_bytes, share).iter().sum::<f64>();
            short = short.max(-spare);
            offloads |= spare < self.expert_bytes(share);
            held.push(Held { in_decode: spare + vram.scratch, in_prefill: spare });
        }
        (short, self.with_shares(shares, &held, offloads).request_seconds())
    }

    fn expert_bytes(&self, share: &Range<u32>) -> f64 {
        part(&self.layers, share).iter().filter_map(|layer| layer.experts).map(all_bytes).sum()
    }

    fn with_shares(&self, shares: &[Range<u32>], held: &[Held], offloads: bool) -> Estimate {
        let Hardware { gpus, host } = &self.hardware;
        let peer = gpus.get(shares.len()).zip(held.get(shares.len()));
        let all = || self.layers.iter().chain([&self.head]);
        let mut token = all().map(|layer| host.decode_seconds(&layer.decode)).sum::<f64>();
        token += host.crossing_seconds() * (shares.len() - 1) as f64;
        let mut stages = Vec::new();
        for ((share, gpu), held) in shares.iter().zip(gpus).zip(held) {
            let head = (share.end as usize == self.layers.len()).then_some(&self.head);
            let layers = part(&self.layers, share);
            token += layers.iter().chain(head).map(|layer| gpu.decode_seconds(&layer.decode)).sum::<f64>();
            let computing = layers.iter().chain(head).map(|layer| gpu.prefill_seconds(&layer.prefill)).sum();

            let (total, mut streaming) = (self.expert_bytes(share).max(1.0), 0.0);
            let extra = layers.iter().filter_map(|layer| layer.experts).map(|each| each.extra_cached * all_bytes(each));
            let least_cached = (held.in_decode - extra.sum::<f64>()) / total;
            for layer in layers.iter().filter(|_| offloads) {
                let Some(experts) = layer.experts else { continue };
                let cached = least_cached + experts.extra_cached;
                let hits = expected_hit_rate(cached);
                let all_hits = peer.map_or(hits, |(_, more)| expected_hit_rate(cached + more.in_decode / total));
                let (used_bytes, on_peer) = (experts.used * experts.bytes_each, all_hits - hits);
                let asks_peer = (1.0 - (1.0 - on_peer).powf(experts.used)) * host.crossing_seconds();
                let peer_seconds = peer.map_or(0.0, |(peer, _)| asks_peer + peer.reading_seconds(on_peer * used_bytes));
                let on_gpu = gpu.decode_seconds(&layer.decode);
                token += host.miss_seconds(&experts, 1.0 - all_hits, gpu, on_gpu).max(peer_seconds);

                let chosen = 1.0 - (1.0 - experts.used / experts.count).powf(self.chunk);
                let missing = chosen * all_bytes(experts) * (1.0 - held.in_prefill / total).clamp(0.0, 1.0);
                streaming += host.streaming_seconds(missing, experts.pinned, gpu);
                if is_on_disk(&experts) {
                    let cold = 1.0 - expected_hit_rate(self.file_cached).max(all_hits);
                    token += cold * used_bytes / DISK_BYTES_PER_SECOND;
                    streaming += (1.0 - self.file_cached) * missing / DISK_BYTES_PER_SECOND;
                }
            }
            stages.push(times::overlapped(computing, streaming));
        }
        // The first chunk passes every stage, and each further one adds the slowest.
        let slowest = stages.iter().copied().fold(0.0, f64::max);
        let on_cpu = all().map(|layer| host.prefill_seconds(&layer.prefill)).sum::<f64>();
        let chunk = on_cpu + slowest + (stages.iter().sum::<f64>() - slowest) / PIPELINED_CHUNKS;
        Estimate { decode: token.recip(), prefill: self.chunk / chunk }
    }
}

fn part<'a, T>(by_layer: &'a [T], share: &Range<u32>) -> &'a [T] {
    &by_layer[share.start as usize..share.end as usize]
}

fn is_on_disk(experts: &Experts) -> bool {
    matches!(experts.home, Place::Mapped { .. })
}

fn all_bytes(experts: Experts) -> f64 {
    experts.count * experts.bytes_each
}
