//! Scripts of runs that take a plan through its programs and their corner cases.

use crate::executor::{Executor, Run};
use crate::{Result, stream};
use strata_plan::{Plan, ProgramKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Clears the state, and goes on from this position as though the records before it were there.
    Restart(u32),
    /// Reads prompt up to this position, unobserved.
    FeedTo(u32),
    /// A chunk, then the head on some of its rows.
    Chunk(u32),
    Window {
        tokens: u32,
        kept: u32,
    },
    /// A guess at the next token and one at the token after, if the plan has a draft block.
    Draft,
}

/// Largest first.
pub fn window_capacities(plan: &Plan) -> Vec<u32> {
    let windows = plan.programs.iter().filter(|program| program.kind == ProgramKind::Window);
    let mut capacities: Vec<_> = windows.map(|program| program.capacity).collect();
    capacities.sort_unstable_by(|a, b| b.cmp(a));
    capacities
}

/// Readies each run and has `carry_out` do it. `salt` picks other tokens. A move that would pass the end of the context
/// starts over from position 0. Leaves the state clear.
pub fn play(
    executor: &mut Executor,
    moves: &[Move],
    salt: u32,
    mut carry_out: impl FnMut(&mut Executor, Run) -> Result<()>,
) -> Result<()> {
    let (context, vocabulary) = (executor.plan.model.context, executor.plan.model.vocabulary);
    let (chunk, head) = (executor.capacity(ProgramKind::Chunk), executor.capacity(ProgramKind::Head));
    // Tokens follow the stream and not the position, so that those taken back are replaced by others.
    let mut read = salt << 24;
    let mut ready = |executor: &Executor, kind, position: &mut u32, count: u32| {
        if *position + count > context {
            executor.clear_state()?;
            *position = 0;
        }
        read += count;
        executor.set_tokens(kind, *position, &stream::tokens(read - count..read, vocabulary))
    };
    let mut position = 0;
    for &next in moves {
        match next {
            Move::Restart(start) => {
                executor.clear_state()?;
                position = start;
            }
            Move::FeedTo(end) => {
                while position < end.min(context) {
                    let count = chunk.min(end.min(context) - position);
                    let run = ready(executor, ProgramKind::Chunk, &mut position, count)?;
                    executor.run(run)?;
                    position += count;
                }
            }
            Move::Chunk(tokens) => {
                let tokens = tokens.min(chunk).min(context);
                let run = ready(executor, ProgramKind::Chunk, &mut position, tokens)?;
                carry_out(executor, run)?;
                position += tokens;
                if let rows @ 1.. = head.min(tokens) {
                    let stride = tokens / rows;
                    let run = executor.set_rows(tokens - 1 - (rows - 1) * stride, stride, rows)?;
                    carry_out(executor, run)?;
                }
            }
            Move::Window { tokens, kept } => {
                let run = ready(executor, ProgramKind::Window, &mut position, tokens)?;
                carry_out(executor, run)?;
                position += kept;
            }
            Move::Draft if executor.capacity(ProgramKind::Draft) > 0 => {
                for mut at in position..context.min(position + 2) {
                    let run = ready(executor, ProgramKind::Draft, &mut at, 1)?;
                    carry_out(executor, run)?;
                }
            }
            Move::Draft => {}
        }
    }
    executor.clear_state()
}
