//! Adds up each kind of memory anew, as a second opinion on the sums that the planner works with.

use super::Verdict;
use crate::{Place, Plan, Role};

pub(super) fn check(plan: &Plan) -> Verdict {
    let (host, devices) = (&plan.target.host, &plan.target.devices);
    let mut on_device: Vec<u128> = devices.iter().map(|device| device.overhead_bytes.into()).collect();
    let (mut pageable, mut pinned) = (u128::from(host.overhead_bytes), 0);
    for arena in &plan.arenas {
        *match arena.place {
            Place::Host => &mut pageable,
            Place::Pinned => &mut pinned,
            Place::PartlyPinned { bytes } => {
                pinned += u128::from(bytes);
                pageable += u128::from(arena.bytes - bytes);
                continue;
            }
            Place::Gpu { device } => &mut on_device[device as usize],
            Place::Mapped { .. } => continue,
        } += u128::from(arena.bytes);
    }
    // Of a mapped file, only a table and the experts that some GPU caches may stay on disk.
    let mut needs_ram = vec![true; plan.buffers.len()];
    for (index, buffer) in plan.buffers.iter().enumerate() {
        match &buffer.role {
            Role::Slots { experts, .. } => needs_ram[experts.index()] = false,
            Role::Weight(contents) if contents.in_place => needs_ram[index] = false,
            _ => {}
        }
    }
    for (buffer, needs_ram) in plan.buffers.iter().zip(needs_ram) {
        if needs_ram && matches!(super::place(plan, buffer), Place::Mapped { .. }) {
            pageable += u128::from(buffer.bytes);
        }
    }

    let within = |what: &str, planned: u128, budget: u64| {
        require!(planned <= budget.into(), Budget, "{what}: {planned} bytes are planned, and the budget is {budget}");
        Ok(())
    };
    let mut on_host = pageable + pinned;
    for (index, (device, mut planned)) in devices.iter().zip(on_device).enumerate() {
        if device.unified {
            on_host += planned;
            planned = on_host;
        }
        within(&format!("GPU {index} ({})", device.name), planned, device.budget_bytes)?;
    }
    within("host memory", on_host, host.budget_bytes)?;
    within("pinned memory", pinned, host.pinned_budget_bytes)
}
