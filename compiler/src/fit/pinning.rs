//! Pins the memory for conversations where the budget allows: a GPU copies to it ten times as fast.

use strata_plan::{Place, Plan};

/// The margin in each GPU's overhead has room for the page tables of this much.
const MOST_PINNED_BYTES: u64 = 16 << 30;

/// Comes after the experts have taken their share, since they are needed for every token.
pub fn pin_conversations(plan: &mut Plan) {
    let arena = plan.buffers[plan.ports.conversations.index()].arena as usize;
    let (place, bytes) = (plan.arenas[arena].place, plan.arenas[arena].bytes);
    let fits = bytes <= MOST_PINNED_BYTES && plan.pinned_bytes() + bytes <= plan.target.host.pinned_budget_bytes;
    if place == Place::Host && fits && !plan.target.devices.is_empty() {
        plan.arenas[arena].place = Place::Pinned;
    }
}
