//! Expert slots, the steps that the host carries out for them, and the scratch that borrows their bytes.

use super::{Scope, Verdict, VerifyError, buffer, needs, place};
use crate::op::{FeedForward, Op, Routed};
use crate::{
    Access, Action, Buffer, BufferId, ExpertAccesses, ExpertStep, Extent, Mailbox, Mode, Place, Plan, ProgramKind,
    Queue,
};
use crate::{Handover, MAX_EXPERTS, MAX_USED_EXPERTS, Prefetch, Role, Rule, Step};
use std::collections::{HashMap, HashSet};

/// Needs every buffer to be in an arena that exists.
pub(super) fn check_slots(plan: &Plan, slots: &Buffer) -> Verdict {
    let Role::Slots { experts, slot_bytes } = slots.role else { return Ok(()) };
    let (experts @ Buffer { name, .. }, size) = (buffer(plan, experts)?, u64::from(slot_bytes));
    require!(matches!(place(plan, slots), Place::Gpu { .. }), Owner, "it holds slots, and is not on a GPU");
    require!(matches!(experts.role, Role::Weight(_)), Role, "it holds copies of {name}, which is no weight");
    require!(!matches!(place(plan, experts), Place::Gpu { .. }), Owner, "it holds copies of {name}, which is on a GPU");
    require!(
        size > 0 && size.is_multiple_of(16) && [experts, slots].iter().all(|each| each.bytes.is_multiple_of(size)),
        Bounds,
        "its slots of {size} bytes must be a multiple of 16, and divide its {} bytes and the {} of {name}",
        slots.bytes,
        experts.bytes
    );
    let (count, total) = (slots.bytes / size, experts.bytes / size);
    require!(
        (1..=MAX_EXPERTS.into()).contains(&total) && count <= total,
        Bounds,
        "it has {count} slots for {total} experts, of at most {MAX_EXPERTS}"
    );
    Ok(())
}

/// Whether a buffer may lie over the slots is for [`check_program`] to say.
pub(super) fn may_share(one: &Role, other: &Role) -> bool {
    let borrows = |pair| matches!(pair, (&Role::Scratch | &Role::Exchange, &Role::Slots { .. }));
    (one, other) == (&Role::Scratch, &Role::Scratch) || borrows((one, other)) || borrows((other, one))
}

pub(super) fn check_step(scope: Scope, step: &Step, kind: ExpertStep) -> Verdict {
    let plan = scope.plan;
    require!(step.queue != Queue::Host, Owner, "a step for experts needs a GPU's queue");
    require!(scope.program.kind != ProgramKind::Encode, Structure, "an image encoder has no experts");
    let in_chunk = scope.program.kind == ProgramKind::Prefill;
    require!(in_chunk == (kind != ExpertStep::Serve), Structure, "{kind:?} has no place in this kind of program");
    let Some(accesses) = step.expert_accesses() else {
        let message = format!("{kind:?} cannot have {} accesses", step.accesses.len());
        return Err(VerifyError { rule: Rule::Structure, message });
    };
    let [experts, slots, third] =
        [accesses.experts, accesses.slots, accesses.buffer].map(|access| &plan.buffers[access.buffer.index()]);
    let slot_bytes = match slots.role {
        Role::Slots { experts, slot_bytes } if experts == accesses.experts.buffer => u64::from(slot_bytes),
        _ => return Err(refusal(format!("{} does not hold slots for {}", slots.name, experts.name))),
    };
    let declares = |access: &Access, mode, bytes| -> Verdict {
        let name = &plan.buffers[access.buffer.index()].name;
        let whole = (access.mode, access.offset, access.extent) == (mode, 0, Extent::fixed(bytes));
        require!(whole, Operation, "it must declare {mode:?} of the first {bytes} bytes of {name}");
        Ok(())
    };
    declares(accesses.slots, Mode::Read, slots.bytes)?;
    if matches!(kind, ExpertStep::Fetch | ExpertStep::Stage) {
        let suits = third.role == Role::Scratch && place(plan, third) == place(plan, slots);
        require!(suits, Role, "it stages experts in {}, which is not scratch on their GPU", third.name);
        let Access { mode, offset, extent: extent @ Extent { fixed: bytes, .. }, .. } = *accesses.experts;
        let whole = bytes > 0 && [offset, bytes].iter().all(|each| each.is_multiple_of(slot_bytes));
        let reads = (mode, extent) == (Mode::Read, Extent::fixed(bytes));
        require!(whole && reads, Operation, "it must declare a read of whole experts of {}", experts.name);
        declares(accesses.buffer, if kind == ExpertStep::Fetch { Mode::Write } else { Mode::Update }, bytes)?;
        if let Some(picks) = accesses.picks {
            let Extent { per_token, .. } = picks.extent;
            let words = picks.mode == Mode::Read && per_token % 4 == 0 && picks.extent == Extent::per_token(per_token);
            require!(words && picks.offset == 0, Operation, "it must declare a read of whole picks for each token");
        }
        return Ok(());
    }

    declares(accesses.experts, Mode::Read, experts.bytes)?;
    let routed @ Routed { router, used, gate, .. } = routed(scope, step)?;
    let (count, bytes) = (u64::from(router.shape.rows), needs::expert_bytes(routed));
    // Repacking makes some types larger, by rules that only the kernels know. The runtime checks the exact size.
    require!(
        (routed.experts, count) == (accesses.experts.buffer, experts.bytes / slot_bytes) && bytes <= slot_bytes,
        Operation,
        "its operation's {count} experts of at least {bytes} bytes are not those of {}",
        slots.name
    );
    require!(*used <= MAX_USED_EXPERTS, Operation, "it uses {used} experts, of at most {MAX_USED_EXPERTS}");
    let exchanges = |access: &Access, mode, bytes| -> Verdict {
        let buffer = &plan.buffers[access.buffer.index()];
        let suits = buffer.role == Role::Exchange && place(plan, buffer) == Place::Pinned;
        require!(suits, Role, "{} must be pinned and kept from run to run", buffer.name);
        declares(access, mode, bytes)
    };
    let (rows, room) = (scope.program.capacity, plan.abi.mailbox_rows);
    if let Some(picks) = accesses.picks {
        let chosen = Access { buffer: routed.chosen, mode: Mode::Read, offset: 0, extent: Extent::per_token(4 * used) };
        require!(*picks == chosen, Operation, "it must declare a read of its operation's picks");
        return exchanges(accesses.buffer, Mode::Update, Handover::new(routed, rows).bytes());
    }
    require!(rows <= room, Bounds, "it serves {rows} rows, and a mailbox has room for {room}");
    if let Some(Prefetch { predicted, slots: next }) = accesses.prefetch {
        let later = &plan.buffers[next.buffer.index()];
        let suits = matches!(later.role, Role::Slots { .. }) && place(plan, later) == place(plan, slots);
        require!(suits, Role, "it prefetches into {}, which are not slots on its GPU", later.name);
        declares(next, Mode::Update, later.bytes)?;
        exchanges(predicted, Mode::Read, 4 * u64::from(rows) * u64::from(*used))?;
    }
    exchanges(accesses.buffer, Mode::Update, Mailbox { width: gate.columns }.bytes())
}

fn routed<'a>(scope: Scope<'a>, step: &Step) -> Verdict<&'a Routed> {
    match step.operation.map(|index| &scope.program.operations[index as usize].op) {
        Some(Op::FeedForward(FeedForward { routed: Some(routed), .. })) => Ok(routed),
        _ => Err(refusal("it serves experts, and its operation has none".into())),
    }
}

fn refusal(message: String) -> VerifyError {
    VerifyError { rule: Rule::Operation, message }
}

/// Kernels address such a buffer as they do the weight that it stands for.
pub(super) fn is_staging(scope: Scope, id: BufferId) -> bool {
    let fetches = scope.program.steps.iter().filter(|step| step.action == Action::Experts(ExpertStep::Fetch));
    fetches.filter_map(Step::expert_accesses).any(|fetch| fetch.buffer.buffer == id)
}

/// Before a chunk or an image, the runtime empties the slots that its scratch will cover. It does so for no other program,
/// but a head comes before the refill and so may read what the chunk left.
pub(super) fn check_program(scope: Scope) -> Verdict {
    let (plan, chunk) = (scope.plan, !scope.program.kind.is_graph());
    let all_slots: Vec<_> = plan.buffers.iter().filter(|each| matches!(each.role, Role::Slots { .. })).collect();
    let mut clear_of_slots = HashSet::new();
    let mut fetching: Vec<(Queue, ExpertAccesses)> = Vec::new();
    // By each layer's slots: the bytes of its experts that are still to be fetched.
    let mut unfetched = HashMap::new();
    // The slots that a prefetch is filling, and the `Share` whose picks the CPU has yet to compute.
    let (mut prefetching, mut sharing) = (None, None::<ExpertAccesses>);
    let mut check = |step: &'_ Step, index: usize| -> Verdict {
        let as_kind =
            |kind| scope.program.steps[index].expert_accesses().filter(|_| step.action == Action::Experts(kind));
        if let Some(serve) = as_kind(ExpertStep::Serve) {
            let in_turn = prefetching.take().is_none_or(|slots| slots == serve.slots.buffer);
            require!(in_turn, Order, "it serves another layer than the one that was prefetched");
        }
        if let Some(share) = as_kind(ExpertStep::Share) {
            require!(sharing.replace(share).is_none(), Order, "the CPU still has picks of an earlier layer");
        }
        if let Some(stage) = as_kind(ExpertStep::Stage) {
            let in_turn = sharing.is_none_or(|share| share.slots.buffer == stage.slots.buffer);
            require!(in_turn, Order, "the CPU still has picks of another layer");
            let end = stage.experts.offset + stage.experts.extent.fixed;
            sharing = sharing.filter(|share| end < share.experts.extent.fixed);
            let key = |(queue, accesses): (Queue, ExpertAccesses)| (queue, *accesses.experts, accesses.buffer.buffer);
            let oldest = fetching.iter().position(|(_, fetch)| fetch.slots.buffer == stage.slots.buffer);
            let Some(fetch) = oldest.filter(|&fetch| key(fetching[fetch]) == key((step.queue, stage))) else {
                return Err(VerifyError { rule: Rule::Order, message: "no step has begun its fetch in turn".into() });
            };
            fetching.remove(fetch);
        }
        for access in &step.accesses {
            let touched @ Buffer { name, .. } = &plan.buffers[access.buffer.index()];
            let filling = fetching.iter().any(|(_, fetch)| fetch.buffer.buffer == access.buffer);
            require!(
                !filling && prefetching != Some(access.buffer),
                Order,
                "it touches {name}, which is still being filled"
            );
            if chunk {
                let own_use = matches!(step.action, Action::Experts(_)) || !matches!(touched.role, Role::Slots { .. });
                require!(own_use, Role, "it touches {name}, whose bytes a chunk may have borrowed");
            } else if (scope.program.kind, &touched.role, access.mode)
                == (ProgramKind::Head, &Role::Exchange, Mode::Read)
            {
                continue;
            } else if matches!(touched.role, Role::Scratch | Role::Exchange) && clear_of_slots.insert(access.buffer) {
                let covered = all_slots.iter().find(|slots| overlap(slots, touched));
                require!(covered.is_none(), Overlap, "{name} lies over expert slots, which only a chunk may borrow");
            }
        }
        if let Some(prefetch) = as_kind(ExpertStep::Serve).and_then(|serve| serve.prefetch) {
            prefetching = Some(prefetch.slots.buffer);
        }
        if let Some(fetch) = as_kind(ExpertStep::Fetch) {
            let (group, Buffer { name, bytes, .. }) = (fetch.experts, &plan.buffers[fetch.experts.buffer.index()]);
            let left = unfetched.entry(fetch.slots.buffer).or_insert(*bytes);
            let (start, next) = (group.offset, bytes - *left);
            require!(start == next, Order, "it fetches {name} from byte {start}, and byte {next} is next");
            *left -= group.extent.fixed;
            fetching.push((step.queue, fetch));
        }
        Ok(())
    };
    for (index, step) in scope.program.steps.iter().enumerate() {
        check(step, index).map_err(|error| error.within(scope.describe_step(index)))?;
    }
    require!(fetching.is_empty() && prefetching.is_none(), Order, "it ends while experts are being fetched");
    require!(sharing.is_none(), Order, "it ends while the CPU has picks to compute");
    require!(unfetched.values().all(|&left| left == 0), Order, "it fetches only some of a layer's experts");
    Ok(())
}

fn overlap(one: &Buffer, other: &Buffer) -> bool {
    one.arena == other.arena && one.offset.max(other.offset) < (one.offset + one.bytes).min(other.offset + other.bytes)
}
