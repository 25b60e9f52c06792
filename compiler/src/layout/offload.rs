//! The steps of layers whose routed experts live on the host. `tiers` then gives them their memory.

use super::Placement;
use super::lower::{Lowered, Pending};
use crate::graph::Storage;
use std::collections::BTreeMap;
use strata_kernels::cuda::{self, ExpertSource, Pass, Unsupported};
use strata_kernels::weights::layout::expert_bytes;
use strata_plan::op::{FeedForward, Op, Routed};
use strata_plan::{Access, Action, BufferId, ExpertStep, Extent, Mailbox, Mode, Step};

/// A chunk computes with one staging buffer while the next layer's is filled.
const STAGING_BUFFERS: usize = 2;

/// The buffers that all programs share.
#[derive(Default)]
pub(super) struct Offload {
    devices: Vec<u32>,
    /// By the weight that they hold copies of.
    pub slots: BTreeMap<BufferId, BufferId>,
    /// By device.
    mailboxes: BTreeMap<u32, BufferId>,
}

impl Offload {
    pub fn new(placement: &Placement) -> Self {
        Self { devices: placement.offloading.clone(), ..Self::default() }
    }
}

impl Lowered {
    /// The operation, if its experts are to live on the host. A draft block's are few and run often, so they never do.
    pub fn offloaded<'a>(&self, op: &'a Op) -> Option<(&'a FeedForward, &'a Routed)> {
        let Op::FeedForward(op @ FeedForward { routed: Some(routed), .. }) = op else { return None };
        let in_trunk = matches!(self.buffers[routed.experts.index()].storage, Storage::Packed { pack: 0, .. });
        (in_trunk && self.offload.devices.contains(&self.device)).then_some((op, routed))
    }

    pub fn offloaded_steps(
        &mut self,
        operation: u32,
        (op, routed): (&FeedForward, &Routed),
        prefix: &str,
        pass: &Pass,
    ) -> Result<Vec<Pending>, Unsupported> {
        let access = |buffer, mode, extent| Access { buffer, mode, offset: 0, extent };
        let all_experts = Extent::fixed(u64::from(routed.router.shape.rows) * expert_bytes(routed));
        let slots = self.slots_for(routed, prefix)?;
        let mut accesses =
            vec![access(routed.experts, Mode::Read, all_experts), access(slots, Mode::Read, Extent::fixed(0))];
        let (kind, source) = if pass.chunk {
            let staging = self.add(format!("{prefix}staged experts"), Storage::Scratch);
            accesses.push(access(staging, Mode::Update, all_experts));
            accesses.push(access(routed.chosen, Mode::Read, Extent::per_token(4 * routed.used)));
            (ExpertStep::Stage, ExpertSource::Staged(staging))
        } else {
            let mailbox = self.mailbox();
            accesses.push(access(mailbox, Mode::Update, Extent::fixed(Mailbox { width: routed.gate.columns }.bytes())));
            (ExpertStep::Serve, ExpertSource::Served { slots, mailbox })
        };
        let scratch = &mut |name: &str| self.add([prefix, name].concat(), Storage::Scratch);
        let [before, after] = cuda::lower_offloaded(op, routed, source, pass, scratch)?.map(|calls| {
            calls.into_iter().map(|mut call| {
                // There are no slots yet.
                call.accesses.iter_mut().filter(|each| each.buffer == slots).for_each(|each| each.extent.fixed = 0);
                Pending::Call(Some(operation), call)
            })
        });
        let step = Step { operation: Some(operation), queue: self.queue(0), action: Action::Experts(kind), accesses };
        Ok(before.chain([Pending::Step(step)]).chain(after).collect())
    }

    fn slots_for(&mut self, routed: &Routed, prefix: &str) -> Result<BufferId, Unsupported> {
        if let Some(&slots) = self.offload.slots.get(&routed.experts) {
            return Ok(slots);
        }
        let bytes = expert_bytes(routed);
        let slot_bytes =
            bytes.try_into().map_err(|_| Unsupported(format!("an expert has {bytes} bytes, above 4 GiB")))?;
        let slots = self.add(format!("{prefix}expert slots"), Storage::Slots { experts: routed.experts, slot_bytes });
        self.offload.slots.insert(routed.experts, slots);
        Ok(slots)
    }

    fn mailbox(&mut self) -> BufferId {
        let known = self.offload.mailboxes.get(&self.device).copied();
        let mailbox = known.unwrap_or_else(|| self.add("expert mailbox".into(), Storage::Port));
        self.offload.mailboxes.insert(self.device, mailbox);
        mailbox
    }
}

/// Starts each of one GPU's staging buffers as early as the ring allows: when the one that it replaces has been used.
pub(super) fn add_fetches(pending: &mut Vec<Pending>) {
    let stages = pending.iter().filter_map(|entry| match entry {
        Pending::Step(step) if step.action == Action::Experts(ExpertStep::Stage) => Some(step.clone()),
        _ => None,
    });
    let stages: Vec<Step> = stages.collect();
    for (index, stage) in stages.iter().enumerate().rev() {
        let replaced = index.checked_sub(STAGING_BUFFERS).map(|earlier| stages[earlier].operation);
        let ends = |entry: &Pending| matches!(entry, Pending::Call(operation, _) if Some(*operation) == replaced);
        let place = pending.iter().rposition(ends).map_or(0, |last| last + 1);
        let accesses = vec![stage.accesses[0], stage.accesses[1], Access { mode: Mode::Write, ..stage.accesses[2] }];
        let fetch = Step { operation: None, queue: stage.queue, action: Action::Experts(ExpertStep::Fetch), accesses };
        pending.insert(place, Pending::Step(fetch));
    }
}
