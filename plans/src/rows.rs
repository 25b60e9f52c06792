//! What one run of a program reads: a table with a row for each token.

use crate::abi::{Control, Row};
use crate::op::Op;
use crate::{Plan, Role};

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment<'a> {
    /// Whose state they use.
    pub sequence: u32,
    /// The cache index of the sequence's position 0.
    pub base: u32,
    /// Of the first token.
    pub position: u32,
    pub tokens: &'a [u32],
    /// Each token's, if they are not three times its position.
    pub rope_positions: Option<&'a [[u32; 3]]>,
}

impl<'a> Segment<'a> {
    /// Text in the first sequence, at the start of the pool.
    pub fn alone(position: u32, tokens: &'a [u32]) -> Self {
        Self { position, tokens, ..Self::default() }
    }

    /// One more than its last cache index.
    fn end(&self) -> u64 {
        u64::from(self.base) + u64::from(self.position) + self.tokens.len() as u64
    }
}

/// The most positions that a run may reach, in all and in one sequence.
#[derive(Clone, Copy, Debug)]
pub struct RowLimits {
    pub sequences: u32,
    pub context: u32,
    pub pool: u32,
    /// Of a base, so that no entry of a per-position buffer belongs to two sequences.
    pub alignment: u32,
}

impl Plan {
    /// The most rows that a run leaves logits for.
    pub fn logit_rows(&self) -> u32 {
        let programs = self.programs.iter().filter(|program| program.kind.is_graph());
        programs.map(|program| program.capacity).max().unwrap_or(0)
    }

    /// How many tokens before its first row a run may read from the history.
    pub fn lookback(&self) -> usize {
        let operations = self.programs.iter().flat_map(|program| &program.operations);
        let reach = |op: &Op| if let Op::NgramGather(gather) = op { gather.multipliers.len() } else { 0 };
        operations.map(|each| reach(&each.op)).max().unwrap_or(0)
    }

    pub fn row_limits(&self) -> RowLimits {
        let spans = self.buffers.iter().filter_map(|buffer| match buffer.role {
            Role::PerPosition { span, .. } => Some(span.max(1)),
            _ => None,
        });
        let alignment = spans.fold(1, |common: u32, span| match common.is_multiple_of(span) {
            true => common,
            false => common.saturating_mul(span),
        });
        RowLimits { sequences: self.model.sequences, context: self.model.context, pool: self.model.pool, alignment }
    }
}

/// Its rows lie within the limits that it was made for, and its sequences share no state and no cache index.
#[derive(Clone, Debug)]
pub struct RowTable {
    control: Control,
    rows: Vec<Row>,
}

impl RowTable {
    pub fn new(segments: &[Segment], limits: RowLimits) -> Result<Self, String> {
        let (mut rows, mut furthest) = (Vec::new(), 0);
        for (index, segment) in segments.iter().enumerate() {
            check(segment, &segments[..index], limits)?;
            let &Segment { sequence, base, position: start, tokens, rope_positions } = segment;
            let (first, count) = (rows.len() as u32, tokens.len() as u32);
            rows.extend((0..count).map(|token| {
                let position = start + token;
                let rope = rope_positions.map_or([position; 3], |all| all[token as usize]);
                Row { sequence, position, cache_index: base + position, first, count, rope }
            }));
            furthest = furthest.max(segment.end() as u32);
        }
        match rows.len() as u32 {
            0 => Err("a run has no tokens".into()),
            tokens => Ok(Self { control: Control { start: furthest - tokens, tokens, ..Control::default() }, rows }),
        }
    }

    /// For a head program, which takes its rows from the last chunk.
    pub fn gathering(mut self, first_row: u32, row_stride: u32) -> Self {
        (self.control.first_row, self.control.row_stride) = (first_row, row_stride);
        self
    }

    pub fn control(&self) -> Control {
        self.control
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The rows of each sequence.
    pub fn segments(&self) -> impl Iterator<Item = &[Row]> {
        self.rows.chunk_by(|one, next| one.first == next.first)
    }
}

fn check(segment: &Segment, others: &[Segment], limits: RowLimits) -> Result<(), String> {
    let (&Segment { sequence, base, position, tokens, rope_positions }, count) = (segment, segment.tokens.len());
    let RowLimits { sequences, context, pool, alignment } = limits;
    let collides = |other: &&Segment| {
        other.sequence == sequence || u64::from(base.max(other.base)) < segment.end().min(other.end())
    };
    Err(if tokens.is_empty() || rope_positions.is_some_and(|all| all.len() != count) {
        format!("sequence {sequence} has no tokens, or not a rope position for each")
    } else if sequence >= sequences {
        format!("there is no sequence {sequence}, only {sequences}")
    } else if u64::from(position) + count as u64 > context.into() {
        format!("{count} tokens at position {position} pass the context of {context}")
    } else if segment.end() > pool.into() || !base.is_multiple_of(alignment) {
        format!("sequence {sequence} takes {base} to {} of a KV pool of {pool}, in {alignment}s", segment.end())
    } else if let Some(other) = others.iter().find(collides) {
        format!("sequences {} and {sequence} of one run share state or a part of the KV pool", other.sequence)
    } else {
        return Ok(());
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: RowLimits = RowLimits { sequences: 3, context: 20, pool: 40, alignment: 4 };

    fn segment(sequence: u32, base: u32, position: u32, count: usize) -> Segment<'static> {
        Segment { sequence, base, position, tokens: &[0; 8][..count], rope_positions: None }
    }

    #[test]
    fn rows_know_their_sequence_and_extents_reach_the_furthest() {
        let turned = Segment { rope_positions: Some(&[[7, 8, 9]]), ..segment(0, 0, 3, 1) };
        let table = RowTable::new(&[segment(2, 24, 10, 2), turned], LIMITS).unwrap();
        let expected = [
            Row { sequence: 2, position: 10, cache_index: 34, first: 0, count: 2, rope: [10; 3] },
            Row { sequence: 2, position: 11, cache_index: 35, first: 0, count: 2, rope: [11; 3] },
            Row { sequence: 0, position: 3, cache_index: 3, first: 2, count: 1, rope: [7, 8, 9] },
        ];
        assert_eq!(table.rows(), expected);
        assert_eq!((table.control().start + table.control().tokens, table.segments().count()), (36, 2));
    }

    #[test]
    fn a_run_that_passes_a_limit_or_touches_another_sequence_is_refused() {
        let sound = segment(0, 8, 6, 2);
        assert!(RowTable::new(&[sound, segment(1, 0, 7, 1), segment(2, 20, 19, 1)], LIMITS).is_ok());
        for (other, words) in [
            (segment(1, 16, 0, 0), "no tokens"),
            (Segment { rope_positions: Some(&[]), ..segment(1, 16, 0, 1) }, "rope position"),
            (segment(3, 16, 0, 1), "no sequence 3"),
            (segment(1, 16, 19, 2), "pass the context"),
            (segment(1, 16, u32::MAX, 2), "pass the context"),
            (segment(1, 24, 16, 1), "KV pool of 40"),
            (segment(1, 18, 0, 1), "in 4s"),
            (segment(0, 16, 0, 1), "share state"),
            (segment(1, 12, 9, 1), "share state or a part"),
            (segment(1, 0, 8, 1), "share state or a part"),
        ] {
            let error = RowTable::new(&[sound, other], LIMITS).unwrap_err();
            assert!(error.contains(words), "{other:?}: {error}");
        }
    }
}
