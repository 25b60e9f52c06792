//! A peer GPU's share of one layer's picks.

use super::lowering::Lowering;
use super::{Calls, NewScratch, Pass, feed_forward};
use strata_plan::abi::Control;
use strata_plan::op::{FeedForward, Op, Residual, Routed, Update};
use strata_plan::{BufferId, Extent, Mailbox};

/// The launches that read a request from `mailbox`, and add its picks to the sums there. `routed.experts` are the slots.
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
    let (declared, picks) = (crate::accesses(&Op::FeedForward(op.clone())), Extent::per_token(4 * routed.used));

    let from_host = Pass { control: host_control, ..*pass };
    let mut lowering = Lowering::new(&from_host, Vec::new(), scratch);
    lowering.declare(pass.control, Extent::fixed(size_of::<Control>() as u64));
    lowering.declare(mailbox, Extent::fixed(layout.sums()));
    lowering.declare(input, Extent::per_token(2 * layout.width));
    lowering.declare(slots, picks);
    lowering.declare(weights, picks);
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

    let lowering = &mut Lowering::new(pass, declared, scratch);
    lowering.declare(weights, picks);
    let [gate_up, mut sum] = feed_forward::lower_picks(lowering, &op, weights)?;
    sum.accesses.iter_mut().filter(|access| access.buffer == mailbox).for_each(|sums| sums.offset = layout.sums());
    Ok(vec![take, gate_up, sum])
}
