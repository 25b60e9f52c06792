//! Feed-forward networks whose routed experts live on the host.

use super::kernel::Kernel;
use super::lowering::Lowering;
use super::{Call, NewScratch, Pass, Unsupported, feed_forward};
use crate::weights::layout::expert_bytes;
use strata_plan::op::{FeedForward, Op, Routed};
use strata_plan::{BufferId, Extent, Mailbox};

/// Together they keep several times more bytes under way than the fastest link needs.
const PULLING_BLOCKS: u32 = 24;
const COLLECTING_THREADS: u32 = 128;

/// Where the GPU finds a layer's experts.
#[derive(Clone, Copy, Debug)]
pub enum ExpertSource {
    /// In a chunk: a buffer that stands for the weight.
    Staged(BufferId),
    /// In a window: as the host directs.
    Served { slots: BufferId, mailbox: BufferId },
}

/// The launches up to the one that chooses the experts, and those after it. The host's step goes between them.
pub fn lower_offloaded(
    op: &FeedForward,
    routed: &Routed,
    source: ExpertSource,
    pass: &Pass,
    scratch: NewScratch,
) -> Result<[Vec<Call>; 2], Unsupported> {
    let (ExpertSource::Staged(experts) | ExpertSource::Served { slots: experts, .. }) = source;
    let op = FeedForward { routed: Some(Routed { experts, ..routed.clone() }), ..op.clone() };
    let lowering = &mut Lowering::new(pass, crate::accesses(&Op::FeedForward(op.clone())), scratch);
    let exchange = match source {
        ExpertSource::Staged(_) => None,
        ExpertSource::Served { mailbox, .. } => {
            let layout = Mailbox { width: routed.gate.columns };
            lowering.declare(mailbox, Extent::fixed(layout.bytes()));
            lowering.declare(routed.experts, lowering.extent(experts));
            let slots = lowering.scratch("slots of picks", Extent::per_token(4 * routed.used));
            Some(Exchange { host_experts: routed.experts, mailbox, layout, slots })
        }
    };
    let mut calls = feed_forward::lower(lowering, &op, exchange)?;
    let chooses = calls.iter().position(|call| call.accesses.iter().any(|access| access.buffer == routed.chosen));
    let rest = calls.split_off(chooses.expect("some launch chooses the experts") + 1);
    Ok([calls, rest])
}

/// A window's dealings with the host.
#[derive(Clone, Copy)]
pub struct Exchange {
    host_experts: BufferId,
    mailbox: BufferId,
    layout: Mailbox,
    /// u32 `[T][used]`: each pick's slot.
    pub slots: BufferId,
}

impl Exchange {
    /// `choosing` gives a kernel what `routing.cuh` needs.
    pub fn post<'k>(
        self,
        lowering: &'k Lowering,
        op: &FeedForward,
        choosing: impl FnOnce(Kernel<'k>) -> Kernel<'k>,
    ) -> Result<Call, Unsupported> {
        choosing(lowering.kernel("post", "offload/post", Mailbox::PICKS))
            .read("INPUT", op.input)
            .update("MAILBOX", self.mailbox)
            .constant("WIDTH", self.layout.width)
            .constant("DOORBELL_AT", Mailbox::DOORBELL)
            .constant("DONE_AT", Mailbox::DONE)
            .constant("ORDERS_AT", Mailbox::ORDERS)
            .constant("EXPERTS_AT", Mailbox::EXPERTS)
            .constant("WEIGHTS_AT", Mailbox::WEIGHTS)
            .constant("INPUTS_AT", Mailbox::INPUTS)
            .call([1, 1, 1])
            .map(|call| Call { traffic: Extent::per_token(2 * self.layout.width), ..call })
    }

    /// `routed.experts` are the slots.
    pub fn pull(self, lowering: &Lowering, routed: &Routed) -> Result<Call, Unsupported> {
        let pieces = (expert_bytes(routed) / 16).div_ceil(Mailbox::PICKS.into());
        lowering
            .kernel("pull", "offload/pull", Mailbox::PICKS)
            .read("MAILBOX", self.mailbox)
            .read("CHOSEN", routed.chosen)
            .read("HOST_BLOBS", self.host_experts)
            .update("BLOBS", routed.experts)
            .write("SLOTS", self.slots)
            .constant("USED", routed.used)
            .constant("EXPERT_BYTES", expert_bytes(routed))
            .constant("ORDERS_AT", Mailbox::ORDERS)
            .constant("ORDER_USE", Mailbox::ORDER_USE)
            .constant("ORDER_PULL", Mailbox::ORDER_PULL)
            .constant("ORDER_SLOT", Mailbox::ORDER_SLOT)
            .shared("COUNT_AT", 4)
            .shared("PULLS_AT", 8 * Mailbox::PICKS)
            .call([pieces.min(PULLING_BLOCKS.into()) as u32, 1, 1])
            .map(|call| Call { traffic: Extent::per_token(4 * routed.used), ..call })
    }

    pub fn collect(self, lowering: &Lowering, op: &FeedForward, used: u32) -> Result<Call, Unsupported> {
        lowering
            .kernel("collect", "offload/collect", COLLECTING_THREADS)
            .read("MAILBOX", self.mailbox)
            .read("SLOTS", self.slots)
            .updates(op.update)
            .constant("USED", used)
            .constant("DONE_AT", Mailbox::DONE)
            .constant("SUMS_AT", self.layout.sums())
            .call([self.layout.width.div_ceil(4 * COLLECTING_THREADS), lowering.pass.capacity, 1])
            .map(|call| Call { traffic: Extent::per_token(4 * self.layout.width), ..call })
    }
}
