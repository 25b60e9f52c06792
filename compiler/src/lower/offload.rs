//! The steps of layers whose routed experts live on the host.

use super::stream::{Stream, Work};
use crate::partition::ExpertPorts;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use strata_cuda::{self as cuda, ExpertSource, Prediction, StagedExperts, Unsupported};
use strata_plan::op::{FeedForward, Op, Routed};
use strata_plan::{Access, Action, BufferId, ExpertStep, Extent, Handover, Mailbox, Mode};
use strata_quant::layout::expert_bytes;

/// A chunk computes with one staging buffer while the others are filled.
const STAGING_BUFFERS: usize = 3;
/// The buffers must keep the link busy while the GPU does the rest of a layer, and that time grows with the chunk.
const STAGING_BYTES_PER_TOKEN: u64 = 32 << 10;
/// For one layer. Each group takes two launches, which few experts would not fill.
const MOST_GROUPS: u64 = 16;

/// `next` is the next such layer on this GPU, with its cache.
pub(super) fn feed_forward(
    stream: &mut Stream,
    operation: Option<u32>,
    op: &Op,
    (cache, ExpertPorts { mailbox, predicted, handover }): (BufferId, ExpertPorts),
    next: Option<(&Routed, BufferId)>,
    prefix: &str,
) -> Result<Vec<Work>, Unsupported> {
    let Op::FeedForward(op @ FeedForward { routed: Some(routed), .. }) = op else {
        unreachable!("only routed experts are offloaded")
    };
    let access = |buffer, mode, extent| Access { buffer, mode, offset: 0, extent };
    let (count, expert_bytes, pass) = (routed.router.shape.rows, expert_bytes(routed), stream.pass);
    let weights = |experts: &Range<u32>| Access {
        offset: u64::from(experts.start) * expert_bytes,
        ..access(routed.experts, Mode::Read, Extent::fixed(experts.len() as u64 * expert_bytes))
    };
    let all = weights(&(0..count));
    let cached = Access { buffer: cache, ..all };
    let groups: Vec<_>;
    let (source, host_steps) = if pass.prefill {
        let stage = |experts: Range<u32>| {
            let name = format!("{prefix}staged experts {} to {}", experts.start, experts.end - 1);
            StagedExperts { experts, buffer: stream.scratch(name) }
        };
        groups = staging_groups(count, expert_bytes, pass.capacity).map(stage).collect();
        let chosen = access(routed.chosen, Mode::Read, Extent::per_token(4 * routed.used));
        let stage = |group: &StagedExperts| {
            let weights = weights(&group.experts);
            (ExpertStep::Stage, vec![weights, cached, access(group.buffer, Mode::Update, weights.extent), chosen])
        };
        let picks = access(handover, Mode::Update, Extent::fixed(Handover::new(routed, pass.capacity).bytes()));
        let share = (ExpertStep::Share, vec![all, cached, picks, chosen]);
        (
            ExpertSource::Staged { groups: &groups, handover },
            [share].into_iter().chain(groups.iter().map(stage)).collect(),
        )
    } else {
        let request = access(mailbox, Mode::Update, Extent::fixed(Mailbox { width: routed.gate.columns }.bytes()));
        let next = next.filter(|(next, _)| Prediction::is_possible(routed, next, &pass));
        let prefetch = next.into_iter().flat_map(|(_, slots)| {
            let picks = Extent::fixed((4 * pass.capacity * routed.used).into());
            [access(predicted, Mode::Read, picks), Access { buffer: slots, mode: Mode::Update, ..all }]
        });
        let prediction = next.map(|(next, _)| Prediction { router: next.router, picks: predicted });
        let serve = (ExpertStep::Serve, [all, cached, request].into_iter().chain(prefetch).collect());
        (ExpertSource::Served { slots: cache, mailbox, prediction }, vec![serve])
    };
    let scratch = &mut |name: &str| stream.scratch([prefix, name].concat());
    let (mut work, mut host_steps) = (Vec::new(), host_steps.into_iter());
    for calls in cuda::lower_offloaded(op, routed, source, &pass, scratch)? {
        work.extend(calls.into_iter().map(|call| Work::Launch(operation, call)));
        work.extend(host_steps.next().map(|(kind, accesses)| Work::Other(operation, Action::Experts(kind), accesses)));
    }
    Ok(work)
}

/// Cuts a layer's experts into runs of nearly equal length.
fn staging_groups(experts: u32, expert_bytes: u64, chunk: u32) -> impl Iterator<Item = Range<u32>> {
    let wanted = (u64::from(experts) * expert_bytes).div_ceil(u64::from(chunk) * STAGING_BYTES_PER_TOKEN);
    let groups = wanted.min(MOST_GROUPS).min(experts.into());
    let start = move |group: u64| (group * u64::from(experts) / groups) as u32;
    (0..groups).map(move |group| start(group)..start(group + 1))
}

/// Starts to fill each of one GPU's staging buffers as early as the ring allows: when the one that it replaces has been
/// used.
pub(super) fn with_fetches(work: Vec<Work>) -> Vec<Work> {
    let stages = work.iter().filter_map(|entry| match entry {
        Work::Other(_, Action::Experts(ExpertStep::Stage), accesses) => accesses.first_chunk().copied(),
        _ => None,
    });
    let mut last_use: BTreeMap<_, _> = stages.clone().map(|[_, _, staging]| (staging.buffer, 0)).collect();
    for (index, entry) in work.iter().enumerate() {
        let Work::Launch(_, call) = entry else { continue };
        call.accesses.iter().for_each(|access| _ = last_use.entry(access.buffer).and_modify(|last| *last = index));
    }
    let fetch = |[weights, cache, staging]: [Access; 3]| {
        let accesses = vec![weights, cache, Access { mode: Mode::Write, ..staging }];
        Work::Other(None, Action::Experts(ExpertStep::Fetch), accesses)
    };
    let frees: BTreeSet<_> = last_use.into_values().collect();
    let mut fetches = stages.map(fetch).collect::<Vec<_>>().into_iter();
    let mut all: Vec<_> = fetches.by_ref().take(STAGING_BUFFERS).collect();
    for (index, entry) in work.into_iter().enumerate() {
        all.push(entry);
        all.extend(fetches.by_ref().take(frees.contains(&index).into()));
    }
    all
}
