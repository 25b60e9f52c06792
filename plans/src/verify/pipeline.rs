//! A chunk's stages. `flow` proves one run sound; this proves that overlapping two runs changes neither.
//!
//! The stages and the hand-overs between them cut a program into segments. The runtime lets a segment of one chunk
//! pass or overlap only those of an earlier chunk that are two or more segments further on.

use super::{Scope, Verdict, place};
use crate::{Action, Buffer, Mode, Place, ProgramKind, Queue, Role};
use std::collections::{BTreeMap, HashMap};

/// Whether each buffer on the host that a segment touches is also written by it.
type Footprint = BTreeMap<usize, bool>;

pub(super) fn check(scope: Scope) -> Verdict {
    let (stages, steps) = (&scope.program.stages, &scope.program.steps);
    if stages.is_empty() {
        return Ok(());
    }
    let (devices, count) = (scope.plan.target.devices.len(), steps.len());
    require!(scope.program.kind == ProgramKind::Prefill, Structure, "it has stages, and only a chunk may");
    require!(stages.len() <= devices, Structure, "it has {} stages for {devices} GPUs", stages.len());
    let bounds: Vec<usize> = stages.iter().flat_map(|stage| [stage.start as usize, stage.end as usize]).collect();
    require!(
        bounds.is_sorted() && (bounds[0], bounds[bounds.len() - 1]) == (0, count),
        Structure,
        "its stages, {stages:?}, must lead in order from step 0 to step {count}"
    );

    let mut signalled_in = HashMap::new();
    let mut footprints = Vec::new();
    for (segment, ends) in bounds.windows(2).enumerate() {
        let mut footprint = Footprint::new();
        for index in ends[0]..ends[1] {
            check_step(scope, segment, index, &mut signalled_in, &mut footprint)
                .map_err(|error| error.within(scope.describe_step(index)))?;
        }
        footprints.push(footprint);
    }
    for (segment, footprint) in footprints.iter().enumerate() {
        footprints.iter().skip(segment + 2).try_for_each(|later| check_apart(scope, footprint, later))?;
    }
    Ok(())
}

/// Stage `n` is segment `2 n`, and the hand-over to it is the segment before.
fn check_step(
    scope: Scope,
    segment: usize,
    index: usize,
    signalled_in: &mut HashMap<u32, usize>,
    footprint: &mut Footprint,
) -> Verdict {
    let (plan, step, stage) = (scope.plan, &scope.program.steps[index], segment.div_ceil(2));
    let hands_over = segment % 2 == 1;
    if let Queue::Gpu { device, .. } = step.queue {
        require!(device as usize == stage, Owner, "it belongs to stage {stage}, and runs on GPU {device}");
    }
    if let Action::Signal { event } | Action::Wait { event } = step.action {
        let first = *signalled_in.entry(event).or_insert(segment);
        require!(segment <= first + 1, Order, "it uses event {event}, which a later chunk may signal meanwhile");
    }
    for access in &step.accesses {
        let buffer @ Buffer { name, role, .. } = &plan.buffers[access.buffer.index()];
        require!(
            access.buffer != plan.ports.control || segment == 0 || hands_over,
            Order,
            "it reads {name}, which by then describes a later chunk"
        );
        let on_gpu = matches!(place(plan, buffer), Place::Gpu { .. });
        // A snapshot takes each GPU's state as its stage ends.
        require!(
            *role != Role::Recurrent || (on_gpu && !hands_over),
            Role,
            "it touches {name}, and only a stage may touch state, on its own GPU"
        );
        if !on_gpu && !matches!(role, Role::Weight(_)) {
            *footprint.entry(access.buffer.index()).or_default() |= access.mode != Mode::Read;
        }
    }
    Ok(())
}

fn check_apart(scope: Scope, earlier: &Footprint, later: &Footprint) -> Verdict {
    for ((&one, writes), (&other, also_writes)) in earlier.iter().flat_map(|a| later.iter().map(move |b| (a, b))) {
        let (one, other) = (&scope.plan.buffers[one], &scope.plan.buffers[other]);
        let end = (one.offset + one.bytes).min(other.offset + other.bytes);
        require!(
            !(writes | also_writes) || one.arena != other.arena || end <= one.offset.max(other.offset),
            Order,
            "{} and {} share bytes, and stages that use them may run at once",
            one.name,
            other.name
        );
    }
    Ok(())
}
