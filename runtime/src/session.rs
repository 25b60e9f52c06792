//! One conversation on a loaded plan. Resetting, saving and parking it need only the buffers' roles.

use crate::cli::Cli;
use crate::driver::OpenDriver;
use crate::executor::{Executor, Pipeline};
use crate::memory::Region;
use crate::start::Start;
use crate::{Error, Result};
use clap::Parser;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;
use strata_command::plan_file;
use strata_generate::{Capacities, Fault, Gauges, MemoryUse, Model};
use strata_plan::abi::Shortlist;
use strata_plan::{ProgramKind, Role};

/// On a GPU, a chunk of a few tokens takes about as long as this many windows: its products leave most of the card idle.
const WINDOWS_PER_CHUNK: usize = 12;

pub struct Session {
    pub executor: Executor,
    /// Holds chunks that later GPUs have yet to read. Whatever needs their results drains it first.
    pipeline: Pipeline,
    capacities: Capacities,
    position: u32,
    /// How far back [`Model::keep`] may go.
    window_start: u32,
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
        let capacities = Capacities {
            context: plan.model.context,
            vocabulary: plan.model.vocabulary,
            chunk: executor.capacity(ProgramKind::Chunk),
            window: executor.capacity(ProgramKind::Window),
            drafts: executor.capacity(ProgramKind::Draft) > 0,
            state_bytes: executor.state().map(|region| region.bytes).sum(),
            conversation_bytes: plan.buffers[plan.ports.conversations.index()].bytes,
        };
        Self { executor, pipeline: Pipeline::default(), capacities, position: 0, window_start: 0 }
    }

    /// Writes what the options ask for at the end.
    pub fn close(mut self) -> Result<()> {
        self.settle()?;
        self.executor.tiers.save_routing()
    }

    /// Reads the tokens with the chunk program however few they are, so that [`Self::head`] may follow.
    pub fn chunk(&mut self, tokens: &[u32]) -> Result<()> {
        let run = self.executor.set_tokens(ProgramKind::Chunk, self.position, tokens)?;
        self.pipeline.feed(&mut self.executor, run)?;
        self.position += run.control.tokens;
        self.window_start = self.position;
        Ok(())
    }

    /// Waits until every GPU has read every chunk.
    pub fn settle(&mut self) -> Result<()> {
        self.pipeline.drain(&mut self.executor)
    }

    /// Leaves logits and shortlists for `count` rows of the chunk that has just run.
    pub fn head(&mut self, first_row: u32, row_stride: u32, count: u32) -> Result<()> {
        self.settle()?;
        let run = self.executor.set_rows(first_row, row_stride, count)?;
        self.executor.run(run)
    }

    fn advance(&mut self, tokens: &[u32]) -> Result<()> {
        self.settle()?;
        let run = self.executor.set_tokens(ProgramKind::Window, self.position, tokens)?;
        self.executor.run(run)?;
        self.window_start = self.position;
        self.position += run.control.tokens;
        Ok(())
    }

    fn records(&self, positions: Range<u32>) -> impl Iterator<Item = Region> {
        self.executor.buffers().filter_map(move |(role, region)| {
            let &Role::PerPosition { bytes, span } = role else { return None };
            let offset = |position: u32| (u64::from(position / span) * u64::from(bytes)).min(region.bytes);
            let start = offset(positions.start);
            Some(region.part(start, offset(positions.end).saturating_sub(start)))
        })
    }

    /// Pairs each region with its place in the conversations buffer, where they lie one after another from `offset`.
    fn parked(&self, regions: impl Iterator<Item = Region>, mut offset: u64) -> Result<Vec<(Region, Region)>> {
        let store = self.executor.memory.buffer(self.executor.plan.ports.conversations);
        let place = |region: Region| {
            let start = offset;
            offset = offset.saturating_add(region.bytes);
            if offset > store.bytes {
                let limit = store.bytes;
                return Err(Error::Fault(format!(
                    "a saved conversation ends at byte {offset}, and its buffer has {limit}"
                )));
            }
            Ok((region, store.part(start, region.bytes)))
        };
        regions.filter(|region| region.bytes > 0).map(place).collect()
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

    fn position(&self) -> u32 {
        self.position
    }

    fn reset(&mut self) -> Result<(), Fault> {
        self.settle()?;
        (self.position, self.window_start) = (0, 0);
        Ok(self.executor.clear_state()?)
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<(), Fault> {
        let (chunk, window) = (self.capacities.chunk as usize, self.capacities.window as usize);
        // A window also computes logits, which on a CPU is never worth it.
        let most_by_windows = if self.executor.gpus.cards.is_empty() { 0 } else { WINDOWS_PER_CHUNK * window };
        for piece in tokens.chunks(chunk.max(1)) {
            if piece.len() > most_by_windows {
                self.chunk(piece)?;
            } else {
                piece.chunks(window).try_for_each(|tokens| self.advance(tokens))?;
            }
        }
        self.window_start = self.position;
        Ok(())
    }

    fn window(&mut self, tokens: &[u32]) -> Result<(), Fault> {
        Ok(self.advance(tokens)?)
    }

    fn keep(&mut self, count: u32) {
        self.position = self.position.min(self.window_start.saturating_add(count));
    }

    fn shortlist(&self, row: u32) -> Shortlist {
        self.executor.shortlist(row)
    }

    fn logits(&mut self, row: u32, out: &mut [f32]) -> Result<(), Fault> {
        Ok(self.executor.logits(row, out)?)
    }

    fn draft(&mut self, token: u32, ahead: u32) -> Result<(), Fault> {
        self.settle()?;
        let run = self.executor.set_tokens(ProgramKind::Draft, self.position.saturating_add(ahead), &[token])?;
        Ok(self.executor.run(run)?)
    }

    fn record_bytes(&self, positions: Range<u32>) -> u64 {
        self.records(positions).map(|region| region.bytes).sum()
    }

    fn save_records(&mut self, positions: Range<u32>, offset: u64) -> Result<(), Fault> {
        self.settle()?;
        Ok(self.save(self.records(positions), offset)?)
    }

    fn load_records(&mut self, positions: Range<u32>, offset: u64) -> Result<(), Fault> {
        self.settle()?;
        let directories = self.executor.buffers().filter(|(role, _)| matches!(role, Role::Directory { .. }));
        self.executor.memory.zero(directories.map(|(_, region)| region))?;
        Ok(self.restore(self.records(positions), offset)?)
    }

    fn save_state(&mut self, offset: u64) -> Result<(), Fault> {
        let copies = self.parked(self.executor.state(), offset)?;
        Ok(self.pipeline.save(&mut self.executor, copies)?)
    }

    fn resume(&mut self, tokens: &[u32], offset: u64) -> Result<(), Fault> {
        self.settle()?;
        let (count, context) = (tokens.len(), self.capacities.context);
        if count > context as usize {
            return Err(Fault(format!("a conversation of {count} tokens does not fit the context of {context}")));
        }
        let memory = &self.executor.memory;
        memory.write(memory.buffer(self.executor.plan.ports.history), 0, tokens)?;
        self.restore(self.executor.state(), offset)?;
        (self.position, self.window_start) = (count as u32, count as u32);
        Ok(())
    }

    fn gauges(&mut self) -> Gauges {
        let plan = &self.executor.plan;
        let host = MemoryUse { place: "host".into(), planned_bytes: plan.host_bytes(), used_bytes: None };
        let devices = (0..plan.target.devices.len() as u32).map(|device| MemoryUse {
            place: format!("gpu{device}"),
            planned_bytes: plan.device_bytes(device),
            used_bytes: self.used_vram(device),
        });
        let tiers = &self.executor.tiers;
        let expert_hits = (!tiers.is_empty()).then(|| (tiers.tally.hits + tiers.tally.on_peer, tiers.tally.picks()));
        Gauges { memory: devices.chain([host]).collect(), expert_hits }
    }
}
