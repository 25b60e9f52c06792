//! `--bench`: speeds by the protocol of `tools/peer.py`.

mod kernels;
mod line;
mod profile;

pub use profile::profile;

use crate::cli::Measuring;
use crate::session::Session;
use crate::tiers::Tally;
use crate::{Error, Result, stream};
use line::{DraftCost, Line, Picks, Speculation, WindowCost};
use serde::Serialize;
use std::sync::Arc;
use std::time::Instant;
use strata_command::console;
use strata_generate::{Dialect, Engine, Event, Listener, Model, Progress, Sampler};
use strata_plan::Plan;

const DEFAULT_DEPTH: u32 = 8192;
/// Steps to warm up with, and steps to time.
const DECODE_STEPS: (u32, u32) = (128, 256);
/// Windows and drafts get fewer, so that they fit between the deepest published depth and the end of its context.
const EXTRA_STEPS: (u32, u32) = (16, 96);

#[derive(Clone, Debug)]
pub struct Options {
    depths: Vec<u32>,
    window: Option<u32>,
    speculate: bool,
    json: bool,
}

impl Options {
    pub fn new(plan: &Plan, flags: &Measuring) -> Result<Self> {
        let &Measuring { window, speculate, json, .. } = flags;
        let steps = match window {
            _ if flags.profile => profile::WINDOW_REPEATS + 1,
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
        Ok(Self { depths, window, speculate, json })
    }
}

fn rounded(value: f64, decimals: i32) -> f64 {
    (value * 10f64.powi(decimals)).round() / 10f64.powi(decimals)
}

fn next_tokens(session: &Session, count: u32) -> Vec<u32> {
    stream::tokens(session.position()..session.position() + count, session.capacities().vocabulary)
}

/// Reads the stream up to `depth`, with logits for the last token of each chunk. Gives the seconds that took.
/// Logits would empty a pipeline, so there only the last chunk has them.
fn read_prompt(session: &mut Session, depth: u32) -> Result<f64> {
    let pipelined = session.executor.plan.programs.iter().any(|program| !program.stages.is_empty());
    let mut seconds = 0.0;
    while let count @ 1.. = session.capacities().chunk.min(depth.saturating_sub(session.position())) {
        let tokens = next_tokens(session, count);
        let start = Instant::now();
        session.chunk(&tokens)?;
        if !pipelined || session.position() >= depth {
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

/// Runs a window of the stream, samples from every row, and keeps the first token.
fn decode(session: &mut Session, sampler: &mut Sampler, tokens: u32) -> Result<()> {
    let position = session.position();
    session.window(&next_tokens(session, tokens))?;
    for row in 0..tokens {
        sampler.sample(session, row, position + row + 1)?;
    }
    session.keep(1);
    Ok(())
}

/// `started` is when the process began.
pub fn bench(session: &mut Session, options: &Options, dialect: &Arc<Dialect>, started: Instant) -> Result<()> {
    let sampler = &mut Sampler::new(dialect.completion(Vec::new())?.sampling);
    decode(session, sampler, 1)?;
    let start_s = rounded(started.elapsed().as_secs_f64(), 1);
    read_prompt(session, 1 + session.capacities().chunk.min(options.depths[0] / 2))?;
    session.reset()?;

    let (mut prompt_tokens, mut prompt_seconds) = (0, 0.0);
    for &depth in &options.depths {
        if session.position() > depth {
            // The steps at the depth before have passed this one.
            session.reset()?;
            (prompt_tokens, prompt_seconds) = (0, 0.0);
        }
        prompt_tokens += depth - session.position();
        prompt_seconds += read_prompt(session, depth)?;
        let mut warm = Tally::default();
        let step = mean_seconds(DECODE_STEPS, |index| {
            if index == DECODE_STEPS.0 {
                warm = session.executor.tiers.tally;
            }
            decode(session, sampler, 1)
        })?;
        let cost = |seconds: f64| (rounded(1e3 * seconds, 3), rounded(seconds / step, 3));
        let mut line = Line {
            depth,
            prefill: (f64::from(prompt_tokens) / prompt_seconds).round() as u64,
            vram_mib: used_vram(session).map(|bytes| bytes >> 20),
            decode: rounded(1.0 / step, 1),
            start_s,
            experts: Picks::between(warm, session.executor.tiers.tally),
            window: None,
            draft: None,
            speculation: None,
        };
        if session.capacities().drafts && session.position() + 2 <= session.capacities().context {
            let guesses = stream::tokens(0..EXTRA_STEPS.0 + EXTRA_STEPS.1, session.capacities().vocabulary);
            let draft = |index: u32| Ok(session.draft(guesses[index as usize], index % 2)?);
            let (draft_ms, draft_ratio) = cost(mean_seconds(EXTRA_STEPS, draft)?);
            line.draft = Some(DraftCost { draft_ms, draft_ratio });
        }
        if let Some(window) = options.window {
            let (window_ms, window_ratio) = cost(mean_seconds(EXTRA_STEPS, |_| decode(session, sampler, window))?);
            line.window = Some(WindowCost { window, window_ms, window_ratio });
        }
        if options.speculate {
            line.speculation = Some(speculate(session, dialect, depth)?);
        }
        print(&line, options.json)?;
    }
    Ok(())
}

struct Discard;

impl Listener for Discard {
    fn event(&mut self, _: Event) {}

    fn proceed(&mut self, _: Progress) -> bool {
        true
    }
}

/// Lets the model continue the stream from `depth`, as it would for a request.
fn speculate(session: &mut Session, dialect: &Arc<Dialect>, depth: u32) -> Result<Speculation> {
    let mut request = dialect.completion(stream::tokens(0..depth, session.capacities().vocabulary))?;
    (request.max_tokens, request.ignore_end) = (Some(DECODE_STEPS.0 + DECODE_STEPS.1), true);
    session.reset()?;
    let outcome = Engine::new(session, dialect.clone()).run(request, &mut Discard)?;
    Ok(Speculation {
        speculative_decode: rounded(outcome.decode_speed(), 1),
        drafted: outcome.drafted_tokens,
        accepted: outcome.accepted_tokens,
    })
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
        serde_json::to_string(figures).expect("plain records serialise")
    } else {
        figures.to_string()
    })
}
