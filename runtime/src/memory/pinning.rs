//! Pins host memory in slices, and leaves pageable whatever the system refuses and the plan can run without.
//!
//! Windows and WSL limit what one call may pin and what a process may, and after one refusal they refuse the rest. So what
//! must be pinned goes first, then the same share of each layer's experts, and then the memory for conversations.

use super::arenas::refusal;
use super::{Base, Region};
use crate::driver::{self, Pinned};
use crate::gpus::Gpus;
use crate::machine::rebuild_advice;
use crate::{Error, Result};
use rayon::prelude::*;
use std::ops::Range;
use strata_command::console;
use strata_command::units::{GIB, MIB, size};
use strata_plan::{BufferId, Place, Plan, Role};
use strata_system::Pages;

/// From this size on, a slice is ordinary memory that is pinned once all cores have touched it. The driver would touch it
/// on one, which takes ten seconds for a model's experts.
const LARGE_BYTES: u64 = 2 * MIB;
const PAGE_BYTES: u64 = 4096;
/// Once Windows's budget for a GPU's share of RAM is used up, allocations on that GPU fail too.
const BUDGET_MARGIN_BYTES: u64 = 4 * GIB;

/// Buffers of a pinned arena that are allocated together.
pub struct Slice {
    pub arena: usize,
    pub bytes: Range<u64>,
    pub buffers: Vec<usize>,
    need: Need,
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// Kernels address it.
    Required,
    Experts,
    Conversations,
}

impl Slice {
    fn len(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}

/// A paged cache comes last, since a plan can be built without one.
fn slices(plan: &Plan) -> Vec<Slice> {
    let offloaded: Vec<_> = plan.offloaded_experts().map(BufferId::index).collect();
    let is_pinned = |&index: &usize| {
        matches!(plan.arenas[plan.buffers[index].arena as usize].place, Place::Pinned | Place::PartlyPinned { .. })
    };
    let mut buffers: Vec<_> = (0..plan.buffers.len()).filter(is_pinned).collect();
    buffers.sort_by_key(|&index| (plan.buffers[index].arena, plan.buffers[index].offset, plan.buffers[index].bytes));
    let mut slices: Vec<Slice> = Vec::new();
    for index in buffers {
        let buffer = &plan.buffers[index];
        let (arena, bytes) = (buffer.arena as usize, buffer.offset..buffer.offset + buffer.bytes);
        let need = match index {
            _ if offloaded.contains(&index) => Need::Experts,
            _ if index == plan.ports.conversations.index() && buffer.bytes > 0 => Need::Conversations,
            _ => Need::Required,
        };
        let is_small = |last: &Slice| (last.need, need) == (Need::Required, Need::Required) && last.len() < LARGE_BYTES;
        match slices.last_mut().filter(|last| last.arena == arena && (bytes.start < last.bytes.end || is_small(last))) {
            Some(last) => {
                last.bytes.end = last.bytes.end.max(bytes.end);
                last.buffers.push(index);
            }
            None => slices.push(Slice { arena, bytes, buffers: vec![index], need }),
        }
    }
    slices.sort_by_key(|slice| is_cache(plan, slice));
    slices
}

fn is_cache(plan: &Plan, slice: &Slice) -> bool {
    slice.buffers.iter().any(|&index| matches!(plan.buffers[index].role, Role::PerPosition { .. }))
        && !slice.buffers.contains(&plan.ports.history.index())
}

pub struct Pinning<'a> {
    plan: &'a Plan,
    gpus: &'a Gpus,
    slices: Vec<(Slice, Region, Option<Pages>)>,
    /// Why some are pageable.
    shortfall: Option<String>,
}

pub fn pin<'a>(plan: &'a Plan, gpus: &'a Gpus) -> Result<Pinning<'a>> {
    let mut pinning = Pinning { plan, gpus, slices: Vec::new(), shortfall: None };
    let mut slices = slices(plan);
    let mut take = |need| slices.extract_if(.., |slice| slice.need == need).collect::<Vec<_>>();
    take(Need::Required).into_iter().try_for_each(|slice| pinning.add(slice, 1.0))?;
    pinning.add_experts(take(Need::Experts))?;
    take(Need::Conversations).into_iter().try_for_each(|slice| pinning.add(slice, 1.0))?;
    Ok(pinning)
}

impl Pinning<'_> {
    /// If Windows's budget is short of the plan's, every layer gives up the same share.
    fn add_experts(&mut self, slices: Vec<Slice>) -> Result<()> {
        let arenas = &self.plan.arenas;
        let planned: f64 = slices.iter().map(|slice| arenas[slice.arena].pinned_share() * slice.len() as f64).sum();
        let room = |left: u64| left.saturating_sub(BUDGET_MARGIN_BYTES) as f64;
        let short = self.gpus.pinning_budget().filter(|&left| room(left) < planned);
        for slice in slices {
            let share = arenas[slice.arena].pinned_share() * short.map_or(1.0, |left| room(left) / planned);
            self.add(slice, share)?;
        }
        short.into_iter().for_each(|left| self.note_budget(left));
        Ok(())
    }

    /// Pins that share of the slice, from its start.
    fn add(&mut self, slice: Slice, share: f64) -> Result<()> {
        let (driver, bytes) = (self.gpus.gpu_stream(0, 0).enter()?, slice.len().max(1));
        let as_base = |Pinned { host, device }| Base::Pinned { host, device };
        let (base, pages) = if slice.need == Need::Required && bytes < LARGE_BYTES {
            let pinned = driver.allocate_pinned(bytes).map_err(|cause| self.cannot_pin(&slice, cause))?;
            // SAFETY: the memory has just been allocated.
            unsafe { (pinned.host as *mut u8).write_bytes(0, bytes as usize) };
            (as_base(pinned), None)
        } else {
            let arena = &self.plan.arenas[slice.arena];
            let mut pages = Pages::zeroed(bytes as usize).map_err(|cause| refusal(self.plan, arena, bytes, cause))?;
            let address = pages.as_mut_ptr() as usize;
            let mut base = Base::Host { address, writable: true };
            let pinned = if share < 1.0 { (share * bytes as f64) as u64 / PAGE_BYTES * PAGE_BYTES } else { bytes };
            if slice.need == Need::Required || (pinned > 0 && self.may_pin(pinned)) {
                touch(&mut pages);
                // SAFETY: the pages last as long as the arenas that the GPUs work on.
                match unsafe { driver.pin(address, pinned) } {
                    Ok(Pinned { host, device }) if pinned < bytes => base = Base::PartlyPinned { host, device, pinned },
                    Ok(whole) => base = as_base(whole),
                    Err(cause) if slice.need == Need::Required => return Err(self.cannot_pin(&slice, cause)),
                    // The driver is at its limit, and has yet to allocate for itself.
                    Err(cause) => _ = self.unpin_last(&cause),
                }
            }
            (base, Some(pages))
        };
        let region = Region { base, bytes: slice.len(), owner: None };
        self.slices.push((slice, region, pages));
        Ok(())
    }

    fn may_pin(&mut self, bytes: u64) -> bool {
        let is_short = |&left: &u64| left < bytes + BUDGET_MARGIN_BYTES;
        self.gpus.pinning_budget().filter(is_short).into_iter().for_each(|left| self.note_budget(left));
        self.shortfall.is_none()
    }

    fn note_budget(&mut self, left: u64) {
        self.shortfall.get_or_insert_with(|| format!("{} of the GPU's shared memory was left", size(left)));
    }

    /// Makes one more slice pageable, if the plan can run with that.
    fn unpin_last(&mut self, cause: &driver::DriverError) -> bool {
        self.shortfall.get_or_insert_with(|| cause.to_string());
        let mut optional = self.slices.iter_mut().rev().filter(|(slice, ..)| slice.need != Need::Required);
        let Some((_, region, _)) = optional.find(|(_, region, _)| region.pinned_bytes() > 0) else {
            return false;
        };
        let address = region.host_address().expect("a slice is on the host");
        region.base = Base::Host { address, writable: true };
        // SAFETY: no GPU has been given the memory yet.
        self.gpus.gpu_stream(0, 0).enter().and_then(|driver| unsafe { driver.unpin(address) }).is_ok()
    }

    /// Gives up pinned memory until an allocation on a GPU succeeds.
    pub fn yield_until<T>(&mut self, allocate: impl Fn() -> driver::Result<T>) -> driver::Result<T> {
        loop {
            match allocate() {
                Err(cause) if self.unpin_last(&cause) => {}
                outcome => return outcome,
            }
        }
    }

    /// Says so, if less is pinned than was planned.
    pub fn finish(mut self) -> Vec<(Slice, Region, Option<Pages>)> {
        if let Some(cause) = &self.shortfall {
            let (pinned, planned) = (size(self.pinned_bytes()), size(self.plan.pinned_bytes()));
            console::log(&format!(
                "warning: only {pinned} of the planned {planned} could be pinned ({cause}), so the rest is pageable \
                 and slower; --pin sets how much a plan asks for"
            ));
        }
        for (slice, region, pages) in &mut self.slices {
            let is_pageable = slice.need == Need::Experts && region.device_address().is_none();
            pages.iter_mut().filter(|_| is_pageable).for_each(Pages::lock);
        }
        self.slices
    }

    fn pinned_bytes(&self) -> u64 {
        self.slices.iter().map(|(_, region, _)| region.pinned_bytes()).sum()
    }

    fn cannot_pin(&self, slice: &Slice, cause: driver::DriverError) -> Error {
        let (name, bytes, pinned) = (&self.plan.arenas[slice.arena].name, size(slice.len()), self.pinned_bytes());
        let remedy = match is_cache(self.plan, slice) {
            true => rebuild_advice(&self.plan.target, &format!("auto --pin {}MiB", pinned / MIB + 1)),
            false => "close other programs that use the GPU".into(),
        };
        Error::Unfit(format!("cannot pin {bytes} for the arena `{name}`, after {}: {cause}; {remedy}", size(pinned)))
    }
}

/// Makes the OS provide every page, on all cores.
pub fn touch(pages: &mut [u8]) {
    let touch_part =
        |part: &mut [u8]| part.iter_mut().step_by(PAGE_BYTES as usize).for_each(|byte| *byte = std::hint::black_box(0));
    pages.par_chunks_mut(LARGE_BYTES as usize).for_each(touch_part);
}
