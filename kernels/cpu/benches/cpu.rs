//! Speed of the CPU's expert products and of repacking, for each weight type and instruction set.
//!
//! `cargo bench -p strata-cpu -- --help` lists the options.

use clap::Parser;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};
use strata_cpu::{Cpu, ExpertJob, InstructionSet, workspace_bytes};
use strata_plan::op::{FeedForward, Matrix, Op, Residual, Routed, Shape, Update, WeightLayout};
use strata_plan::{BufferId, Precision, WeightType};
use strata_quant::layout::{expert_bytes, matrix_bytes};
use strata_quant::{decode_gguf, repack};
use strata_system::Pages;

const WIDTH: u32 = 2560;
/// The nearest to the real model's 640 that every type allows.
const HIDDEN: u32 = 768;
const USED: u32 = 10;
const PROMPT_TOKENS: u32 = 32;

#[derive(Parser)]
struct Options {
    /// Weight types, such as Q2_0 [default: all]
    types: Vec<String>,
    /// Instruction sets [default: the best that this CPU has]
    #[arg(long, value_delimiter = ',')]
    isa: Vec<InstructionSet>,
    /// [default: one for each physical core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Size of the experts that are drawn from; it should be far beyond the caches
    #[arg(long, default_value_t = 2048)]
    mebibytes: u64,
    /// Time for each figure
    #[arg(long, default_value_t = 300)]
    milliseconds: u64,
    /// Keep activations in f32
    #[arg(long)]
    float: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut options = Options::parse();
    if options.isa.is_empty() {
        options.isa.push(InstructionSet::best());
    }
    let name = |format: &WeightType| format!("{format:?}");
    let find = |wanted: &String| {
        let known = WeightType::ALL.into_iter().find(|format| name(format).eq_ignore_ascii_case(wanted));
        known.ok_or_else(|| format!("{wanted} is not one of {:?}", WeightType::ALL))
    };
    let types: Vec<_> = options.types.iter().map(find).collect::<Result<_, _>>()?;
    let threads = options.threads.map_or_else(strata_system::physical_cores, usize::from);
    let precision = if options.float { Precision::Float } else { Precision::Fast };
    let time = Duration::from_millis(options.milliseconds);
    let largest_call = u64::from(USED) * expert_bytes(&routed(WeightType::F32, USED));
    // As in the runtime: huge pages, and pinned workers.
    let mut blobs = Pages::zeroed(largest_call.max(options.mebibytes << 20) as usize)?;
    let shares = strata_system::cpu_shares(threads);

    println!("{threads} threads (repacking: 1), {USED} experts of {WIDTH} x {HIDDEN} a call, medians");
    println!("{:8} {:10} {:>12} {:>13} {:>17}", "type", "set", "repack GB/s", "1 token GB/s", "32 tokens GMAC/s");
    for format in if types.is_empty() { WeightType::ALL.to_vec() } else { types } {
        let rows = plausible_rows(format);
        let mut tiles = vec![0; matrix_bytes(shape(format, HIDDEN, WIDTH)) as usize];
        let repacking = rows.len() as f64 / median_seconds(time / 4, || repack(format, WIDTH, &rows, &mut tiles));
        let mut blob = tiles.repeat(2);
        repack(format, HIDDEN, &rows, &mut tiles);
        blob.extend(tiles);
        let experts = ((options.mebibytes << 20) / blob.len() as u64).max(USED.into()) as u32;
        let routed = routed(format, experts);
        blobs.chunks_exact_mut(blob.len()).take(experts as usize).for_each(|place| place.copy_from_slice(&blob));
        for &set in &options.isa {
            let mut cpu = Cpu::new(threads, set, precision, workspace(&routed))?;
            if let Some(shares) = &shares {
                cpu.on_each_worker(|worker| _ = strata_system::pin_thread(&shares[worker]));
            }
            let [one, many] = [1, PROMPT_TOKENS].map(|tokens| time_experts(&mut cpu, &routed, &blobs, tokens, time));
            let streamed = (u64::from(USED) * expert_bytes(&routed)) as f64 / one;
            let multiplied = f64::from(3 * WIDTH * HIDDEN) * f64::from(USED * PROMPT_TOKENS) / many;
            let [repacking, streamed, multiplied] = [repacking, streamed, multiplied].map(|rate| rate / 1e9);
            println!("{:8} {set:10} {repacking:12.2} {streamed:13.1} {multiplied:17.1}", name(&format));
        }
    }
    Ok(())
}

/// One matrix of random blocks, without the subnormals and infinities that would slow the arithmetic.
fn plausible_rows(format: WeightType) -> Vec<u8> {
    let (mut random, mut blocks, mut values) =
        (fastrand::Rng::with_seed(1), Vec::new(), vec![0.0; format.block().0 as usize]);
    while (blocks.len() as u64) < u64::from(HIDDEN / 16) * format.row_bytes(WIDTH) {
        let block: Vec<u8> = (0..format.block().1).map(|_| random.u8(..)).collect();
        decode_gguf(format, &block, &mut values);
        if values.iter().all(|value| value.abs() < 8.0) && values.iter().any(|value| value.abs() > 1e-3) {
            blocks.extend(block);
        }
    }
    blocks.repeat(16)
}

fn shape(format: WeightType, rows: u32, columns: u32) -> Shape {
    Shape { format, rows, columns, scaled: false, layout: WeightLayout::Tiled }
}

fn routed(format: WeightType, experts: u32) -> Routed {
    let (gate, down, unused) = (shape(format, HIDDEN, WIDTH), shape(format, WIDTH, HIDDEN), BufferId(0));
    let router = Matrix { buffer: unused, shape: shape(WeightType::F32, experts, WIDTH) };
    Routed { router, used: USED, experts: unused, gate, up: gate, down, chosen: unused }
}

fn workspace(routed: &Routed) -> u64 {
    let residual = Residual { buffer: BufferId(0), streams: 1, width: WIDTH };
    let update = Update { residual, weights: None, scale: 1.0 };
    let op = FeedForward { input: BufferId(0), routed: Some(routed.clone()), dense: None, update };
    workspace_bytes(&Op::FeedForward(op), PROMPT_TOKENS, PROMPT_TOKENS)
}

/// Every token goes to the same experts, which are new ones in each call.
fn time_experts(cpu: &mut Cpu, routed: &Routed, blobs: &[u8], tokens: u32, time: Duration) -> f64 {
    let (mut random, mut first) = (fastrand::Rng::with_seed(2), 0);
    let half = |_| half::f16::from_f32(random.i32(..) as f32 / 2f32.powi(36)).to_bits();
    let (input, mut output): (Vec<u16>, _) =
        ((0..tokens * WIDTH).map(half).collect(), vec![0.0; (tokens * WIDTH) as usize]);
    median_seconds(time, || {
        first += USED;
        let job = |i| ExpertJob { token: i / USED, expert: (first + i % USED) % routed.router.shape.rows, weight: 0.1 };
        let jobs: Vec<_> = (0..tokens * USED).map(job).collect();
        cpu.run_experts(routed, blobs, &jobs, &input, &mut output, &mut || ()).expect("the jobs are valid");
    })
}

fn median_seconds(time: Duration, mut work: impl FnMut()) -> f64 {
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < 3 || start.elapsed() < time {
        let before = Instant::now();
        work();
        samples.push(before.elapsed());
    }
    samples.sort();
    samples[samples.len() / 2].as_secs_f64()
}
