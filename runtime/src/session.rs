//! The sequences on a loaded plan. Resetting, saving and swapping them need only the buffers' roles.

use crate::cli::Cli;
use crate::driver::OpenDriver;
use crate::executor::{Executor, Pipeline, Run};
use crate::images::Images;
use crate::memory::Region;
use crate::start::Start;
use crate::{Error, Result, read_ahead};
use clap::Parser;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;
use strata_command::plan_file;
use strata_generate::{Capacities, Fault, Gauges, Idle, MemoryUse, Model, Segment};
use strata_image::{Image, Positions, is_image_row};
use strata_plan::abi::{IMAGE_ROW, MAX_ROLLBACK, TopK};
use strata_plan::{ProgramKind, Role, RowLimits, Vision};

pub struct Session {
    pub executor: Executor,
    pub images: Images,
    /// Holds chunks that later GPUs have yet to read. Whatever needs their results drains it first.
    pipeline: Pipeline,
    capacities: Capacities,
    sequences: Vec<Sequence>,
    /// How many earlier tokens a run reads.
    lookback: usize,
}

/// What the host knows of the sequence in one state slot.
#[derive(Clone, Default)]
struct Sequence {
    base: u32,
    position: u32,
    /// How far back [`Model::keep`] may go.
    step_start: u32,
    /// Its last tokens, up to its position. Other sequences may overwrite its part of the history between its runs.
    recent: Vec<u32>,
    /// After its last token, and at `step_start`.
    rope: Positions,
    step_rope: Positions,
}

impl Sequence {
    fn extend(&mut self, tokens: &[u32], lookback: usize, vision: Option<&Vision>) {
        self.step_rope = self.rope;
        if let Some(vision) = vision {
            tokens.iter().for_each(|&token| _ = self.rope.advance(token, vision.grid_positions));
        }
        let most = lookback + MAX_ROLLBACK as usize;
        self.recent.extend(&tokens[tokens.len().saturating_sub(most)..]);
        self.recent.drain(..self.recent.len().saturating_sub(most));
        self.step_start = self.position;
        self.position += tokens.len() as u32;
    }
}

/// As the plan's operations read them.
fn in_history(tokens: &[u32], vision: Option<&Vision>) -> Vec<u32> {
    let stored = |token| vision.filter(|_| is_image_row(token)).map_or(token, |vision| IMAGE_ROW | vision.token);
    tokens.iter().copied().map(stored).collect()
}

impl Session {
    /// Loads a plan for a test that drives it directly: on one thread, and without the start-up checks.
    pub fn open(path: &Path, open_driver: OpenDriver) -> Result<Self> {
        let options = &Cli::parse_from(["strata-run", "plan.sp", "--threads=1"]).machine;
        let plan = Arc::new(plan_file::read(path)?);
        Start { plan, path, options, open_driver, started: Instant::now() }.executor().map(Self::new)
    }

    pub fn new(executor: Executor) -> Self {
        let plan = &executor.plan;
        let RowLimits { sequences, context, pool, alignment } = plan.row_limits();
        let capacities = Capacities {
            context,
            sequences,
            pool,
            alignment,
            vocabulary: plan.model.vocabulary,
            chunk: executor.capacity(ProgramKind::Prefill),
            rows: executor.capacity(ProgramKind::Decode),
            rows_per_sequence: executor.capacity(ProgramKind::Decode).min(plan.abi.rollback),
            drafts: executor.capacity(ProgramKind::Draft) > 0,
            state_bytes: executor.state(0).map(|region| region.bytes()).sum(),
            conversation_bytes: plan.buffers[plan.ports.conversations.index()].bytes,
        };
        let (sequences, lookback) = (vec![Sequence::default(); sequences as usize], plan.lookback());
        Self { executor, pipeline: Pipeline::default(), capacities, sequences, lookback, images: Images::default() }
    }

    /// Writes what the options ask for at the end.
    pub fn close(mut self) -> Result<()> {
        self.settle()?;
        self.executor.offload.save_routing()
    }

    /// Reads tokens of the first sequence with the prefill program however few they are, so that [`Self::head`] may follow.
    pub fn chunk(&mut self, tokens: &[u32]) -> Result<()> {
        self.chunk_of(0, tokens)
    }

    fn chunk_of(&mut self, sequence: u32, tokens: &[u32]) -> Result<()> {
        let run = self.ready(ProgramKind::Prefill, &[Segment { sequence, tokens }])?;
        self.pipeline.feed(&mut self.executor, &run)
    }

    /// Readies a run, and moves its sequences past its tokens.
    fn ready(&mut self, kind: ProgramKind, segments: &[Segment]) -> Result<Run> {
        let plan = self.executor.plan.clone();
        let vision = plan.vision.as_ref();
        let rope = vision.map(|vision| self.lay_out_images(vision, segments)).transpose()?;
        let (stored, mut first): (Vec<_>, _) =
            (segments.iter().map(|each| in_history(each.tokens, vision)).collect(), 0);
        let placed = segments.iter().zip(&stored).map(|(segment, tokens)| {
            first += tokens.len();
            self.placed(segment.sequence, 0, tokens, rope.as_ref().map(|rope| &rope[first - tokens.len()..first]))
        });
        let run = self.executor.set_segments(kind, &placed.collect::<Result<Vec<_>>>()?)?;
        for &Segment { sequence, tokens } in segments {
            let own = &mut self.sequences[sequence as usize];
            let recent = in_history(&own.recent, vision);
            self.executor.write_history(own.base + own.position - recent.len() as u32, &recent)?;
            own.extend(tokens, self.lookback, vision);
        }
        Ok(run)
    }

    /// Encodes what a run needs of images, and gives the rope positions of all its rows.
    fn lay_out_images(&mut self, vision: &Vision, segments: &[Segment]) -> Result<Vec<[u32; 3]>> {
        let (mut all, mut image_rows) = (Vec::new(), Vec::new());
        for segment in segments {
            let mut positions = self.sequence(segment.sequence)?.rope;
            for &token in segment.tokens {
                let (rope, row) = positions.advance(token, vision.grid_positions);
                image_rows.extend(row.map(|row| (all.len() as u32, row)));
                all.push(rope);
            }
        }
        if !image_rows.is_empty() {
            self.settle()?;
            self.images.lay_out(&mut self.executor, vision, &image_rows)?;
        }
        Ok(all)
    }

    fn placed<'a>(
        &self,
        sequence: u32,
        ahead: u32,
        tokens: &'a [u32],
        rope_positions: Option<&'a [[u32; 3]]>,
    ) -> Result<strata_plan::Segment<'a>> {
        let &Sequence { base, position, .. } = self.sequence(sequence)?;
        Ok(strata_plan::Segment { sequence, base, position: position.saturating_add(ahead), tokens, rope_positions })
    }

    fn sequence(&self, sequence: u32) -> Result<&Sequence> {
        let count = self.sequences.len();
        self.sequences
            .get(sequence as usize)
            .ok_or_else(|| Error::Fault(format!("there is no sequence {sequence}, only {count}")))
    }

    /// Puts a sequence at the end of `tokens`, and leaves its state to the caller.
    fn restart(&mut self, sequence: u32, tokens: &[u32]) -> Result<()> {
        self.settle()?;
        let mut restarted = Sequence { base: self.sequence(sequence)?.base, ..Sequence::default() };
        restarted.extend(tokens, self.lookback, self.executor.plan.vision.as_ref());
        self.sequences[sequence as usize] = Sequence { step_start: restarted.position, ..restarted };
        Ok(())
    }

    /// Waits until every GPU has read every chunk.
    pub fn settle(&mut self) -> Result<()> {
        self.pipeline.drain(&mut self.executor)
    }

    /// Leaves logits and their top k for `count` rows of the chunk that has just run.
    pub fn head(&mut self, first_row: u32, row_stride: u32, count: u32) -> Result<()> {
        self.settle()?;
        let run = self.executor.set_head_rows(first_row, row_stride, count)?;
        self.executor.run(&run)?;
        self.executor.check_logits(&run)
    }

    /// A decode step, for a job that cannot go on without finite logits.
    pub fn finite_decode(&mut self, tokens: &[u32]) -> Result<()> {
        let run = self.advance(&[Segment { sequence: 0, tokens }])?;
        self.executor.check_logits(&run)
    }

    fn advance(&mut self, segments: &[Segment]) -> Result<Run> {
        self.settle()?;
        let run = self.ready(ProgramKind::Decode, segments)?;
        let Executor { plan, memory, .. } = &self.executor;
        for Segment { sequence, tokens } in segments.iter().filter(|_| strata_system::reads_wait_for_disk()) {
            let recent = in_history(&self.sequences[*sequence as usize].recent, plan.vision.as_ref());
            read_ahead::ask_for_step(&plan.programs[run.program()], memory, &recent, tokens.len());
        }
        self.executor.run(&run)?;
        Ok(run)
    }

    fn kv_entries(&self, positions: Range<u32>) -> impl Iterator<Item = Region> {
        self.executor.buffers().filter_map(move |(role, region)| {
            let &Role::PerPosition { bytes, span } = role else { return None };
            let offset = |position: u32| (u64::from(position / span) * u64::from(bytes)).min(region.bytes());
            let start = offset(positions.start);
            Some(region.part(start, offset(positions.end).saturating_sub(start)))
        })
    }

    /// Pairs each region with its place in the conversations buffer, where they lie one after another from `offset`.
    fn parked(&self, regions: impl Iterator<Item = Region>, mut offset: u64) -> Result<Vec<(Region, Region)>> {
        let store = self.executor.memory.buffer(self.executor.plan.ports.conversations);
        let place = |region: Region| {
            let start = offset;
            offset = offset.saturating_add(region.bytes());
            if offset > store.bytes() {
                let limit = store.bytes();
                return Err(Error::Fault(format!(
                    "a saved conversation ends at byte {offset}, and its buffer has {limit}"
                )));
            }
            Ok((region, store.part(start, region.bytes())))
        };
        regions.filter(|region| region.bytes() > 0).map(place).collect()
    }

    fn save(&self, regions: impl Iterator<Item = Region>, offset: u64) -> Result<()> {
        self.executor.memory.copy(self.parked(regions, offset)?)
    }

    fn restore(&self, regions: impl Iterator<Item = Region>, offset: u64) -> Result<()> {
        self.executor.memory.copy(self.parked(regions, offset)?.into_iter().map(|(live, parked)| (parked, live)))
    }

    /// What all processes together hold on the card of a planned device.
    pub fn used_vram(&self, device: u32) -> Option<u64> {
        let gpus = &self.executor.gpus;
        let card = gpus.cards.get(device as usize).filter(|card| !card.info.integrated)?;
        Some(card.info.total_bytes.saturating_sub(gpus.free_bytes(device).ok()?))
    }
}

impl Model for Session {
    fn capacities(&self) -> Capacities {
        self.capacities
    }

    fn position(&self, sequence: u32) -> u32 {
        self.sequences[sequence as usize].position
    }

    fn set_base(&mut self, sequence: u32, base: u32) -> Result<(), Fault> {
        self.sequence(sequence)?;
        self.sequences[sequence as usize].base = base;
        Ok(())
    }

    fn reset(&mut self, sequence: u32) -> Result<(), Fault> {
        self.restart(sequence, &[])?;
        Ok(self.executor.memory.zero(self.executor.state(sequence))?)
    }

    fn set_images(&mut self, images: &[Arc<Image>]) {
        self.images.offered = images.into();
    }

    fn prefill(&mut self, sequence: u32, tokens: &[u32]) -> Result<(), Fault> {
        let (chunk, rows) = (self.capacities.chunk as usize, self.capacities.rows_per_sequence as usize);
        // A decode step also computes logits, which on a CPU is never worth it.
        let most_by_steps =
            if self.executor.gpus.cards.is_empty() { 0 } else { self.steps_per_chunk() as usize * rows };
        for piece in tokens.chunks(chunk.max(1)) {
            if piece.len() > most_by_steps {
                self.chunk_of(sequence, piece)?;
            } else {
                piece.chunks(rows).try_for_each(|tokens| self.advance(&[Segment { sequence, tokens }]).map(drop))?;
            }
        }
        Ok(())
    }

    fn steps_per_chunk(&self) -> u32 {
        match () {
            _ if self.executor.gpus.cards.is_empty() => 3,
            // A short chunk's GEMMs leave the card idle.
            _ if self.executor.offload.is_empty() => 12,
            _ => self.executor.offload.steps_per_chunk(self.capacities.rows_per_sequence),
        }
    }

    fn idle(&mut self, idle: Idle) -> Result<(), Fault> {
        self.settle()?;
        Ok(self.executor.offload.use_idle_time(idle)?)
    }

    fn expect(&mut self, tokens: &[u32]) {
        self.executor.read_ahead.expect(tokens);
    }

    fn decode(&mut self, segments: &[Segment]) -> Result<(), Fault> {
        Ok(self.advance(segments).map(drop)?)
    }

    fn keep(&mut self, sequence: u32, count: u32) {
        let own = &mut self.sequences[sequence as usize];
        let dropped = (own.position - own.step_start).saturating_sub(count);
        own.position -= dropped;
        own.recent.truncate(own.recent.len().saturating_sub(dropped as usize));
        if let Some(vision) = self.executor.plan.vision.as_ref().filter(|_| dropped > 0) {
            own.rope = own.step_rope;
            let kept = own.recent.len().saturating_sub((own.position - own.step_start) as usize);
            own.recent[kept..].iter().for_each(|&token| _ = own.rope.advance(token, vision.grid_positions));
        }
    }

    fn top_k(&self, row: u32) -> TopK {
        self.executor.top_k(row)
    }

    fn logits(&mut self, row: u32, out: &mut [f32]) -> Result<(), Fault> {
        Ok(self.executor.logits(row, out)?)
    }

    fn draft(&mut self, sequence: u32, token: u32, ahead: u32) -> Result<(), Fault> {
        self.settle()?;
        let (tokens, rope) = ([token], [[self.sequence(sequence)?.rope.next_time().saturating_add(ahead); 3]]);
        let guess = self.placed(sequence, ahead, &tokens, self.executor.plan.vision.is_some().then_some(&rope))?;
        let run = self.executor.set_segments(ProgramKind::Draft, &[guess])?;
        Ok(self.executor.run(&run)?)
    }

    fn kv_bytes(&self, positions: Range<u32>) -> u64 {
        self.kv_entries(positions).map(|region| region.bytes()).sum()
    }

    fn copy_kv(&mut self, from: Range<u32>, to: u32) -> Result<(), Fault> {
        self.settle()?;
        self.executor.clear_directories()?;
        let to = to..to + from.len() as u32;
        Ok(self.executor.memory.copy(self.kv_entries(from).zip(self.kv_entries(to)))?)
    }

    fn save_kv(&mut self, positions: Range<u32>, offset: u64) -> Result<(), Fault> {
        self.settle()?;
        Ok(self.save(self.kv_entries(positions), offset)?)
    }

    fn load_kv(&mut self, positions: Range<u32>, offset: u64) -> Result<(), Fault> {
        self.settle()?;
        self.executor.clear_directories()?;
        Ok(self.restore(self.kv_entries(positions), offset)?)
    }

    fn save_state(&mut self, sequence: u32, offset: u64) -> Result<(), Fault> {
        self.sequence(sequence)?;
        let copies = self.parked(self.executor.state(sequence), offset)?;
        Ok(self.pipeline.save(&mut self.executor, copies)?)
    }

    fn resume(&mut self, sequence: u32, tokens: &[u32], offset: u64) -> Result<(), Fault> {
        let (count, context) = (tokens.len(), self.capacities.context);
        if count > context as usize {
            return Err(Fault::new(format!("a conversation of {count} tokens does not fit the context of {context}")));
        }
        self.restart(sequence, tokens)?;
        Ok(self.restore(self.executor.state(sequence), offset)?)
    }

    fn gauges(&mut self) -> Gauges {
        let plan = &self.executor.plan;
        let host = MemoryUse { place: "host".into(), planned_bytes: plan.host_bytes(), used_bytes: None };
        let devices = (0..plan.target.devices.len() as u32).map(|device| MemoryUse {
            place: format!("gpu{device}"),
            planned_bytes: plan.device_bytes(device),
            used_bytes: self.used_vram(device),
        });
        let offload = &self.executor.offload;
        let expert_hits =
            (!offload.is_empty()).then(|| (offload.tally.hits + offload.tally.on_peer, offload.tally.picks()));
        Gauges { memory: devices.chain([host]).collect(), expert_hits }
    }
}
