//! Feed-forward networks whose routed experts live on the host.

use super::kernel::{Kernel, routing_bytes};
use super::lowering::Lowering;
use super::matmul::ROUTED_SCALE;
use super::{Call, NewScratch, Pass, Unsupported, feed_forward};
use std::ops::Range;
use strata_plan::op::{FeedForward, Matrix, Op, Projection, Routed};
use strata_plan::{BufferId, Extent, Handover, Mailbox};
use strata_quant::layout::{expert_bytes, matrix_bytes};

/// Where the GPU finds a layer's experts.
#[derive(Clone, Copy, Debug)]
pub enum ExpertSource<'a> {
    /// In a prefill chunk: in groups, one after another, but for those that the host keeps for the CPU.
    Staged { groups: &'a [StagedExperts], handover: BufferId },
    /// In a decode step: as the host directs.
    Served { slots: BufferId, mailbox: BufferId, prediction: Option<Prediction> },
}

/// The next layer's router, and the pinned buffer for what it picks from this layer's input.
#[derive(Clone, Copy, Debug)]
pub struct Prediction {
    pub router: Matrix,
    pub picks: BufferId,
}

impl Prediction {
    /// The kernel that routes must hold both layers' candidates, for every row of the step.
    pub fn is_possible(routed: &Routed, next: &Routed, pass: &Pass) -> bool {
        let routing = |routed: &Routed| (routed.router.shape.rows, routed.router.shape.columns, routed.used);
        routing(next) == routing(routed)
            && routing_bytes(routed.router.shape.rows, 2 * pass.capacity) <= pass.device.shared_bytes_per_block
    }
}

/// Neighbouring experts of one layer, and the buffer in which a prefill chunk finds them.
#[derive(Clone, Debug)]
pub struct StagedExperts {
    pub experts: Range<u32>,
    pub buffer: BufferId,
}

/// Runs of launches. One step of the host's goes between each two: it serves a decode step, or it shares out a chunk's
/// picks and then stages each group.
pub fn lower_offloaded(
    op: &FeedForward,
    routed: &Routed,
    source: ExpertSource,
    pass: &Pass,
    scratch: NewScratch,
) -> Result<Vec<Vec<Call>>, Unsupported> {
    match source {
        ExpertSource::Staged { groups, handover } => {
            let lowering = &mut Lowering::of(&Op::FeedForward(op.clone()), pass, scratch);
            for group in groups {
                lowering.declare(group.buffer, Extent::fixed(group.experts.len() as u64 * expert_bytes(routed)));
            }
            let layout = Handover::new(routed, pass.capacity);
            lowering.declare(handover, Extent::fixed(layout.bytes()));
            let calls = feed_forward::lower(lowering, op, None, Some(Staging { groups, handover, layout }))?;
            Ok(cut_before(calls, [handover].into_iter().chain(groups.iter().map(|group| group.buffer))))
        }
        ExpertSource::Served { slots: experts, mailbox, prediction } => {
            let op = FeedForward { routed: Some(Routed { experts, ..routed.clone() }), ..op.clone() };
            let lowering = &mut Lowering::of(&Op::FeedForward(op.clone()), pass, scratch);
            let layout = Mailbox { width: routed.gate.columns };
            lowering.declare(mailbox, Extent::fixed(layout.bytes()));
            lowering.declare(routed.experts, lowering.extent(experts));
            let slots = lowering.scratch("slots of picks", Extent::per_token(4 * routed.used));
            let pulls = lowering.scratch("experts to pull", Extent::per_token(4 * routed.used));
            let predicted = prediction.map(|Prediction { router: matrix, picks }| {
                lowering.declare(matrix.buffer, Extent::fixed(matrix_bytes(matrix.shape)));
                lowering.declare(picks, Extent::per_token(4 * routed.used));
                let output = lowering.scratch("next router logits", Extent::per_token(4 * matrix.shape.rows));
                (Projection { matrix, output }, picks)
            });
            let exchange = Exchange { host_experts: routed.experts, mailbox, layout, slots, pulls, predicted };
            Ok(cut_before(feed_forward::lower(lowering, &op, Some(exchange), None)?, [experts]))
        }
    }
}

/// Starts a new run at the first launch that uses each buffer.
fn cut_before(mut calls: Vec<Call>, buffers: impl IntoIterator<Item = BufferId>) -> Vec<Vec<Call>> {
    let mut runs = Vec::new();
    for buffer in buffers {
        let first = calls.iter().position(|call| call.accesses.iter().any(|access| access.buffer == buffer));
        runs.push(calls.drain(..first.expect("some launch reads the experts")).collect());
    }
    runs.push(calls);
    runs
}

/// A prefill chunk's dealings with the host.
#[derive(Clone, Copy)]
pub struct Staging<'a> {
    pub groups: &'a [StagedExperts],
    pub handover: BufferId,
    layout: Handover,
}

impl Staging<'_> {
    fn kernel<'k>(self, lowering: &'k Lowering, name: &'static str, file: &'static str, used: u32) -> Kernel<'k> {
        lowering
            .kernel(name, file, 128)
            .constant("USED", used)
            .constant("WIDTH", self.layout.width)
            .constant("COUNT_AT", Handover::COUNT)
            .constant("PICKS_AT", self.layout.picks())
            .streams(Extent::fixed(0))
    }

    pub fn hand_over(self, lowering: &Lowering, input: BufferId, used: u32) -> Result<Call, Unsupported> {
        self.kernel(lowering, "hand_over", "offload/hand_over", used)
            .read("INPUT", input)
            .update("HANDOVER", self.handover)
            .constant("INPUTS_AT", self.layout.inputs())
            .call([self.layout.rows, 1, 1])
    }

    pub fn take_back(
        self,
        lowering: &Lowering,
        [weights, results]: [BufferId; 2],
        used: u32,
    ) -> Result<Call, Unsupported> {
        self.kernel(lowering, "take_back", "offload/take_back", used)
            .read("HANDOVER", self.handover)
            .read("EXPERT_WEIGHTS", weights)
            .update("OUTPUT", results)
            .constant("RESULTS_AT", self.layout.results())
            .float("SCALE", 1.0 / ROUTED_SCALE)
            .call([self.layout.rows, 1, 1])
    }
}

/// A decode step's dealings with the host.
#[derive(Clone, Copy)]
pub struct Exchange {
    host_experts: BufferId,
    mailbox: BufferId,
    layout: Mailbox,
    /// u32 `[T][used]`: each assignment's slot.
    pub slots: BufferId,
    /// The same: the expert that is to be copied there.
    pulls: BufferId,
    /// The next layer's router, and where its picks go.
    pub predicted: Option<(Projection, BufferId)>,
}

impl Exchange {
    /// `choosing` gives a kernel what `routing.cuh` needs, for so many warps.
    pub fn post<'k>(
        self,
        lowering: &'k Lowering,
        op: &FeedForward,
        choosing: impl FnOnce(Kernel<'k>, u32) -> Kernel<'k>,
    ) -> Result<Call, Unsupported> {
        let warps = lowering.pass.capacity * (1 + u32::from(self.predicted.is_some()));
        choosing(lowering.kernel("post", "offload/post", Mailbox::PICKS.max(32 * warps)), warps)
            .read("NEXT_LOGITS", self.predicted.map(|(router, _)| router.output))
            .write("PREDICTED", self.predicted.map(|(_, picks)| picks))
            .constant("TOKENS", lowering.pass.capacity)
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
    pub fn pull(self, lowering: &Lowering, routed: &Routed) -> Result<[Call; 2], Unsupported> {
        let threads = (lowering.pass.capacity * routed.used).next_multiple_of(32);
        let kernel = |name, file, threads| {
            lowering
                .kernel(name, file, threads)
                .constant("USED", routed.used)
                .constant("EXPERT_BYTES", expert_bytes(routed))
                .streams(Extent::per_token(4 * routed.used))
        };
        let receive = kernel("receive", "offload/receive", threads)
            .read("MAILBOX", self.mailbox)
            .read("CHOSEN", routed.chosen)
            .read("BLOBS", routed.experts)
            .write("SLOTS", self.slots)
            .write("PULLS", self.pulls)
            .constant("ORDERS_AT", Mailbox::ORDERS)
            .constant("ORDER_USE", Mailbox::ORDER_USE)
            .constant("ORDER_PULL", Mailbox::ORDER_PULL)
            .constant("ORDER_SLOT", Mailbox::ORDER_SLOT)
            .call([1, 1, 1])?;
        let pieces = (expert_bytes(routed) / 16).div_ceil(Mailbox::PICKS.into());
        let pull = kernel("pull", "offload/pull", Mailbox::PICKS)
            .read("SLOTS", self.slots)
            .read("PULLS", self.pulls)
            .read("HOST_BLOBS", self.host_experts)
            .update("BLOBS", routed.experts)
            .shared("COUNT", 4)
            .shared("LIST", 8 * Mailbox::PICKS)
            .call([pieces.min(lowering.tuning.table.pull_blocks.into()) as u32, 1, 1])?;
        Ok([receive, pull])
    }

    pub fn collect(self, lowering: &Lowering, op: &FeedForward, used: u32) -> Result<Call, Unsupported> {
        let threads = lowering.tuning.table.collect_threads.min(self.layout.width.div_ceil(4).next_multiple_of(32));
        lowering
            .kernel("collect", "offload/collect", threads)
            .read("MAILBOX", self.mailbox)
            .read("SLOTS", self.slots)
            .updates(op.update)
            .constant("USED", used)
            .constant("DONE_AT", Mailbox::DONE)
            .constant("SUMS_AT", self.layout.sums())
            .call([self.layout.width.div_ceil(4 * threads), lowering.pass.capacity, 1])
            .map(|call| Call { traffic: Extent::per_token(4 * self.layout.width), ..call })
    }
}
