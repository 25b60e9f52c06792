//! A prompt chunk's experts: a group at a time, they are gathered in a staging buffer from the slots and the host.

use super::copier::{Copier, Copies, Delivery};
use super::{Layer, Offload, Resources, accesses, check_picks, layer_of};
use crate::Result;
use crate::driver::Event;
use crate::executor::Run;
use crate::gpu_stream::GpuStream;
use crate::memory::Region;
use std::ops::Range;
use strata_plan::{Extent, Plan, Program, Queue, Role, Step};

/// With this many picks for each expert nearly all are used, and it pays to move them before the picks are known.
const PICKS_WORTH_FETCHING_ALL: u64 = 16;

/// Bytes of an arena that a chunk's step may touch.
#[derive(Clone, Copy, PartialEq)]
pub struct AliasedRange {
    arena: u32,
    start: u64,
    extent: Extent,
}

pub fn aliased(plan: &Plan, program: &Program) -> Vec<AliasedRange> {
    let mut aliased = Vec::new();
    let steps = program.steps.iter().filter(|_| !program.kind.is_graph());
    for access in steps.flat_map(|step| &step.accesses) {
        let buffer = &plan.buffers[access.buffer.index()];
        let range = AliasedRange { arena: buffer.arena, start: buffer.offset + access.offset, extent: access.extent };
        if buffer.role == Role::Scratch && !aliased.contains(&range) {
            aliased.push(range);
        }
    }
    aliased
}

fn gpu_stream<'a>(resources: &Resources<'a>, step: &Step) -> &'a GpuStream {
    let Queue::Gpu { device, stream } = step.queue else { unreachable!("the verifier gives it a GPU's queue") };
    resources.gpus.gpu_stream(device, stream)
}

impl Offload {
    /// Empties the slots that this run's scratch covers. A short chunk covers few.
    pub(super) fn empty_aliased_slots(&mut self, plan: &Plan, run: &Run) {
        self.unsettled = true;
        for (id, layer) in &mut self.layers {
            let slots = &plan.buffers[id.index()];
            for range in self.aliased[run.program()].iter().filter(|range| range.arena == slots.arena) {
                let end = range.start + range.extent.at(run.control().start, run.control().tokens);
                let [start, end] = [range.start, end].map(|byte| byte.saturating_sub(slots.offset).min(slots.bytes));
                let covered = start / layer.expert_bytes..end.div_ceil(layer.expert_bytes);
                covered.for_each(|slot| layer.table.empty(slot as u32));
            }
        }
    }

    pub(super) fn fetch(&mut self, resources: &Resources, run: &Run, step: &Step) -> Result<()> {
        let (layer, gpu_stream) = (layer_of(&mut self.layers, step), gpu_stream(resources, step));
        let copier = self.copiers.get_mut(&layer.device).expect("every GPU with slots has one");
        let (first, bytes) = (accesses(step).experts.offset, accesses(step).experts.extent.fixed);
        layer.fetches.push_back(Fetch {
            experts: (first / layer.expert_bytes) as u32..((first + bytes) / layer.expert_bytes) as u32,
            staging: resources.memory.buffer(accesses(step).buffer.buffer),
            // The staging buffer's bytes have had other uses until now.
            free: copier.mark(gpu_stream)?,
            delivery: None,
        });
        let picks = u64::from(layer.picks_per_token) * u64::from(run.control().tokens);
        if layer.picked.is_some() || picks >= PICKS_WORTH_FETCHING_ALL * u64::from(layer.table.experts()) {
            layer.start_fetches(copier);
        }
        Ok(())
    }

    pub(super) fn stage(&mut self, resources: &Resources, run: &Run, step: &Step) -> Result<()> {
        let (layer, gpu_stream, memory) =
            (layer_of(&mut self.layers, step), gpu_stream(resources, step), resources.memory);
        let copier = self.copiers.get_mut(&layer.device).expect("every GPU with slots has one");
        let is_ahead = layer.fetches[0].delivery.is_some();
        if is_ahead {
            layer.gather_hits(gpu_stream, &layer.fetches[0])?;
        }
        if layer.picked.is_none() {
            gpu_stream.finish()?;
            let picks = accesses(step).picks.expect("the verifier gives this kind its picks");
            self.picks.resize((picks.extent.at(0, run.control().tokens) / 4) as usize, 0);
            memory.read(memory.buffer(picks.buffer), &mut self.picks)?;
            check_picks(layer, &self.picks)?;
            layer.table.note(&self.picks, run.control().tokens);
            let picked = layer.picked.insert(vec![false; layer.table.experts() as usize]);
            self.picks.iter().for_each(|&expert| picked[expert as usize] = true);
            layer.start_fetches(copier);
        }
        let fetch = layer.fetches.pop_front().expect("the verifier gives each group a fetch");
        if !is_ahead {
            layer.gather_hits(gpu_stream, &fetch)?;
        }
        if fetch.experts.end == layer.table.experts() {
            layer.picked = None;
        }
        fetch.delivery.map_or(Ok(()), Delivery::wait)?;
        copier.recycle(fetch.free);
        Ok(())
    }
}

/// A group of experts on its way into a staging buffer.
pub struct Fetch {
    experts: Range<u32>,
    staging: Region,
    /// When the buffer may be written.
    free: Event,
    /// Absent until it is known what is worth moving.
    pub delivery: Option<Delivery>,
}

impl Layer {
    /// The group's experts that the chunk picked, or all of them until that is known.
    fn wanted(&self, fetch: &Fetch) -> impl Iterator<Item = u32> {
        fetch.experts.clone().filter(|&expert| self.picked.as_ref().is_none_or(|picked| picked[expert as usize]))
    }

    fn start_fetches(&mut self, copier: &Copier) {
        for index in 0..self.fetches.len() {
            let fetch = &self.fetches[index];
            if fetch.delivery.is_none() {
                self.fetches[index].delivery = Some(copier.start(self.misses(fetch), Some(fetch.free)));
            }
        }
    }

    /// The copies that bring the wanted experts that no slot holds, with neighbours joined.
    fn misses(&self, fetch: &Fetch) -> Copies {
        let missing = self.wanted(fetch).filter(|&expert| self.table.slot_of(expert).is_none());
        let missing: Vec<_> = missing.inspect(|&expert| self.read_ahead(expert)).collect();
        let copy = |run: &[u32]| {
            let part = |region: Region, index: u32| {
                region.part(u64::from(index) * self.expert_bytes, run.len() as u64 * self.expert_bytes)
            };
            (part(self.experts, run[0]), part(fetch.staging, run[0] - fetch.experts.start))
        };
        missing.chunk_by(|a, b| a + 1 == *b).map(copy).collect()
    }

    /// Has the step's own queue copy the wanted experts that are in slots.
    fn gather_hits(&self, gpu_stream: &GpuStream, fetch: &Fetch) -> Result<()> {
        let driver = gpu_stream.enter()?;
        for expert in self.wanted(fetch) {
            let Some(slot) = self.table.slot_of(expert) else { continue };
            let transfer =
                self.item(self.slots, slot).transfer_to(self.item(fetch.staging, expert - fetch.experts.start));
            // SAFETY: no scratch of this run covers a slot that is full, and the copy has the step's place in its queue.
            unsafe { driver.copy(gpu_stream.stream, transfer.expect("both are on the GPU"), self.expert_bytes) }?;
        }
        Ok(())
    }
}
