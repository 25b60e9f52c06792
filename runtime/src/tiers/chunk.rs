//! A prompt chunk's experts: a layer at a time, they are gathered in a staging buffer from the slots and the host.

use super::mover::Copies;
use super::{Layer, Machine, Tiers, check_picks, layer_of};
use crate::Result;
use crate::executor::Run;
use crate::gpus::Lane;
use crate::memory::{Memory, Region};
use strata_plan::{Action, ExpertStep, Extent, Plan, Program, ProgramKind, Queue, Role, Step};

/// With this many picks for each expert nearly all are used, and it pays to move them before the picks are known.
const PICKS_WORTH_FETCHING_ALL: u64 = 16;

/// Bytes of an arena that a chunk's step may touch.
#[derive(Clone, Copy, PartialEq)]
pub struct Loan {
    arena: u32,
    start: u64,
    extent: Extent,
}

pub fn loans(plan: &Plan, program: &Program) -> Vec<Loan> {
    let mut loans = Vec::new();
    let steps = program.steps.iter().filter(|_| program.kind == ProgramKind::Chunk);
    for access in steps.flat_map(|step| &step.accesses) {
        let buffer = &plan.buffers[access.buffer.index()];
        let loan = Loan { arena: buffer.arena, start: buffer.offset + access.offset, extent: access.extent };
        if buffer.role == Role::Scratch && !loans.contains(&loan) {
            loans.push(loan);
        }
    }
    loans
}

fn lane<'a>(machine: &Machine<'a>, step: &Step) -> &'a Lane {
    let Queue::Gpu { device, stream } = step.queue else { unreachable!("the verifier gives it a GPU's queue") };
    machine.gpus.lane(device, stream)
}

impl Tiers {
    /// Empties the slots that this run's scratch covers. A short chunk covers few.
    pub(super) fn lend_slots(&mut self, plan: &Plan, run: Run) {
        self.unsettled = true;
        for (id, layer) in &mut self.layers {
            let slots = &plan.buffers[id.index()];
            for loan in self.loans[run.program].iter().filter(|loan| loan.arena == slots.arena) {
                let end = loan.start + loan.extent.at(run.control.position, run.control.tokens);
                let [start, end] = [loan.start, end].map(|byte| byte.saturating_sub(slots.offset).min(slots.bytes));
                let covered = start / layer.expert_bytes..end.div_ceil(layer.expert_bytes);
                covered.for_each(|slot| layer.table.empty(slot as u32));
            }
        }
    }

    pub(super) fn fetch(&mut self, machine: &Machine, run: Run, step: &Step) -> Result<()> {
        let layer = layer_of(&mut self.layers, step);
        let stages = |other: &&Step| {
            other.action == Action::Experts(ExpertStep::Stage) && other.accesses[1].buffer == step.accesses[1].buffer
        };
        let stage = machine.plan.programs[run.program].steps.iter().find(stages);
        let picks = stage.map_or(0, |stage| stage.accesses[3].extent.at(0, run.control.tokens) / 4);
        if picks >= PICKS_WORTH_FETCHING_ALL * u64::from(layer.table.experts()) {
            // The staging buffer's bytes have had other uses until now.
            lane(machine, step).finish()?;
            let copies = layer.misses(machine.memory, machine.memory.buffer(step.accesses[2].buffer), |_| true);
            layer.fetch = Some(self.movers[&layer.device].start(copies));
        }
        Ok(())
    }

    pub(super) fn stage(&mut self, machine: &Machine, run: Run, step: &Step) -> Result<()> {
        let (layer, lane, memory) = (layer_of(&mut self.layers, step), lane(machine, step), machine.memory);
        let (staging, picks) = (memory.buffer(step.accesses[2].buffer), &mut self.picks);
        picks.resize((step.accesses[3].extent.at(0, run.control.tokens) / 4) as usize, 0);
        let mut learn_picks = |layer: &mut Layer| {
            lane.finish()?;
            memory.read(memory.buffer(step.accesses[3].buffer), picks)?;
            check_picks(layer, picks).map(|()| layer.table.note(picks, run.control.tokens))
        };
        if let Some(fetch) = layer.fetch.take() {
            let gathered = layer.gather_hits(lane, staging, |_| true).and_then(|()| learn_picks(layer));
            return fetch.wait().and(gathered);
        }
        learn_picks(layer)?;
        let mut used = vec![false; layer.table.experts() as usize];
        self.picks.iter().for_each(|&expert| used[expert as usize] = true);
        let is_used = |expert: u32| used[expert as usize];
        let fetch = self.movers[&layer.device].start(layer.misses(memory, staging, is_used));
        let gathered = layer.gather_hits(lane, staging, is_used);
        fetch.wait().and(gathered)
    }
}

impl Layer {
    /// The copies that bring the wanted experts that no slot holds, with neighbours joined.
    fn misses(&self, memory: &Memory, staging: Region, wanted: impl Fn(u32) -> bool) -> Copies {
        let missing =
            (0..self.table.experts()).filter(|&expert| wanted(expert) && self.table.slot_of(expert).is_none());
        let missing: Vec<_> = missing.inspect(|&expert| self.read_ahead(memory, expert)).collect();
        let copy = |run: &[u32]| {
            let (offset, bytes) = (u64::from(run[0]) * self.expert_bytes, run.len() as u64 * self.expert_bytes);
            (self.experts.part(offset, bytes), staging.part(offset, bytes))
        };
        missing.chunk_by(|a, b| a + 1 == *b).map(copy).collect()
    }

    /// Has the step's own queue copy the wanted experts that are in slots.
    fn gather_hits(&self, lane: &Lane, staging: Region, wanted: impl Fn(u32) -> bool) -> Result<()> {
        let driver = lane.enter()?;
        for expert in (0..self.table.experts()).filter(|&expert| wanted(expert)) {
            let Some(slot) = self.table.slot_of(expert) else { continue };
            let transfer = self.item(self.slots, slot).transfer_to(self.item(staging, expert));
            // SAFETY: no scratch of this run covers a slot that is full, and the copy has the step's place in its queue.
            unsafe { driver.copy(lane.stream, transfer.expect("both are on the GPU"), self.expert_bytes) }?;
        }
        Ok(())
    }
}
