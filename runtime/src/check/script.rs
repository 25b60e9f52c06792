//! Scripts of runs that take a plan through its programs and their corner cases.

use super::coding::Coding;
use crate::executor::{Executor, Run};
use crate::{Result, random_tokens};
use strata_plan::abi::{IMAGE_ROW, MAX_ROLLBACK};
use strata_plan::{BufferId, Plan, ProgramKind, RowLimits, Segment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Clears the state, and goes on from this position as though the KV entries before it were there.
    Restart(u32),
    /// Reads prompt up to this position, unobserved.
    FeedTo(u32),
    /// A chunk, then the head on some of its rows.
    Chunk(u32),
    Decode {
        tokens: u32,
        kept: u32,
    },
    /// A guess at the next token and one at the token after, if the plan has a draft block.
    Draft,
    /// Random pixels of up to so many tokens, if the plan has an image encoder.
    Encode(u32),
}

/// An image's tokens in a comparison: more patches than a tile of attention takes, and no whole number of those.
pub const IMAGE_TOKENS: u32 = 35;

/// The cache indices that are left to the sequence that keeps the script's company.
const COMPANION_ENTRIES: u32 = 128;

/// Where the script's sequence lies in the KV pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Base {
    /// Just after its companion. A comparison copies the pool up to its last row.
    Near,
    /// As far as the context allows.
    Far,
}

impl Base {
    pub fn in_pool(self, RowLimits { sequences, context, pool, alignment }: RowLimits) -> u32 {
        let near = if sequences == 1 { 0 } else { COMPANION_ENTRIES.next_multiple_of(alignment).min(pool / 2) };
        let base = if self == Self::Far { near.max(pool - context) } else { near };
        base / alignment * alignment
    }
}

/// Largest first.
pub fn decode_capacities(plan: &Plan) -> Vec<u32> {
    let steps = plan.programs.iter().filter(|program| program.kind == ProgramKind::Decode);
    let mut capacities: Vec<_> = steps.map(|program| program.capacity).collect();
    capacities.sort_unstable_by(|a, b| b.cmp(a));
    capacities
}

/// Readies each run and has `carry_out` do it. `salt` picks other tokens. A move that would pass the end of the context
/// starts over from position 0. Leaves the state clear.
pub fn play(
    executor: &mut Executor,
    moves: &[Move],
    base: Base,
    salt: u32,
    mut carry_out: impl FnMut(&mut Executor, &Run) -> Result<()>,
) -> Result<()> {
    let limits = executor.plan.row_limits();
    let base = base.in_pool(limits);
    let context = limits.context.min(limits.pool - base);
    let (chunk, head) = (executor.capacity(ProgramKind::Prefill), executor.capacity(ProgramKind::Head));
    let mut cursor = Cursor { base, context, position: 0, companion_position: 0, read: salt << 24 };
    for &next in moves {
        match next {
            Move::Restart(start) => cursor.restart(executor, start.saturating_sub(limits.context - context))?,
            Move::FeedTo(end) => {
                while cursor.position < end.min(context) {
                    let count = chunk.min(end.min(context) - cursor.position);
                    let run = cursor.ready(executor, ProgramKind::Prefill, count)?;
                    executor.run(&run)?;
                    cursor.position += count;
                }
            }
            Move::Chunk(tokens) => {
                let tokens = tokens.min(chunk).min(context);
                let run = cursor.ready(executor, ProgramKind::Prefill, tokens)?;
                carry_out(executor, &run)?;
                cursor.position += tokens;
                if let rows @ 1.. = head.min(tokens) {
                    let stride = tokens / rows;
                    let run = executor.set_head_rows(tokens - 1 - (rows - 1) * stride, stride, rows)?;
                    carry_out(executor, &run)?;
                }
            }
            Move::Decode { tokens, kept } => {
                let run = cursor.ready(executor, ProgramKind::Decode, tokens)?;
                carry_out(executor, &run)?;
                cursor.position += kept.min(run.table().rows().last().map_or(0, |row| row.count));
            }
            Move::Draft if executor.capacity(ProgramKind::Draft) > 0 => {
                let end = cursor.position;
                for position in end..context.min(end + 2) {
                    cursor.position = position;
                    let run = cursor.ready(executor, ProgramKind::Draft, 1)?;
                    carry_out(executor, &run)?;
                }
                cursor.position = end;
            }
            Move::Draft => {}
            Move::Encode(tokens) => {
                let Some(vision) = executor.plan.vision.clone() else { continue };
                let tokens = tokens.min(vision.tile_tokens());
                let lines = (1..=tokens.isqrt()).rfind(|&lines| tokens.is_multiple_of(lines)).unwrap_or(1);
                let run = executor.set_tile(tokens / lines, lines)?;
                fill(executor, vision.ports.pixels, tokens * vision.merge.pow(2) * vision.patch_values(), salt)?;
                carry_out(executor, &run)?;
            }
        }
    }
    executor.clear_state()
}

fn fill(executor: &Executor, port: BufferId, halves: u32, seed: u32) -> Result<()> {
    executor.memory.write(executor.memory.buffer(port), 0, &Coding::F16.random(2 * halves as usize, &[seed]))
}

/// The script's sequence is the plan's last. If the plan has others, the first keeps it company in decode steps, from
/// the start of the pool, so that rows are tested which do not start their run.
struct Cursor {
    base: u32,
    /// Short of the plan's if the companion's entries are needed for that.
    context: u32,
    position: u32,
    companion_position: u32,
    /// Tokens follow the stream and not the position, so that those rolled back are replaced by others.
    read: u32,
}

impl Cursor {
    fn restart(&mut self, executor: &Executor, position: u32) -> Result<()> {
        (self.position, self.companion_position) = (position, 0);
        executor.clear_state()
    }

    fn ready(&mut self, executor: &Executor, kind: ProgramKind, rows: u32) -> Result<Run> {
        let (base, context, sequences) = (self.base, self.context, executor.plan.model.sequences);
        if self.position + rows > context {
            self.restart(executor, 0)?;
        }
        let mut tokens = random_tokens::tokens(self.read..self.read + rows, executor.plan.model.vocabulary);
        if let Some(vision) = executor.plan.vision.as_ref().filter(|_| kind != ProgramKind::Draft) {
            tokens.iter_mut().skip(1).step_by(3).take(IMAGE_TOKENS as usize).for_each(|token| *token |= IMAGE_ROW);
            fill(executor, vision.ports.embeddings, rows.min(3 * IMAGE_TOKENS) * vision.width, self.read)?;
        }
        self.read += rows;
        let places: Vec<_> = (self.position..self.position + rows).map(|at| [at, at + at % 5, at + at % 7]).collect();
        let in_image = executor.plan.vision.as_ref().is_some_and(|vision| vision.grid_positions);
        let rope_positions = in_image.then_some(&places[..]);
        let own = Segment { sequence: sequences - 1, base, position: self.position, tokens: &tokens, rope_positions };

        let shared = rows / 2;
        let has_room = self.companion_position + shared <= base.min(context);
        if kind == ProgramKind::Decode && rows > MAX_ROLLBACK && !has_room && self.position > 0 {
            // One sequence cannot fill such a step.
            self.restart(executor, 0)?;
            return self.ready(executor, kind, rows);
        }
        if kind != ProgramKind::Decode || sequences == 1 || shared == 0 || !has_room {
            return executor.set_segments(kind, &[own]);
        }
        let (first, rest) = tokens.split_at(shared as usize);
        let companion = Segment::alone(self.companion_position, first);
        self.companion_position += shared;
        executor.set_segments(
            kind,
            &[companion, Segment { tokens: rest, rope_positions: in_image.then_some(&places[..rest.len()]), ..own }],
        )
    }
}
