//! Each step by itself: its queue, its action and what it declares.

use super::{Scope, Verdict, VerifyError, buffer, launches, needs, offload, place};
use crate::{Access, Action, Buffer, Mode, Place, ProgramKind, Queue, Role, Rule, Step};

pub(super) fn check(scope: Scope, step: &Step) -> Verdict {
    let (devices, operations) = (&scope.plan.target.devices, &scope.program.operations);
    if let Some(index) = step.operation {
        require!(
            (index as usize) < operations.len(),
            Structure,
            "there is no operation {index}, only {}",
            operations.len()
        );
    }
    if let Queue::Gpu { device, .. } = step.queue {
        require!((device as usize) < devices.len(), Owner, "it runs on GPU {device} of {}", devices.len());
    }
    for access in &step.accesses {
        check_access(scope, step, access)?;
    }
    match (&step.action, step.queue, step.operation) {
        (Action::Host, Queue::Host, Some(index)) => {
            needs::check_covered(scope, &operations[index as usize].op, &[step])
        }
        (Action::Launch(launch), Queue::Gpu { device, .. }, _) => {
            launches::check_launch(scope, &devices[device as usize], launch, &step.accesses)
        }
        (&Action::Experts(kind), ..) => offload::check_step(scope, step, kind),
        (Action::Copy, ..) => check_copy(scope, &step.accesses),
        (Action::Signal { .. } | Action::Wait { .. }, ..) => {
            require!(step.accesses.is_empty(), Structure, "a signal or a wait touches no buffer");
            Ok(())
        }
        (Action::Host, ..) => Err(VerifyError {
            rule: Rule::Owner,
            message: "a host step needs the host's queue and an operation".into(),
        }),
        (Action::Launch(_), ..) => {
            Err(VerifyError { rule: Rule::Owner, message: "a launch needs a GPU's queue".into() })
        }
    }
}

fn check_access(scope: Scope, step: &Step, access: &Access) -> Verdict {
    let buffer @ Buffer { name, bytes, .. } = buffer(scope.plan, access.buffer)?;
    require!(access.extent.span > 0, Structure, "its access to {name} has a span of 0");
    let length = scope.worst_bytes(access);
    let end = u128::from(access.offset) + length;
    require!(end <= u128::from(*bytes), Bounds, "it reaches byte {end} of {name}, which has {bytes}");

    let place = place(scope.plan, buffer);
    // A graph cannot copy from pageable memory, and the encoder is never one.
    let is_upload = (scope.program.kind, &step.action, access.mode) == (ProgramKind::Encode, &Action::Copy, Mode::Read);
    let reachable = match (step.queue, place) {
        (_, Place::Pinned) | (Queue::Host, Place::Host | Place::Mapped { .. }) => true,
        (Queue::Gpu { device, .. }, Place::Gpu { device: owner }) => device == owner,
        // The runtime gives a kernel only the part that is pinned.
        (_, Place::PartlyPinned { .. }) => step.action != Action::Copy,
        (_, Place::Host) if is_upload => true,
        (_, Place::Host | Place::Mapped { .. }) => matches!(step.action, Action::Experts(_)),
        _ => false,
    };
    require!(reachable, Owner, "it runs on {:?}, and {name} is in {place:?} memory", step.queue);

    let wide = matches!(buffer.role, Role::Weight(_) | Role::PerPosition { .. } | Role::Slots { .. });
    require!(
        wide || length <= u32::MAX.into()
            || !matches!(step.action, Action::Launch(_))
            || offload::is_staging(scope, access.buffer),
        Wrap,
        "it addresses {length} bytes of {name} with 32 bits"
    );
    check_role(scope, access, buffer)
}

fn check_role(scope: Scope, access: &Access, buffer: &Buffer) -> Verdict {
    let (ports, name) = (&scope.plan.ports, &buffer.name);
    require!(access.buffer != ports.conversations, Role, "it touches {name}, which only the runtime may");
    if let Role::PerPosition { bytes, span } = buffer.role {
        let extent = access.extent;
        require!(
            extent.per_span == 0 || (extent.per_span, extent.span) == (bytes, span),
            Role,
            "it takes {name} as {} bytes for every {} positions, which keeps {bytes} for every {span}",
            extent.per_span,
            extent.span
        );
    }
    if access.mode == Mode::Read {
        return Ok(());
    }
    require!(
        ![ports.control, ports.history].contains(&access.buffer),
        Role,
        "it writes {name}, which only the runtime may"
    );
    require!(!matches!(buffer.role, Role::Weight(_)), Role, "it writes the weight {name}");
    let state = matches!(buffer.role, Role::PerPosition { .. } | Role::Recurrent);
    require!(!state || !scope.is_stateless(), Role, "it writes {name}, and a head or an encoder changes no state");
    Ok(())
}

fn check_copy(scope: Scope, accesses: &[Access]) -> Verdict {
    require!(accesses.len() == 2, Structure, "a copy has 2 accesses, and this one has {}", accesses.len());
    let (from, to) = (accesses[0], accesses[1]);
    require!(
        from.mode == Mode::Read && to.mode != Mode::Read,
        Structure,
        "a copy reads its first access and writes its second"
    );
    require!(from.extent == to.extent, Bounds, "it copies {:?} to {:?}", from.extent, to.extent);
    require!(
        from.buffer != to.buffer || u128::from(from.offset.abs_diff(to.offset)) >= scope.worst_bytes(&from),
        Overlap,
        "its source and its destination overlap"
    );
    Ok(())
}
