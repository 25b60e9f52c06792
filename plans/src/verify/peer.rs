//! Peer programs. They run in the middle of a decode step, so they must share nothing with it that either writes.

use super::{Verdict, VerifyError, place};
use crate::{Action, Buffer, ExpertStep, Mode, Place, Plan, Program, ProgramKind, Queue, Role, Rule};
use std::collections::{HashMap, HashSet};

/// Needs every step to have passed its own checks.
pub(super) fn check(plan: &Plan) -> Verdict {
    let (peers, others): (Vec<_>, Vec<_>) = plan.programs.iter().partition(|each| each.kind == ProgramKind::Peer);
    if peers.is_empty() {
        return Ok(());
    }
    let mut rest = Rest::default();
    for program in others {
        for step in &program.steps {
            if let Queue::Gpu { device, .. } = step.queue {
                rest.devices.insert(device);
            }
            rest.buffers.extend(step.accesses.iter().map(|access| access.buffer.index()));
            if let Some(serve) = step.expert_accesses().filter(|_| step.action == Action::Experts(ExpertStep::Serve)) {
                let (slots, mailbox) = (&plan.buffers[serve.slots.buffer.index()], serve.buffer.extent.fixed);
                let served = rest.served.entry(serve.experts.buffer.index()).or_insert((&slots.role, 0));
                served.1 = served.1.max(mailbox);
                rest.most_tokens = rest.most_tokens.max(program.capacity);
            }
        }
    }
    for (index, program) in peers.into_iter().enumerate() {
        check_peer(plan, program, &rest).map_err(|error| error.within(format!("Peer program {index}")))?;
    }
    Ok(())
}

/// What all the other programs use.
#[derive(Default)]
struct Rest<'a> {
    devices: HashSet<u32>,
    buffers: HashSet<usize>,
    /// By each layer's experts: the role of its slots, and the size of its mailbox.
    served: HashMap<usize, (&'a Role, u64)>,
    most_tokens: u32,
}

fn check_peer(plan: &Plan, program: &Program, rest: &Rest) -> Verdict {
    let Some((slots_id, mailbox_id)) = plan.peer_buffers(program) else {
        return Err(VerifyError { rule: Rule::Structure, message: "it lacks slots or a mailbox".into() });
    };
    let (slots, mailbox) = (&plan.buffers[slots_id.index()], &plan.buffers[mailbox_id.index()]);
    let serves = |role: &Role| match *role {
        Role::Slots { experts, .. } => rest.served.get(&experts.index()).filter(|(served, _)| *served == role),
        _ => None,
    };
    let needed = serves(&slots.role).map(|&(_, bytes)| bytes);
    require!(needed.is_some(), Role, "no decode step asks for the experts that {} holds", slots.name);
    require!(
        mailbox.role == Role::Exchange && Some(mailbox.bytes) >= needed,
        Bounds,
        "its mailbox, {}, must be kept from run to run, and be as large as the decode step's",
        mailbox.name
    );
    let is_port = [plan.ports.history, plan.ports.fault, plan.ports.top_k].contains(&mailbox_id);
    let shared = is_port || rest.buffers.contains(&mailbox_id.index());
    require!(!shared, Order, "its mailbox, {}, has another use", mailbox.name);
    require!(
        program.capacity >= rest.most_tokens,
        Structure,
        "its capacity is below a decode step's {}",
        rest.most_tokens
    );

    for step in &program.steps {
        let own = matches!(step.queue, Queue::Gpu { device, stream: 0 }
            if place(plan, slots) == Place::Gpu { device } && !rest.devices.contains(&device));
        require!(own, Owner, "it runs on {:?}, and needs stream 0 of a GPU that no other kind uses", step.queue);
        require!(matches!(step.action, Action::Launch(_)), Structure, "it has a step that is not a launch");
        for access in &step.accesses {
            let buffer @ Buffer { name, .. } = &plan.buffers[access.buffer.index()];
            let allowed = match place(plan, buffer) {
                Place::Gpu { .. } => access.mode == Mode::Read || !matches!(buffer.role, Role::Slots { .. }),
                _ => access.buffer == mailbox_id || access.buffer == plan.ports.control,
            };
            require!(allowed, Order, "it uses {name} in a way that nothing orders");
        }
    }
    Ok(())
}
