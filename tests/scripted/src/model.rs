//! A model that holds the engine to every rule of the [`Model`] trait. Its states and KV entries are hashes of what it
//! has read, so one that is lost, misplaced or another's is a fault.

use crate::script::{FAULT, VOCABULARY};
use crate::sequence::{Sequence, mix};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};
use strata_generate::{Capacities, Fault, Gauges, Idle, MemoryUse, Model, Segment};
use strata_plan::abi::{MAX_ROLLBACK, TopK};

pub const ENTRY_BYTES: u64 = 16;
const ALIGNMENT: u32 = 4;

#[derive(clap::Args, Clone, Copy, Debug)]
pub struct Shape {
    #[arg(long, default_value_t = 32768)]
    pub context: u32,
    #[arg(long, default_value_t = 1)]
    pub sequences: u32,
    /// The context by default.
    #[arg(long)]
    pub pool: Option<u32>,
    #[arg(long, default_value_t = MAX_ROLLBACK)]
    pub rows: u32,
    #[arg(long, default_value_t = 512)]
    pub chunk: u32,
    #[arg(long, default_value_t = 4096)]
    pub state_bytes: u64,
    #[arg(long, default_value_t = 2 << 20)]
    pub conversation_bytes: u64,
    /// The share of its guesses that the draft block gets right. Without it there is no draft block.
    #[arg(long)]
    pub draft_accuracy: Option<f64>,
    #[arg(long, default_value_t = 0)]
    pub chunk_micros: u64,
    /// For one row. Each further row adds a sixth of it, and a draft takes a 24th.
    #[arg(long, default_value_t = 0)]
    pub step_micros: u64,
    /// Those times pass on the model's own clock, and no other does.
    #[arg(skip)]
    pub is_simulated: bool,
    /// The first time that this position is read, the state stops being finite.
    #[arg(long)]
    pub nan_at: Option<usize>,
    /// The draft block's logits are never finite.
    #[arg(long)]
    pub nan_drafts: bool,
    /// The fault is a weight file's, and not the device's.
    #[arg(long)]
    pub file_fault: bool,
    /// The device is lost when it first has nothing to do after a run.
    #[arg(long)]
    pub idle_fault: bool,
}

#[derive(Default)]
pub struct Counts {
    /// The sequences and the rows of each decode step, with how often that was.
    pub steps: BTreeMap<(usize, usize), u64>,
    /// Tokens of chunks and of decode steps, those taken back included.
    pub read: u64,
    pub drafts: u64,
    pub resumes: u64,
    pub moved_entries: u64,
}

/// What may be taken back, or drafted on.
#[derive(Default)]
enum LastRun {
    #[default]
    Other,
    /// Where each sequence was before it.
    Decode(BTreeMap<u32, usize>),
    Draft(u32, Vec<u32>),
}

pub struct Scripted {
    shape: Shape,
    /// Each with its base.
    slots: Vec<(Sequence, usize)>,
    pool: Vec<u64>,
    /// The conversations buffer: at each offset, a size and what was saved.
    saved: BTreeMap<u64, (u64, Vec<u64>)>,
    rows: Vec<Vec<f32>>,
    last_run: LastRun,
    started: Instant,
    pub elapsed: Rc<Cell<Duration>>,
    pub counts: Counts,
}

fn require(holds: bool, rule: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault::new(rule)) }
}

impl Scripted {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            slots: vec![Default::default(); shape.sequences as usize],
            pool: vec![0; shape.pool.unwrap_or(shape.context) as usize],
            saved: BTreeMap::new(),
            rows: Vec::new(),
            last_run: LastRun::Other,
            started: Instant::now(),
            elapsed: Rc::default(),
            counts: Counts::default(),
        }
    }

    fn sequence(&mut self, slot: u32) -> &mut Sequence {
        &mut self.slots[slot as usize].0
    }

    fn write(&mut self, start: usize, entries: &[u64]) {
        self.pool[start..][..entries.len()].copy_from_slice(entries);
        for (sequence, base) in self.slots.iter_mut().filter(|(_, base)| *base < start + entries.len()) {
            sequence.checked = sequence.checked.min(start.saturating_sub(*base));
        }
    }

    fn attend(&mut self, slot: u32, more: usize) -> Result<(), Fault> {
        let (sequence, base) = &mut self.slots[slot as usize];
        let end = sequence.tokens.len() + more;
        require(end <= self.shape.context as usize, "a run went past the context")?;
        require(*base + end <= self.pool.len(), "a run went past the pool")?;
        require(sequence.attend(&self.pool[*base..]), "a KV entry belongs to another conversation")
    }

    fn push(&mut self, slot: u32, token: u32) {
        let (sequence, base) = &mut self.slots[slot as usize];
        let (place, entry) = (*base + sequence.tokens.len(), sequence.push(token));
        self.write(place, &[entry]);
    }

    fn read(&mut self, slot: u32, token: u32) {
        let position = self.position(slot) as usize;
        if self.shape.nan_at.take_if(|at| *at == position).is_some() {
            self.sequence(slot).spoilt.get_or_insert(position);
        }
        self.counts.read += 1;
        self.push(slot, token);
    }

    fn pause(&self, micros: u64) {
        match Duration::from_micros(micros) {
            time if self.shape.is_simulated => self.elapsed.set(self.elapsed.get() + time),
            time => std::thread::sleep(time),
        }
    }

    /// For a copy, which must start at a multiple of the alignment.
    fn stretch(&mut self, start: u32, length: usize) -> Result<Range<usize>, Fault> {
        self.last_run = LastRun::Other;
        let range = start as usize..start as usize + length;
        require(start.is_multiple_of(ALIGNMENT) && range.end <= self.pool.len(), "a copy is out of place")?;
        Ok(range)
    }

    fn save(&mut self, offset: u64, bytes: u64, contents: Vec<u64>) -> Result<(), Fault> {
        let is_inside = offset.is_multiple_of(256) && offset + bytes <= self.shape.conversation_bytes;
        require(is_inside, "a save is out of bounds")?;
        self.last_run = LastRun::Other;
        self.saved.retain(|&start, (size, _)| start + *size <= offset || offset + bytes <= start);
        self.saved.insert(offset, (bytes, contents));
        Ok(())
    }

    fn load(&self, offset: u64, bytes: u64) -> Result<Vec<u64>, Fault> {
        let saved = self.saved.get(&offset).filter(|(size, _)| *size == bytes);
        saved.map(|(_, contents)| contents.clone()).ok_or_else(|| Fault::new("a load matches no save"))
    }
}

fn top_k_of(logits: &[f32]) -> TopK {
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    TopK {
        tokens: std::array::from_fn(|rank| order[rank] as u32),
        logits: std::array::from_fn(|rank| logits[order[rank]]),
        log_sum_exp: logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32,
        reserved: [0; 3],
    }
}

impl Model for Scripted {
    fn capacities(&self) -> Capacities {
        let Shape { context, sequences, rows, chunk, state_bytes, conversation_bytes, .. } = self.shape;
        Capacities {
            context,
            sequences,
            pool: self.pool.len() as u32,
            alignment: ALIGNMENT,
            vocabulary: VOCABULARY,
            chunk,
            rows,
            rows_per_sequence: rows.min(MAX_ROLLBACK),
            drafts: self.shape.draft_accuracy.is_some(),
            state_bytes,
            conversation_bytes,
        }
    }

    fn position(&self, sequence: u32) -> u32 {
        self.slots[sequence as usize].0.tokens.len() as u32
    }

    fn set_base(&mut self, sequence: u32, base: u32) -> Result<(), Fault> {
        require(base.is_multiple_of(ALIGNMENT) && (base == 0 || self.slots.len() > 1), "a base is out of place")?;
        self.slots[sequence as usize].1 = base as usize;
        self.sequence(sequence).checked = 0;
        Ok(())
    }

    fn reset(&mut self, sequence: u32) -> Result<(), Fault> {
        (*self.sequence(sequence), self.last_run) = Default::default();
        Ok(())
    }

    fn prefill(&mut self, sequence: u32, tokens: &[u32]) -> Result<(), Fault> {
        require((1..=self.shape.chunk as usize).contains(&tokens.len()), "a chunk has the wrong size")?;
        self.attend(sequence, tokens.len())?;
        self.pause(self.shape.chunk_micros);
        (self.rows, self.last_run, self.sequence(sequence).step_start) = Default::default();
        tokens.iter().for_each(|&token| self.read(sequence, token));
        Ok(())
    }

    fn decode(&mut self, segments: &[Segment]) -> Result<(), Fault> {
        let rows: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
        require((1..=self.shape.rows as usize).contains(&rows), "a decode step has the wrong size")?;
        self.pause(self.shape.step_micros * (5 + rows as u64) / 6);
        *self.counts.steps.entry((segments.len(), rows)).or_default() += 1;
        self.rows.clear();
        let mut starts = BTreeMap::new();
        for &Segment { sequence, tokens } in segments {
            require((1..=MAX_ROLLBACK as usize).contains(&tokens.len()), "a segment has the wrong size")?;
            require(starts.insert(sequence, self.position(sequence) as usize).is_none(), "a sequence comes twice")?;
            let faults = tokens[0] == FAULT && self.sequence(sequence).says_next(FAULT);
            if faults && self.shape.file_fault {
                return Err(Fault(strata_command::Error::file("scripted.pack", "it has changed")));
            }
            require(!faults, "the scripted device was lost")?;
            self.attend(sequence, tokens.len())?;
            self.sequence(sequence).step_start = Some(starts[&sequence]);
            for &token in tokens {
                self.read(sequence, token);
                let row = self.sequence(sequence).logits();
                self.rows.push(row);
            }
        }
        let ranges = starts.keys().map(|&slot| &self.slots[slot as usize]);
        let mut ranges: Vec<_> = ranges.map(|(sequence, base)| (*base, base + sequence.tokens.len())).collect();
        ranges.sort_unstable();
        self.last_run = LastRun::Decode(starts);
        require(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0), "two sequences of a step overlap")
    }

    fn keep(&mut self, sequence: u32, count: u32) {
        let LastRun::Decode(starts) = &self.last_run else { panic!("no decode step has just run") };
        let length = starts[&sequence] + count as usize;
        assert!(count > 0 && length <= self.position(sequence) as usize);
        self.sequence(sequence).truncate(length);
    }

    fn top_k(&self, row: u32) -> TopK {
        top_k_of(&self.rows[row as usize])
    }

    fn logits(&mut self, row: u32, out: &mut [f32]) -> Result<(), Fault> {
        out.copy_from_slice(&self.rows[row as usize]);
        Ok(())
    }

    /// Knows the true logits, and spoils a share of them.
    fn draft(&mut self, sequence: u32, token: u32, ahead: u32) -> Result<(), Fault> {
        let mut guesses = match std::mem::take(&mut self.last_run) {
            LastRun::Draft(last, guesses) if last == sequence && ahead > 0 => guesses,
            _ => Vec::new(),
        };
        require(guesses.len() == ahead as usize, "a draft was interrupted")?;
        guesses.push(token);
        self.attend(sequence, guesses.len())?;
        self.pause(self.shape.step_micros / 24);
        self.counts.drafts += 1;
        let position = self.position(sequence) as usize;
        guesses.iter().for_each(|&guess| self.push(sequence, guess));
        let mut row = self.sequence(sequence).logits();
        if (mix(self.sequence(sequence).hash(), 0) % 1000) as f64 >= 1000.0 * self.shape.draft_accuracy.unwrap_or(0.0) {
            row[0] = 50.0;
        }
        if self.shape.nan_drafts {
            row[1] = f32::NAN;
        }
        (self.rows, self.last_run) = (vec![row], LastRun::Draft(sequence, guesses));
        self.sequence(sequence).truncate(position);
        Ok(())
    }

    fn kv_bytes(&self, range: Range<u32>) -> u64 {
        ENTRY_BYTES * range.len() as u64
    }

    fn copy_kv(&mut self, from: Range<u32>, to: u32) -> Result<(), Fault> {
        let (from, to) = (self.stretch(from.start, from.len())?, self.stretch(to, from.len())?);
        require(from.end <= to.start || to.end <= from.start, "a copy overlaps itself")?;
        self.counts.moved_entries += from.len() as u64;
        let entries = self.pool[from].to_vec();
        self.write(to.start, &entries);
        Ok(())
    }

    fn save_kv(&mut self, range: Range<u32>, offset: u64) -> Result<(), Fault> {
        self.counts.moved_entries += range.len() as u64;
        let from = self.stretch(range.start, range.len())?;
        self.save(offset, self.kv_bytes(range), self.pool[from].to_vec())
    }

    fn load_kv(&mut self, range: Range<u32>, offset: u64) -> Result<(), Fault> {
        self.counts.moved_entries += range.len() as u64;
        let to = self.stretch(range.start, range.len())?;
        self.write(to.start, &self.load(offset, self.kv_bytes(range))?);
        Ok(())
    }

    fn save_state(&mut self, sequence: u32, offset: u64) -> Result<(), Fault> {
        let hashes = self.sequence(sequence).resumable_hashes();
        self.save(offset, self.shape.state_bytes, hashes)
    }

    fn resume(&mut self, sequence: u32, tokens: &[u32], offset: u64) -> Result<(), Fault> {
        self.counts.resumes += 1;
        self.reset(sequence)?;
        tokens.iter().for_each(|&token| _ = self.sequence(sequence).push(token));
        let (state_bytes, hash) = (self.shape.state_bytes, self.sequence(sequence).hash());
        require(state_bytes == 0 || self.load(offset, state_bytes)?.contains(&hash), "the state is another's")
    }

    fn idle(&mut self, _: Idle) -> Result<(), Fault> {
        require(!self.shape.idle_fault || self.counts.read == 0, "the scripted device was lost while idle")
    }

    fn gauges(&mut self) -> Gauges {
        let (used, steps) = (self.saved.values().map(|(size, _)| size).sum(), self.counts.steps.values().sum::<u64>());
        let memory =
            MemoryUse { place: "host".into(), planned_bytes: self.shape.conversation_bytes, used_bytes: Some(used) };
        Gauges { memory: vec![memory], expert_hits: Some((3 * steps, 4 * steps)) }
    }

    fn now(&self) -> Instant {
        if self.shape.is_simulated { self.started + self.elapsed.get() } else { Instant::now() }
    }
}
