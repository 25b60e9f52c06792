//! `--bench`: speeds by the protocol of `tools/bench/peer.py`.

mod batch;
mod kernels;
mod line;
mod profile;
mod speculation;

pub use profile::profile;

use crate::cli::Measuring;
use crate::offload::Tally;
use crate::session::Session;
use crate::{Error, Result, images, random_tokens};
use batch::{Batch, next_tokens};
use line::{DraftCost, ImageCost, Line, Picks, WindowCost};
use serde::Serialize;
use std::sync::Arc;
use std::time::Instant;
use strata_command::console;
use strata_generate::{Capacities, ChatFormat, Model, Sampler};
use strata_image::{Pixels, Tile};
use strata_plan::{Plan, ProgramKind};

const DEFAULT_DEPTH: u32 = 8192;
/// Steps to warm up with, and steps to time.
const DECODE_STEPS: (u32, u32) = (128, 256);
/// Wider steps and drafts get fewer, so that they fit between the deepest published depth and the end of its context.
const EXTRA_STEPS: (u32, u32) = (16, 96);

#[derive(Clone, Debug)]
pub struct Options {
    depths: Vec<u32>,
    window: Option<u32>,
    sequences: Option<u32>,
    /// The most that a sequence reaches.
    positions: u32,
    speculate: bool,
    acceptance: Option<f64>,
    json: bool,
}

impl Options {
    pub fn new(plan: &Plan, flags: &Measuring) -> Result<Self> {
        let &Measuring { window, sequences, speculate, acceptance, json, .. } = flags;
        if acceptance.is_some() && plan.programs.iter().all(|program| program.kind != ProgramKind::Draft) {
            let remedy = "build the plan with --draft FILE";
            return Err(Error::Usage(format!("--acceptance needs a draft block, and this plan has none; {remedy}")));
        }
        let steps = match window {
            _ if flags.profile => profile::DECODE_REPEATS + 1,
            Some(_) => DECODE_STEPS.0 + DECODE_STEPS.1 + EXTRA_STEPS.0 + EXTRA_STEPS.1,
            None => DECODE_STEPS.0 + DECODE_STEPS.1,
        };
        let after = steps + window.map_or(0, |window| window - 1);
        let context = plan.model.context;
        let mut depths = flags.depths.clone();
        if depths.is_empty() {
            depths.push(DEFAULT_DEPTH.min(context.saturating_sub(after)).max(1));
        }
        depths.sort_unstable();
        depths.dedup();
        let deepest = depths[depths.len() - 1];
        let needed = u64::from(deepest) + u64::from(after);
        if needed > u64::from(context) {
            return Err(Error::Unfit(format!(
                "a benchmark at depth {deepest} needs a context of {needed}, and the plan's is {context}; \
                 choose smaller --depths, or build a plan with `--ctx {needed}`"
            )));
        }
        Ok(Self { depths, window, sequences, positions: needed as u32, speculate, acceptance, json })
    }
}

fn rounded(value: f64, decimals: i32) -> f64 {
    (value * 10f64.powi(decimals)).round() / 10f64.powi(decimals)
}

/// Reads the stream up to `depth`, with logits for the last token of each chunk. Gives the seconds that took.
/// Logits would empty a pipeline, so there only the last chunk has them.
fn read_prompt(session: &mut Session, depth: u32) -> Result<f64> {
    let pipelined = session.executor.plan.programs.iter().any(|program| !program.stages.is_empty());
    let mut seconds = 0.0;
    while let count @ 1.. = session.capacities().chunk.min(depth.saturating_sub(session.position(0))) {
        let tokens = next_tokens(session, 0, (2 * count).min(depth - session.position(0)));
        let (tokens, next) = tokens.split_at(count as usize);
        let start = Instant::now();
        session.expect(next);
        session.chunk(tokens)?;
        if !pipelined || session.position(0) >= depth {
            session.head(count - 1, 1, 1)?;
        }
        seconds += start.elapsed().as_secs_f64();
    }
    Ok(seconds)
}

fn mean_seconds((warm_up, timed): (u32, u32), mut step: impl FnMut(u32) -> Result<()>) -> Result<f64> {
    (0..warm_up).try_for_each(&mut step)?;
    let start = Instant::now();
    (warm_up..warm_up + timed).try_for_each(step)?;
    Ok(start.elapsed().as_secs_f64() / f64::from(timed))
}

/// `started` is when the process began.
pub fn bench(session: &mut Session, options: &Options, chat_format: &Arc<ChatFormat>, started: Instant) -> Result<()> {
    let sampler = &mut Sampler::new(chat_format.completion(Vec::new())?.sampling);
    let mut batch = Batch::new(session, options.sequences.unwrap_or(1), options.positions)?;
    batch.step(session, sampler, 1)?;
    let start_s = rounded(started.elapsed().as_secs_f64(), 1);
    // Other tokens than the prompt's, whose n-gram rows would otherwise be cached by the time it is measured.
    let Capacities { chunk, vocabulary, .. } = session.capacities();
    let count = chunk.min(options.depths[0] / 2).max(1);
    session.chunk(&random_tokens::tokens(u32::MAX - count..u32::MAX, vocabulary))?;
    session.head(count - 1, 1, 1)?;
    (0..options.sequences.unwrap_or(1)).try_for_each(|sequence| session.reset(sequence))?;

    let (mut prompt_tokens, mut prompt_seconds) = (0, 0.0);
    for &depth in &options.depths {
        if session.position(0) > depth {
            // The steps at the depth before have passed this one.
            session.reset(0)?;
            (prompt_tokens, prompt_seconds) = (0, 0.0);
        }
        prompt_tokens += depth - session.position(0);
        prompt_seconds += read_prompt(session, depth)?;
        batch.catch_up(session, depth)?;
        let mut warm = Tally::default();
        let step = mean_seconds(DECODE_STEPS, |index| {
            if index == DECODE_STEPS.0 {
                warm = session.executor.offload.tally;
            }
            batch.step(session, sampler, 1)
        })?;
        let cost = |seconds: f64| (rounded(1e3 * seconds, 3), rounded(seconds / step, 3));
        let mut line = Line {
            depth,
            prefill: (f64::from(prompt_tokens) / prompt_seconds).round() as u64,
            vram_mib: used_vram(session).map(|bytes| bytes >> 20),
            decode: rounded(f64::from(batch.width) / step, 1),
            sequences: options.sequences,
            start_s,
            experts: Picks::between(warm, session.executor.offload.tally),
            window: None,
            draft: None,
            speculation: None,
            image: None,
        };
        // A draft writes two positions, which must not be the next sequence's.
        let room = if options.sequences > Some(1) { options.positions } else { session.capacities().context };
        if session.capacities().drafts && session.position(0) + 2 <= room {
            let guesses = random_tokens::tokens(0..EXTRA_STEPS.0 + EXTRA_STEPS.1, session.capacities().vocabulary);
            let draft = |index: u32| Ok(session.draft(0, guesses[index as usize], index % 2)?);
            let (draft_ms, draft_ratio) = cost(mean_seconds(EXTRA_STEPS, draft)?);
            line.draft = Some(DraftCost { draft_ms, draft_ratio });
        }
        if let Some(window) = options.window {
            let (window_ms, window_ratio) = cost(mean_seconds(EXTRA_STEPS, |_| batch.step(session, sampler, window))?);
            line.window = Some(WindowCost { window, window_ms, window_ratio });
        }
        if options.speculate {
            line.speculation = Some(speculation::speculate(session, chat_format, depth, options.acceptance)?);
        }
        line.image = image_cost(session)?;
        print(&line, options.json)?;
    }
    Ok(())
}

fn image_cost(session: &mut Session) -> Result<Option<ImageCost>> {
    let Some(vision) = session.executor.plan.vision.clone() else { return Ok(None) };
    let (lines, side) = (vision.tile_tokens().isqrt(), vision.token_side());
    let (columns, steps) =
        (vision.tile_tokens() / lines, if session.executor.gpus.cards.is_empty() { (0, 1) } else { (1, 8) });
    let rgb = (0..3 * columns * lines * side * side).map(|index| (index % 251) as u8).collect();
    let tile = Tile { serial: 0, columns, lines, pixels: Pixels { width: columns * side, height: lines * side, rgb } };
    session.settle()?;
    let seconds = mean_seconds(steps, |_| images::encode(&mut session.executor, &vision, &tile).map(drop))?;
    Ok(Some(ImageCost { image_tokens: tile.token_count(), image_ms: rounded(1e3 * seconds, 1) }))
}

fn used_vram(session: &Session) -> Option<u64> {
    let cards = &session.executor.gpus.cards;
    let first_on_its_card = |&device: &usize| cards[..device].iter().all(|card| card.ordinal != cards[device].ordinal);
    (0..cards.len())
        .filter(first_on_its_card)
        .filter_map(|device| session.used_vram(device as u32))
        .reduce(|a, b| a + b)
}

fn print(figures: &(impl Serialize + std::fmt::Display), json: bool) -> Result<()> {
    console::print(&if json {
        serde_json::to_string(figures).expect("plain figures serialise")
    } else {
        figures.to_string()
    })
}
