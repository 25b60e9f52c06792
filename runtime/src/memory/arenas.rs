//! Allocates a plan's arenas. Pinned ones come first, since Windows pins less once the card is full.

use super::pinning::{self, Slice};
use super::{Base, Region};
use crate::files::OpenFile;
use crate::gpus::Gpus;
use crate::machine::{PAGE_FILE_ADVICE, rebuild_advice};
use crate::{Error, Result};
use strata_command::units::size_and_bytes;
use strata_plan::{Arena, Place, Plan};
use strata_system::Pages;

/// Each with whether the driver has pinned it.
pub type HostPages = Vec<(Pages, bool)>;

/// Each buffer's bytes, all zeros unless its file is mapped, and the pages that hold those on the host.
pub fn allocate(plan: &Plan, gpus: &Gpus, files: &[OpenFile]) -> Result<(Vec<Region>, HostPages)> {
    let mut pinned = pinning::pin(plan, gpus)?;
    let (mut arenas, mut pages) = (Vec::new(), Vec::new());
    for (index, arena) in (0..).zip(&plan.arenas) {
        // The driver refuses to allocate nothing.
        let bytes = arena.bytes.max(1);
        let base = match arena.place {
            Place::Pinned | Place::PartlyPinned { .. } => None,
            Place::Mapped { file } => Some(Region::of(&**files[file as usize].mapping(), false).base),
            Place::Gpu { device } => {
                let gpu_stream = gpus.gpu_stream(device, 0);
                let address = pinned.yield_until(|| gpu_stream.enter()?.allocate(bytes));
                let address = address.map_err(|cause| refusal(plan, arena, arena.bytes, cause))?;
                // SAFETY: the bytes have just been allocated.
                unsafe { gpu_stream.enter()?.zero(gpu_stream.stream, address, bytes) }?;
                Some(Base::Gpu { device, address })
            }
            Place::Host => {
                let mut own = Pages::zeroed(bytes as usize).map_err(|cause| refusal(plan, arena, bytes, cause))?;
                if plan.offloaded_experts().any(|experts| plan.buffers[experts.index()].arena == index) {
                    own.lock();
                } else if plan.buffers[plan.ports.conversations.index()].arena == index && !gpus.cards.is_empty() {
                    // A snapshot would otherwise wait for its pages, and for longer than a GPU takes to read a follow-up.
                    pinning::touch(&mut own);
                }
                let address = own.as_mut_ptr() as usize;
                pages.push((own, false));
                Some(Base::Host { address, writable: true })
            }
        };
        arenas.push(base.map(|base| Region { base, bytes: arena.bytes, owner: None }));
    }
    gpus.finish()?;

    let mut regions: Vec<_> =
        plan.buffers.iter().map(|each| Some(arenas[each.arena as usize]?.part(each.offset, each.bytes))).collect();
    for (Slice { bytes, buffers, .. }, region, own) in pinned.finish() {
        for index in buffers {
            let buffer = &plan.buffers[index];
            regions[index] = Some(region.part(buffer.offset - bytes.start, buffer.bytes));
        }
        pages.extend(own.map(|own| (own, region.pinned_bytes() > 0)));
    }
    Ok((regions.into_iter().map(|region| region.expect("a buffer is in an arena or in a slice")).collect(), pages))
}

pub fn refusal(plan: &Plan, arena: &Arena, bytes: u64, cause: impl std::fmt::Display) -> Error {
    let (name, bytes, advice) = (&arena.name, size_and_bytes(bytes), rebuild_advice(&plan.target, "auto"));
    Error::Unfit(format!(
        "cannot allocate {bytes} for the arena `{name}`: {cause}; free memory{PAGE_FILE_ADVICE}, or {advice}"
    ))
}
