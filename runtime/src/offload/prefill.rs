//! A prompt chunk's experts: a group at a time, they are gathered in a staging buffer from the slots and the host.

use super::copier::{Copier, Delivery};
use super::cpu_share::{self, CpuShare};
use super::decode::routed;
use super::{Layer, Offload, Resources, accesses, check_picks, layer_of};
use crate::Result;
use crate::driver::Event;
use crate::executor::Run;
use crate::gpu_stream::GpuStream;
use crate::memory::Region;
use std::ops::Range;
use strata_plan::{Extent, Handover, Plan, Program, Queue, Role, Step};

/// An expert that can expect so many is seldom unused or worth the CPU's time, so it moves before the picks are known.
const PICKS_WORTH_FETCHING_AHEAD: f32 = 3.0;
/// While a short chunk's GPU does the rest of a layer, the link is idle for at least this long for each staging buffer.
/// That goes to the likeliest experts, if they can expect so many picks.
const IDLE_SECONDS: f64 = 0.35e-3;
const PICKS_WORTH_AN_IDLE_LINK: f32 = 0.4;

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
        if matches!(buffer.role, Role::Scratch | Role::Exchange) && !aliased.contains(&range) {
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
        self.steps_to_refill = Some(1);
        for (id, layer) in &mut self.layers {
            let slots = &plan.buffers[id.index()];
            layer.table.uncover();
            for range in self.aliased[run.program()].iter().filter(|range| range.arena == slots.arena) {
                let end = range.start + range.extent.at(run.control().start, run.control().tokens);
                let [start, end] = [range.start, end].map(|byte| byte.saturating_sub(slots.offset).min(slots.bytes));
                let covered = start / layer.expert_bytes..end.div_ceil(layer.expert_bytes);
                covered.for_each(|slot| layer.table.cover(slot as u32));
            }
        }
    }

    pub(super) fn fetch(&mut self, resources: &Resources, run: &Run, step: &Step) -> Result<()> {
        let (layer, gpu_stream) = (layer_of(&mut self.layers, step), gpu_stream(resources, step));
        let copier = self.copiers.get_mut(&layer.device).expect("every GPU with slots has one");
        let (first, bytes) = (accesses(step).experts.offset, accesses(step).experts.extent.fixed);
        let mut fetch = Fetch {
            experts: (first / layer.expert_bytes) as u32..((first + bytes) / layer.expert_bytes) as u32,
            staging: resources.memory.buffer(accesses(step).buffer.buffer),
            // The staging buffer's bytes have had other uses until now.
            free: copier.mark(gpu_stream)?,
            deliveries: Vec::new(),
            gathered: Vec::new(),
            gathered_by: None,
        };
        match &layer.needed {
            Some(needed) => {
                fetch.start(layer, copier, |expert| needed[expert as usize]);
                fetch.gather_early(layer, copier, |expert| needed[expert as usize])?;
            }
            None => {
                let expected = layer.table.expected(layer.picks_per_token * run.control().tokens);
                let missing = fetch.experts.clone().filter(|&expert| layer.table.slot_of(expert).is_none());
                let mut likeliest: Vec<_> =
                    missing.filter(|&each| expected(each) >= PICKS_WORTH_AN_IDLE_LINK).collect();
                likeliest.sort_by(|&a, &b| expected(b).total_cmp(&expected(a)));
                likeliest.truncate(if self.link_share.is_some() { 0 } else { layer.costs.pulls_within(IDLE_SECONDS) });
                let is_wanted = |expert| expected(expert) >= PICKS_WORTH_FETCHING_AHEAD || likeliest.contains(&expert);
                fetch.start(layer, copier, is_wanted);
                fetch.gather_early(layer, copier, is_wanted)?;
            }
        }
        layer.fetches.push_back(fetch);
        Ok(())
    }

    pub(super) fn share(&mut self, resources: &Resources, run: &Run, step: &Step) -> Result<()> {
        let mut counts = self.count_picks(resources, run, step)?;
        let (layer, program) = (layer_of(&mut self.layers, step), &resources.plan.programs[run.program()]);
        let layout = Handover::new(routed(program, step), program.capacity);
        let under_way = layer.fetches.iter_mut().map(Fetch::under_way).sum();
        let is_coming = |expert: &u32| layer.fetches.iter().any(|fetch| fetch.has_started(*expert));
        let misses = (0..layer.table.experts()).filter(|&expert| layer.table.slot_of(expert).is_none());
        let misses = misses.filter(|expert| counts[*expert as usize] > 0 && !is_coming(expert));
        let mut misses: Vec<_> = misses.map(|expert| (counts[expert as usize], expert)).collect();
        misses.sort_unstable();
        let kept = match self.link_share {
            _ if self.feeds_several_gpus => 0,
            Some(share) => ((1.0 - share) * misses.len() as f64).round() as usize,
            None => cpu_share::balanced(&layer.costs, &misses, under_way),
        };
        let handover = resources.memory.buffer(accesses(step).buffer.buffer);
        let share = CpuShare::new(resources.memory, (layout, handover), &misses[..kept], &self.picks)?;
        share.experts().for_each(|expert| counts[expert as usize] = 0);
        layer.cpu_share = Some(share);
        layer.fetch_the_rest(&self.copiers[&layer.device], &counts);
        Ok(())
    }

    pub(super) fn stage(&mut self, resources: &mut Resources, run: &Run, step: &Step) -> Result<()> {
        // Plans of format 1 have no step that shares.
        if layer_of(&mut self.layers, step).needed.is_none() {
            let counts = self.count_picks(resources, run, step)?;
            let layer = layer_of(&mut self.layers, step);
            layer.fetch_the_rest(&self.copiers[&layer.device], &counts);
        }
        let (layer, gpu_stream) = (layer_of(&mut self.layers, step), gpu_stream(resources, step));
        let mut fetch = layer.fetches.pop_front().expect("the verifier gives each group a fetch");
        let is_last = fetch.experts.end == layer.table.experts();
        if fetch.experts.start == 0 && layer.cpu_share.as_ref().is_some_and(CpuShare::has_work) {
            // The kernel that hands over the inputs is just ahead.
            gpu_stream.finish()?;
        }
        let needed = layer.needed.as_deref().expect("the layer has routed");
        fetch.gather(layer, gpu_stream, |expert| needed[expert as usize])?;
        if let Some(event) = fetch.gathered_by {
            gpu_stream.enter()?.wait(gpu_stream.stream, event)?;
        }
        if let Some(mut share) = layer.cpu_share.take() {
            let routed = routed(&resources.plan.programs[run.program()], step);
            while share.has_work() && (is_last || fetch.under_way() > 0) {
                share.compute_some(layer, routed, resources.processor)?;
            }
            layer.cpu_share = Some(share).filter(|_| !is_last);
        }
        layer.needed.take_if(|_| is_last);
        fetch.deliveries.into_iter().try_for_each(|(_, delivery)| delivery.wait())?;
        let copier = self.copiers.get_mut(&layer.device).expect("every GPU with slots has one");
        fetch.gathered_by.into_iter().chain([fetch.free]).for_each(|event| copier.recycle(event));
        Ok(())
    }

    /// Waits for the layer's routing, and gives the number of picks of each expert.
    fn count_picks(&mut self, resources: &Resources, run: &Run, step: &Step) -> Result<Vec<u32>> {
        let (layer, tokens) = (layer_of(&mut self.layers, step), run.control().tokens);
        gpu_stream(resources, step).finish()?;
        let picks = accesses(step).picks.expect("the verifier gives this kind its picks");
        self.picks.resize((picks.extent.at(0, tokens) / 4) as usize, 0);
        resources.memory.read(resources.memory.buffer(picks.buffer), &mut self.picks)?;
        check_picks(layer, &self.picks)?;
        let mut counts = vec![0; layer.table.experts() as usize];
        self.picks.iter().for_each(|&expert| counts[expert as usize] += 1);
        layer.table.note((0..).zip(counts.iter().copied()), tokens);
        Ok(counts)
    }
}

/// A group of experts on its way into a staging buffer.
pub struct Fetch {
    experts: Range<u32>,
    staging: Region,
    /// When the buffer may be written.
    free: Event,
    /// Each with its experts, in order: first the likely ones, and after the routing the rest.
    deliveries: Vec<(Vec<u32>, Delivery)>,
    /// Those that have been ordered from slots, and the end of their copies beside the step's own queue.
    gathered: Vec<u32>,
    gathered_by: Option<Event>,
}

impl Fetch {
    fn has_started(&self, expert: u32) -> bool {
        self.deliveries.iter().any(|(experts, _)| experts.binary_search(&expert).is_ok())
    }

    /// How many experts may not have arrived.
    pub fn under_way(&mut self) -> usize {
        let size =
            |(experts, delivery): &mut (Vec<u32>, Delivery)| if delivery.has_arrived() { 0 } else { experts.len() };
        self.deliveries.iter_mut().map(size).sum()
    }

    /// Brings the wanted experts that no slot holds, with neighbours in one copy.
    fn start(&mut self, layer: &Layer, copier: &Copier, is_wanted: impl Fn(u32) -> bool) {
        let is_missing = |expert| layer.table.slot_of(expert).is_none() && !self.has_started(expert);
        let missing: Vec<_> = self.experts.clone().filter(|&expert| is_wanted(expert) && is_missing(expert)).collect();
        missing.iter().for_each(|&expert| layer.read_ahead(expert));
        let copy = |run: &[u32]| {
            let part = |region: Region, index: u32| {
                region.part(u64::from(index) * layer.expert_bytes, run.len() as u64 * layer.expert_bytes)
            };
            (part(layer.experts, run[0]), part(self.staging, run[0] - self.experts.start))
        };
        if !missing.is_empty() {
            let delivery = copier.start(missing.chunk_by(|a, b| a + 1 == *b).map(copy).collect(), Some(self.free));
            self.deliveries.push((missing, delivery));
        }
    }

    /// Copies the wanted experts that are in slots, while the GPU computes.
    fn gather_early(&mut self, layer: &Layer, copier: &mut Copier, is_wanted: impl Fn(u32) -> bool) -> Result<()> {
        if self.experts.clone().any(|expert| is_wanted(expert) && layer.table.slot_of(expert).is_some()) {
            let beside = copier.prefetching.clone();
            beside.enter()?.wait(beside.stream, self.free)?;
            self.gather(layer, &beside, is_wanted)?;
            self.gathered_by = Some(copier.mark(&beside)?);
        }
        Ok(())
    }

    /// `gpu_stream` must be past the event that frees the staging buffer.
    fn gather(&mut self, layer: &Layer, gpu_stream: &GpuStream, is_wanted: impl Fn(u32) -> bool) -> Result<()> {
        let driver = gpu_stream.enter()?;
        for expert in self.experts.clone().filter(|&expert| is_wanted(expert)) {
            let Some(slot) = layer.table.slot_of(expert).filter(|_| !self.gathered.contains(&expert)) else { continue };
            let transfer =
                layer.item(layer.slots, slot).transfer_to(layer.item(self.staging, expert - self.experts.start));
            // SAFETY: no scratch of this run covers a slot that is full, and the staging buffer is this fetch's.
            unsafe { driver.copy(gpu_stream.stream, transfer.expect("both are on the GPU"), layer.expert_bytes) }?;
            self.gathered.push(expert);
        }
        Ok(())
    }
}

impl Layer {
    /// `counts` are the picks of each expert that the GPU computes.
    fn fetch_the_rest(&mut self, copier: &Copier, counts: &[u32]) {
        let mut fetches = std::mem::take(&mut self.fetches);
        fetches.iter_mut().for_each(|fetch| fetch.start(self, copier, |expert| counts[expert as usize] > 0));
        (self.fetches, self.needed) = (fetches, Some(counts.iter().map(|&count| count > 0).collect()));
    }
}
