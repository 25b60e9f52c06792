//! A peer GPU's share of one layer's assignments.

use super::lowering::Lowering;
use super::{Calls, NewScratch, Pass, feed_forward};
use strata_plan::op::{FeedForward, Op, Residual, Routed, Update};
use strata_plan::{BufferId, Extent, Mailbox};

/// The launches that read a request from `mailbox`, and add its assignments to the sums there.
/// `routed.experts` are the slots.
pub fn lower_peer(
    routed: &Routed,
    mailbox: BufferId,
    host_control: BufferId,
    pass: &Pass,
    scratch: NewScratch,
) -> Calls {
    let layout = Mailbox { width: routed.gate.columns };
    let (input, slots, weights) = (scratch("input"), scratch("slots of picks"), scratch("expert weights"));
    let op = FeedForward {
        input,
        routed: Some(Routed { chosen: slots, ..routed.clone() }),
        dense: None,
        update: Update {
            residual: Residual { buffer: mailbox, streams: 1, width: layout.width },
            weights: None,
            scale: 1.0,
        },
    };
    let assignments = Extent::per_token(4 * routed.used);

    let from_host = Pass { control: host_control, ..*pass };
    let mut lowering = Lowering::new(&from_host, scratch);
    lowering.declare(pass.control, pass.control_extent());
    lowering.declare(mailbox, Extent::fixed(layout.sums()));
    lowering.declare(input, Extent::per_token(2 * layout.width));
    lowering.declare(slots, assignments);
    lowering.declare(weights, assignments);
    let take = lowering
        .kernel("take", "offload/take", Mailbox::PICKS)
        .read("MAILBOX", mailbox)
        .write("DEVICE_CONTROL", pass.control)
        .write("INPUT", input)
        .write("SLOTS", slots)
        .write("EXPERT_WEIGHTS", weights)
        .constant("USED", routed.used)
        .constant("WIDTH", layout.width)
        .constant("ORDERS_AT", Mailbox::ORDERS)
        .constant("WEIGHTS_AT", Mailbox::WEIGHTS)
        .constant("INPUTS_AT", Mailbox::INPUTS)
        .call([1, 1, 1])?;
    drop(lowering);

    let lowering = &mut Lowering::of(&Op::FeedForward(op.clone()), pass, scratch);
    lowering.declare(weights, assignments);
    let [gate_up, mut sum] = feed_forward::lower_assignments(lowering, &op, weights)?;
    sum.accesses.iter_mut().filter(|access| access.buffer == mailbox).for_each(|sums| sums.offset = layout.sums());
    Ok(vec![take, gate_up, sum])
}
