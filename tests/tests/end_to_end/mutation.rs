//! The verifier against seeded mutants of real plans. Each mutation is unsafe by construction, or an oracle says so.

use crate::support::{Rng, cpu_plan, gpu_plan};
use std::ops::Range;
use strata_plan::op::Op;
use strata_plan::*;

const MUTANTS: usize = 40;

/// Each mutation gives `None` where it does not apply, and is tried again elsewhere.
fn rejects(plans: &[Plan], rules: &[Rule], mutate: impl Fn(&mut Plan, &mut Rng) -> Option<()>) {
    for original in plans {
        let mutants = (0..100 * MUTANTS as u64).filter_map(|seed| {
            let mut plan = original.clone();
            mutate(&mut plan, &mut Rng::with_seed(seed)).map(|()| (seed, verify(&plan)))
        });
        let judged = mutants.take(MUTANTS).inspect(|(seed, verdict)| match verdict {
            Ok(()) => panic!("mutant {seed} was accepted"),
            Err(error) => assert!(rules.contains(&error.rule), "mutant {seed} broke {:?}: {error}", error.rule),
        });
        assert_eq!(judged.count(), MUTANTS);
    }
}

fn both() -> [Plan; 2] {
    [cpu_plan(), gpu_plan(120)]
}

fn any_program<'a>(plan: &'a mut Plan, random: &mut Rng) -> &'a mut Program {
    random.choice(&mut plan.programs).unwrap()
}

fn any_step<'a>(plan: &'a mut Plan, random: &mut Rng) -> &'a mut Step {
    let program = any_program(plan, random);
    random.choice(&mut program.steps).unwrap()
}

fn any_launch<'a>(plan: &'a mut Plan, random: &mut Rng) -> Option<&'a mut Launch> {
    if let Action::Launch(launch) = &mut any_step(plan, random).action { Some(launch) } else { None }
}

/// An access, by its program, its step and its place there, with the end of its bytes in the worst run.
fn any_access(plan: &Plan, random: &mut Rng) -> ((usize, usize, usize), Access, u64) {
    let program = random.usize(..plan.programs.len());
    let Program { steps, capacity, .. } = &plan.programs[program];
    let step = random.usize(..steps.len());
    let index = random.usize(..steps[step].accesses.len());
    let access = steps[step].accesses[index];
    ((program, step, index), access, access.offset + access.extent.at(plan.model.context - capacity, *capacity))
}

fn access_at(plan: &mut Plan, (program, step, index): (usize, usize, usize)) -> &mut Access {
    &mut plan.programs[program].steps[step].accesses[index]
}

#[test]
fn a_buffer_one_byte_short() {
    rejects(&both(), &[Rule::Bounds, Rule::Role], |plan, random| {
        let (_, access, end) = any_access(plan, random);
        plan.buffers[access.buffer.index()].bytes = end - 1;
        Some(())
    });
}

#[test]
fn an_access_one_byte_too_far() {
    rejects(&both(), &[Rule::Bounds], |plan, random| {
        let (place, access, end) = any_access(plan, random);
        let excess = plan.buffers[access.buffer.index()].bytes - end + 1;
        let access = access_at(plan, place);
        *random.choice([&mut access.offset, &mut access.extent.fixed])? += excess;
        Some(())
    });
}

#[test]
fn an_arena_or_a_file_one_byte_short() {
    rejects(&both(), &[Rule::Bounds], |plan, random| {
        let buffer = random.choice(&plan.buffers).filter(|buffer| buffer.bytes > 0)?;
        match &buffer.role {
            Role::Weight(at) if random.usize(..2) == 0 => {
                plan.files[at.file as usize].bytes = at.offset + buffer.bytes - 1
            }
            _ => plan.arenas[buffer.arena as usize].bytes = buffer.offset + buffer.bytes - 1,
        }
        Some(())
    });
}

#[test]
fn a_longer_context_or_chunk_than_was_planned() {
    rejects(&both(), &[Rule::Bounds, Rule::Role], |plan, random| {
        let chunk = plan.programs.iter_mut().find(|program| program.kind == ProgramKind::Prefill)?;
        *random.choice([&mut plan.model.context, &mut chunk.capacity])? += 1 + random.u32(..9);
        Some(())
    });
}

#[test]
fn a_lasting_buffer_moved_onto_another() {
    rejects(&both(), &[Rule::Overlap, Rule::Role, Rule::Bounds], |plan, random| {
        let host = random.choice(&plan.buffers).filter(|buffer| buffer.role != Role::Scratch)?.clone();
        let guests = plan.buffers.iter_mut().filter(|other| other.arena == host.arena && other.offset != host.offset);
        random.choice(Vec::from_iter(guests))?.offset =
            host.offset + (random.usize(..host.bytes as usize) / 256 * 256) as u64;
        Some(())
    });
}

/// Whether one buffer writes bytes that another has written and has yet to read. It tries every triple of accesses.
fn clobbers(plan: &Plan, program: &Program, victim: BufferId, culprit: BufferId) -> bool {
    let uses = |id: BufferId, unless: Mode| {
        let accesses =
            program.steps.iter().enumerate().flat_map(|(at, step)| step.accesses.iter().map(move |a| (at, a)));
        let range = |access: &Access| {
            let start = plan.buffers[id.index()].offset + access.offset;
            start..start + access.extent.at(plan.model.context - program.capacity, program.capacity)
        };
        let own = accesses.filter(|(_, access)| access.buffer == id && access.mode != unless);
        own.map(|(at, access)| (at, range(access))).collect::<Vec<(usize, Range<u64>)>>()
    };
    let (writes, damage, reads) = (uses(victim, Mode::Read), uses(culprit, Mode::Read), uses(victim, Mode::Write));
    let meet = |ranges: [&Range<u64>; 3]| ranges.iter().all(|one| ranges.iter().all(|other| one.start < other.end));
    damage.iter().any(|(during, hit)| {
        let written = writes.iter().filter(|(before, _)| before <= during);
        written
            .into_iter()
            .any(|(_, kept)| reads.iter().any(|(after, read)| after >= during && meet([kept, hit, read])))
    })
}

#[test]
fn scratch_moved_onto_live_scratch() {
    rejects(&both(), &[Rule::Overlap], |plan, random| {
        let ((program, step, _), moved, _) = any_access(plan, random);
        let near = plan.programs[program].steps.get(step + random.usize(..4))?;
        let (moved, other) = (moved.buffer, random.choice(&near.accesses)?.buffer);
        let (one, two) = (&plan.buffers[moved.index()], &plan.buffers[other.index()]);
        let offset = two.offset + (random.usize(..two.bytes as usize) / 256 * 256) as u64;
        let fits = one.arena == two.arena && offset + one.bytes <= two.offset + two.bytes;
        (moved != other && fits && one.role == Role::Scratch && two.role == Role::Scratch).then_some(())?;
        plan.buffers[moved.index()].offset = offset;
        let program = &plan.programs[program];
        (clobbers(plan, program, moved, other) || clobbers(plan, program, other, moved)).then_some(())
    });
}

#[test]
fn a_dropped_first_write() {
    rejects(&both(), &[Rule::Unwritten], |plan, random| {
        let ((program, step, _), access, _) = any_access(plan, random);
        let steps = &mut plan.programs[program].steps;
        let mode_in =
            |step: &Step| step.accesses.iter().find(|each| each.buffer == access.buffer).map(|each| each.mode);
        let first = steps[..step].iter().all(|step| mode_in(step).is_none());
        let needed = steps[step + 1..].iter().find_map(mode_in)? != Mode::Write;
        (plan.buffers[access.buffer.index()].role == Role::Scratch && first && needed).then(|| drop(steps.remove(step)))
    });
}

#[test]
fn a_swapped_owner() {
    let mut plan = gpu_plan(86);
    plan.target.devices.push(plan.target.devices[0].clone());
    verify(&plan).unwrap();
    rejects(&[plan], &[Rule::Owner], |plan, random| {
        if random.usize(..2) == 0 {
            let step = any_step(plan, random);
            step.queue =
                random.choice([Queue::Host, Queue::Gpu { device: 1, stream: 0 }]).filter(|new| *new != step.queue)?;
        } else {
            let arena = random.choice(Vec::from_iter(
                plan.arenas.iter_mut().filter(|arena| arena.place == Place::Gpu { device: 0 }),
            ))?;
            arena.place = random.choice([Place::Host, Place::Gpu { device: 1 }, Place::Gpu { device: 2 }])?;
        }
        Some(())
    });
}

/// Moves the end of a program to a second stream, behind a signal and a wait, whose places it returns.
fn hand_over(plan: &mut Plan, random: &mut Rng) -> (usize, usize) {
    let program = random.usize(..plan.programs.len());
    let steps = &mut plan.programs[program].steps;
    let cut = 1 + random.usize(..steps.len() - 1);
    let [first, second] = [0, 1].map(|stream| Queue::Gpu { device: 0, stream });
    steps[cut..].iter_mut().filter(|step| step.queue == first).for_each(|step| step.queue = second);
    let pair = [(first, Action::Signal { event: 5 }), (second, Action::Wait { event: 5 })];
    steps.splice(cut..cut, pair.map(|(queue, action)| Step { operation: None, queue, action, accesses: Vec::new() }));
    verify(plan).expect("the hand-over is safe");
    (program, cut)
}

#[test]
fn a_dropped_wait_or_signal_or_one_too_early() {
    rejects(&[gpu_plan(86)], &[Rule::Order], |plan, random| {
        let (program, signal) = hand_over(plan, random);
        let steps = &mut plan.programs[program].steps;
        match random.usize(..3) {
            0 => steps[..=signal].rotate_right(1),
            which => drop(steps.remove(signal + which - 1)),
        }
        Some(())
    });
}

#[test]
fn a_host_step_that_overwrites_what_a_gpu_may_still_read() {
    let mut plan = gpu_plan(86);
    let steps = &mut plan.programs[0].steps;
    steps.push(steps.iter().find(|step| step.action == Action::Host).unwrap().clone());
    let end = steps.len() - 1;
    assert_eq!(verify(&plan).unwrap_err().rule, Rule::Order);
    let pair =
        [(Queue::Gpu { device: 0, stream: 0 }, Action::Signal { event: 0 }), (Queue::Host, Action::Wait { event: 0 })];
    let pair = pair.map(|(queue, action)| Step { operation: None, queue, action, accesses: Vec::new() });
    plan.programs[0].steps.splice(end..end, pair);
    verify(&plan).unwrap();
}

#[test]
fn an_early_launch_on_a_gpu_that_cannot_wait() {
    rejects(&[gpu_plan(86)], &[Rule::Order], |plan, random| {
        any_launch(plan, random).map(|launch| launch.dependent = true)
    });
}

#[test]
fn a_grid_past_its_limit() {
    rejects(&[gpu_plan(120)], &[Rule::Limit], |plan, random| {
        let (launch, axis) = (any_launch(plan, random)?, random.usize(..3));
        let past = if axis == 0 { 1 << 31 } else { 1 << 16 };
        let at_a_full_chunk = Count { fixed: past - 100, per_token: 1, divisor: 1 };
        launch.grid[axis] = random.choice([Count::fixed(0), Count::fixed(past), at_a_full_chunk])?;
        Some(())
    });
}

#[test]
fn a_kernel_past_its_limits() {
    rejects(&[gpu_plan(120)], &[Rule::Limit], |plan, random| {
        let room = plan.target.devices[0].shared_bytes_per_block;
        let kernel = random.choice(&mut plan.kernels)?;
        match random.usize(..6) {
            0 => kernel.dynamic_shared_bytes = room + 1,
            1 => kernel.resources.static_shared_bytes = room + 1 - kernel.dynamic_shared_bytes,
            2 => kernel.resources.registers = (65_536 / kernel.threads + 1).min(256),
            3 => kernel.threads += 1024,
            4 => kernel.resources.local_bytes = 1 << 20,
            _ => kernel.arch = 121,
        }
        kernel.image = strata_tests::emulator::cubin(&kernel.name, kernel.arch, kernel.resources, &[]);
        Some(())
    });
}

#[test]
fn ptx_or_other_code_in_place_of_a_cubin() {
    rejects(&[gpu_plan(120)], &[Rule::Structure], |plan, random| {
        let kernel = random.choice(&mut plan.kernels)?;
        match random.usize(..2) {
            0 => kernel.image = b".version 8.0\n.target sm_70\n".into(),
            // An ELF file for x86-64.
            _ => kernel.image[18] = 62,
        }
        Some(())
    });
}

#[test]
fn scratch_too_long_for_32_bits() {
    rejects(&[gpu_plan(120)], &[Rule::Wrap], |plan, random| {
        let (place, access, _) = any_access(plan, random);
        let launched = matches!(plan.programs[place.0].steps[place.1].action, Action::Launch(_));
        (launched && plan.buffers[access.buffer.index()].role == Role::Scratch).then_some(())?;
        let buffer = &mut plan.buffers[access.buffer.index()];
        (buffer.arena, buffer.offset, buffer.bytes) = (plan.arenas.len() as u32, 0, 1 << 33);
        plan.arenas.push(Arena { name: "large".into(), place: Place::Gpu { device: 0 }, bytes: 1 << 33 });
        access_at(plan, place).extent = Extent::fixed(1 << 32);
        Some(())
    });
}

#[test]
fn a_write_to_a_weight() {
    rejects(&both(), &[Rule::Role], |plan, random| {
        let (place, access, _) = any_access(plan, random);
        access_at(plan, place).mode = random.choice([Mode::Write, Mode::Update])?;
        matches!(plan.buffers[access.buffer.index()].role, Role::Weight(_)).then_some(())
    });
}

#[test]
fn a_host_step_that_declares_too_little() {
    rejects(&[cpu_plan()], &[Rule::Operation], |plan, random| {
        let accesses = &mut any_step(plan, random).accesses;
        let index = random.usize(..accesses.len());
        let extent = &mut accesses[index].extent;
        match random.usize(..3) {
            0 => extent.per_token = extent.per_token.checked_sub(1)?,
            1 => extent.fixed = extent.fixed.checked_sub(1)? / 64,
            _ => _ = accesses.remove(index),
        }
        Some(())
    });
}

#[test]
fn launches_that_together_declare_too_little() {
    rejects(&[gpu_plan(120)], &[Rule::Operation, Rule::Unwritten], |plan, random| {
        let program = any_program(plan, random);
        let index = random.usize(..program.operations.len());
        let buffer = random.choice(program.operations[index].op.operands())?.buffer;
        let steps = program.steps.iter_mut().filter(|step| step.operation == Some(index as u32));
        let launches = steps.filter(|step| matches!(step.action, Action::Launch(_)));
        let accesses = launches.flat_map(|step| &mut step.accesses).filter(|access| access.buffer == buffer);
        accesses.map(|access| access.extent = Extent::fixed(1)).last()
    });
}

#[test]
fn more_sequences_or_a_larger_pool_than_was_planned() {
    rejects(&both(), &[Rule::Bounds, Rule::Role], |plan, random| {
        *random.choice([&mut plan.model.sequences, &mut plan.model.pool])? += 1 + random.u32(..9);
        Some(())
    });
}

#[test]
fn an_operation_whose_sizes_disagree() {
    rejects(&both(), &[Rule::Operation], |plan, random| {
        let program = any_program(plan, random);
        match &mut random.choice(&mut program.operations)?.op {
            Op::HyperConnection(op) => op.up.shape.columns += 32,
            Op::Linear(op) => op.projections.clear(),
            Op::DeltaNet(op) => op.key_heads = 4 * random.u32(..2),
            Op::Attention(op) => op.rope.pairs.resize(op.head_width as usize / 2 + 1, op.rope.pairs[0]),
            Op::FeedForward(op) => op.routed.as_mut().map(|routed| routed.used = routed.router.shape.rows + 1)?,
            Op::NgramGather(op) => op.heads[0].size = op.rows + 1,
            _ => return None,
        }
        Some(())
    });
}

#[test]
fn budgets_hold_to_the_byte() {
    let mut exact = gpu_plan(120);
    exact.target.devices[0].budget_bytes = exact.device_bytes(0);
    (exact.target.host.budget_bytes, exact.target.host.pinned_budget_bytes) =
        (exact.host_bytes(), exact.pinned_bytes());
    verify(&exact).unwrap();
    rejects(&[exact], &[Rule::Budget], |plan, random| {
        let Target { devices, host, .. } = &mut plan.target;
        match random.usize(..4) {
            0 => devices[0].budget_bytes -= 1,
            1 => host.budget_bytes -= 1,
            2 => host.pinned_budget_bytes -= 1,
            _ => devices[0].unified = true,
        }
        Some(())
    });
}
