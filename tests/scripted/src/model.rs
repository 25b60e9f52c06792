//! A model whose records and state are hashes of what it has read, so that any slip of the cache is a fault.

use crate::script::{Cursor, FAULT, VOCABULARY};
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;
use strata_generate::{Capacities, Fault, Gauges, MemoryUse, Model};
use strata_plan::abi::{MAX_WINDOW, Shortlist};

pub const RECORD_BYTES: u64 = 16;

#[derive(clap::Args, Clone, Copy)]
pub struct Shape {
    #[arg(long, default_value_t = 32768)]
    pub context: u32,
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
    /// For one token. Each further token adds a sixth of it, and so does a draft.
    #[arg(long, default_value_t = 0)]
    pub window_micros: u64,
}

#[derive(Default)]
pub struct Counts {
    pub windows: u64,
    pub window_tokens: u64,
    pub drafts: u64,
    pub moved_records: u64,
}

pub struct Scripted {
    shape: Shape,
    tokens: Vec<u32>,
    /// For each length of the tokens, their hash and the place in the script.
    trail: Vec<(u64, Cursor)>,
    script: (Option<usize>, Vec<u32>),
    records: Vec<u64>,
    /// The conversations buffer: at each offset, a size and what was saved.
    saved: BTreeMap<u64, (u64, Vec<u64>)>,
    rows: Vec<Vec<f32>>,
    window_start: usize,
    guesses: Vec<u32>,
    pub counts: Counts,
}

pub fn mix(a: u64, b: u64) -> u64 {
    let value = (a.rotate_left(17) ^ b).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ (value >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 8
}

fn require(holds: bool, rule: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault(rule.into())) }
}

impl Scripted {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            tokens: Vec::new(),
            trail: vec![Default::default()],
            script: Default::default(),
            records: vec![0; shape.context as usize],
            saved: BTreeMap::new(),
            rows: Vec::new(),
            window_start: 0,
            guesses: Vec::new(),
            counts: Counts::default(),
        }
    }

    fn hash(&self) -> u64 {
        self.trail[self.tokens.len()].0
    }

    fn push(&mut self, token: u32) {
        let (hash, mut cursor) = self.trail[self.tokens.len()].clone();
        self.tokens.push(token);
        cursor.advance(&self.tokens);
        self.trail.push((mix(hash, token.into()), cursor));
    }

    fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.trail.truncate(length + 1);
    }

    fn read(&mut self, token: u32) -> Result<(), Fault> {
        require(self.tokens.len() < self.records.len(), "a run went past the context")?;
        self.push(token);
        self.records[self.tokens.len() - 1] = self.hash();
        Ok(())
    }

    fn logits_now(&mut self) -> Vec<f32> {
        let (hash, cursor) = &self.trail[self.tokens.len()];
        let mut logits = vec![-30.0; VOCABULARY as usize];
        if cursor.key().is_none() {
            for letter in b'a'..=b'z' {
                logits[usize::from(letter)] = (mix(*hash, letter.into()) % 4096) as f32 / 512.0;
            }
            return logits;
        }
        if self.script.0 != cursor.key() {
            self.script = (cursor.key(), cursor.script(&self.tokens));
        }
        logits[cursor.next(&self.script.1, self.tokens.len()) as usize] = 10.0;
        logits
    }

    fn pause(&self, sixths: u64) {
        std::thread::sleep(Duration::from_micros(self.shape.window_micros * sixths / 6));
    }

    fn save(&mut self, offset: u64, bytes: u64, contents: Vec<u64>) -> Result<(), Fault> {
        require(
            offset.is_multiple_of(256) && offset + bytes <= self.shape.conversation_bytes,
            "a save is out of bounds",
        )?;
        self.saved.retain(|&start, (size, _)| start + *size <= offset || offset + bytes <= start);
        self.saved.insert(offset, (bytes, contents));
        Ok(())
    }

    fn load(&self, offset: u64, bytes: u64) -> Result<Vec<u64>, Fault> {
        let saved = self.saved.get(&offset).filter(|(size, _)| *size == bytes);
        saved.map(|(_, contents)| contents.clone()).ok_or_else(|| Fault("a load matches no save".into()))
    }
}

fn shortlist_of(logits: &[f32]) -> Shortlist {
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    Shortlist {
        tokens: std::array::from_fn(|rank| order[rank] as u32),
        logits: std::array::from_fn(|rank| logits[order[rank]]),
        log_sum_exp: logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32,
        reserved: [0; 3],
    }
}

impl Model for Scripted {
    fn capacities(&self) -> Capacities {
        let Shape { context, chunk, state_bytes, conversation_bytes, draft_accuracy, .. } = self.shape;
        let drafts = draft_accuracy.is_some();
        Capacities {
            context,
            vocabulary: VOCABULARY,
            chunk,
            window: MAX_WINDOW,
            drafts,
            state_bytes,
            conversation_bytes,
        }
    }

    fn position(&self) -> u32 {
        self.tokens.len() as u32
    }

    fn reset(&mut self) -> Result<(), Fault> {
        self.truncate(0);
        self.script = Default::default();
        Ok(())
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<(), Fault> {
        require((1..=self.shape.chunk as usize).contains(&tokens.len()), "a chunk has the wrong size")?;
        std::thread::sleep(Duration::from_micros(self.shape.chunk_micros));
        self.rows.clear();
        tokens.iter().try_for_each(|&token| self.read(token))
    }

    fn window(&mut self, tokens: &[u32]) -> Result<(), Fault> {
        require((1..=MAX_WINDOW as usize).contains(&tokens.len()), "a window has the wrong size")?;
        require(tokens[0] != FAULT, "the scripted device was lost")?;
        self.pause(5 + tokens.len() as u64);
        self.counts.windows += 1;
        self.counts.window_tokens += tokens.len() as u64;
        self.window_start = self.tokens.len();
        self.rows.clear();
        for &token in tokens {
            self.read(token)?;
            let row = self.logits_now();
            self.rows.push(row);
        }
        Ok(())
    }

    fn keep(&mut self, count: u32) {
        self.truncate(self.window_start + count as usize);
    }

    fn shortlist(&self, row: u32) -> Shortlist {
        shortlist_of(&self.rows[row as usize])
    }

    fn logits(&mut self, row: u32, out: &mut [f32]) -> Result<(), Fault> {
        out.copy_from_slice(&self.rows[row as usize]);
        Ok(())
    }

    /// Knows the true logits, and spoils a share of them.
    fn draft(&mut self, token: u32, ahead: u32) -> Result<(), Fault> {
        self.pause(1);
        self.counts.drafts += 1;
        self.guesses.truncate(ahead as usize);
        self.guesses.push(token);
        let position = self.tokens.len();
        self.guesses.clone().into_iter().try_for_each(|guess| self.read(guess))?;
        let mut row = self.logits_now();
        if (mix(self.hash(), 0) % 1000) as f64 >= 1000.0 * self.shape.draft_accuracy.unwrap_or(0.0) {
            row[0] = 50.0;
        }
        self.rows = vec![row];
        self.truncate(position);
        Ok(())
    }

    fn record_bytes(&self, positions: Range<u32>) -> u64 {
        RECORD_BYTES * positions.len() as u64
    }

    fn save_records(&mut self, positions: Range<u32>, offset: u64) -> Result<(), Fault> {
        self.counts.moved_records += positions.len() as u64;
        let records = self.records[positions.start as usize..positions.end as usize].to_vec();
        self.save(offset, self.record_bytes(positions), records)
    }

    fn load_records(&mut self, positions: Range<u32>, offset: u64) -> Result<(), Fault> {
        self.counts.moved_records += positions.len() as u64;
        let records = self.load(offset, self.record_bytes(positions.clone()))?;
        self.records[positions.start as usize..positions.end as usize].copy_from_slice(&records);
        Ok(())
    }

    fn save_state(&mut self, offset: u64) -> Result<(), Fault> {
        self.save(offset, self.shape.state_bytes, vec![self.hash()])
    }

    fn resume(&mut self, tokens: &[u32], offset: u64) -> Result<(), Fault> {
        self.reset()?;
        for (position, &token) in tokens.iter().enumerate() {
            self.push(token);
            require(self.records[position] == self.hash(), "a record belongs to another conversation")?;
        }
        let state_bytes = self.shape.state_bytes;
        require(state_bytes == 0 || self.load(offset, state_bytes)? == [self.hash()], "the state is another's")
    }

    fn gauges(&mut self) -> Gauges {
        let used = self.saved.values().map(|(size, _)| size).sum();
        let memory =
            MemoryUse { place: "host".into(), planned_bytes: self.shape.conversation_bytes, used_bytes: Some(used) };
        Gauges { memory: vec![memory], expert_hits: Some((3 * self.counts.windows, 4 * self.counts.windows)) }
    }
}
