//! Gives offloaded experts the memory that the rest of a plan leaves: slots on each GPU, then pinned RAM, RAM and disk.

use strata_plan::{
    Action, Arena, BUFFER_ALIGNMENT, BufferId, EXPERT_RELAY_BYTES, Extent, Place, Plan, ProgramKind, Role,
};

/// Where `arenas` puts all offloaded experts, as though they could all be pinned.
pub(super) const PINNED_ARENA: &str = "experts";

/// One layer.
#[derive(Clone, Copy)]
struct Pool {
    slots: BufferId,
    experts: BufferId,
    slot_bytes: u64,
    count: u64,
}

fn pools(plan: &Plan) -> Vec<Pool> {
    let pool = |(slots, buffer): (BufferId, &strata_plan::Buffer)| {
        let Role::Slots { experts, slot_bytes } = buffer.role else { return None };
        let slot_bytes = u64::from(slot_bytes);
        Some(Pool { slots, experts, slot_bytes, count: plan.buffers[experts.index()].bytes / slot_bytes })
    };
    (0..).map(BufferId).zip(&plan.buffers).filter_map(pool).collect()
}

/// Call it once, when the devices' overheads are known. Each layer gets `slots`, or else as many as fit.
pub fn place_experts(plan: &mut Plan, slots: Option<u32>) {
    let mut pools = pools(plan);
    for device in 0..plan.target.devices.len() as u32 {
        let is_own = |pool: &Pool| arena_of(plan, pool.slots).place == Place::Gpu { device };
        let own: Vec<_> = pools.iter().copied().filter(is_own).collect();
        if !own.is_empty() {
            size_slots(plan, device, &own, slots);
        }
    }
    // A peer has slots for the same experts.
    let mut seen = std::collections::BTreeSet::new();
    pools.retain(|pool| seen.insert(pool.experts));
    if !pools.is_empty() {
        choose_homes(plan, &pools);
        declare(plan);
    }
}

fn arena_of(plan: &Plan, buffer: BufferId) -> &Arena {
    &plan.arenas[plan.buffers[buffer.index()].arena as usize]
}

/// The slots start where the scratch of the windows ends, so that a chunk's lies over the first layers'.
fn size_slots(plan: &mut Plan, device: u32, pools: &[Pool], wanted: Option<u32>) {
    let arena = plan.buffers[pools[0].slots.index()].arena;
    let graphs = plan.programs.iter().filter(|program| program.kind != ProgramKind::Chunk);
    let touched = graphs.flat_map(|program| &program.steps).flat_map(|step| &step.accesses);
    let kept = touched.map(|access| &plan.buffers[access.buffer.index()]).filter(|buffer| buffer.arena == arena);
    let mut end = kept.map(|buffer| buffer.offset + buffer.bytes).max().unwrap_or(0);

    let spare = plan.target.devices[device as usize].budget_bytes.saturating_sub(plan.device_bytes(device));
    let room = (plan.arenas[arena as usize].bytes + spare).saturating_sub(end + BUFFER_ALIGNMENT * pools.len() as u64);
    let one_each: u64 = pools.iter().map(|pool| pool.slot_bytes).sum();
    let (each, mut left) = wanted.map_or((room / one_each, room % one_each), |slots| (slots.into(), 0));
    for pool in pools {
        let one_more = left >= pool.slot_bytes;
        left -= if one_more { pool.slot_bytes } else { 0 };
        let buffer = &mut plan.buffers[pool.slots.index()];
        buffer.offset = end.next_multiple_of(BUFFER_ALIGNMENT);
        buffer.bytes = (each + u64::from(one_more)).min(pool.count) * pool.slot_bytes;
        end = buffer.offset + buffer.bytes;
    }
    let arena = &mut plan.arenas[arena as usize];
    arena.bytes = arena.bytes.max(end);
}

/// Layer by layer, since only the runtime learns which experts are cold. The OS's file cache then keeps the warm ones
/// of the layers on disk.
fn choose_homes(plan: &mut Plan, pools: &[Pool]) {
    let pinned = plan.buffers[pools[0].experts.index()].arena;
    let total = std::mem::take(&mut plan.arenas[pinned as usize].bytes);
    let (host, devices) = (&plan.target.host, plan.target.devices.len() as u64);
    let ram = host.budget_bytes.saturating_sub(plan.host_bytes());
    let pinnable = host.pinned_budget_bytes.saturating_sub(plan.pinned_bytes());
    // What is not held leaves half its size to the file cache.
    let mut ram = if total <= ram { u64::MAX } else { (2 * ram).saturating_sub(total) };
    let mut pinnable = match total <= pinnable.min(ram) {
        true => u64::MAX,
        false => pinnable.saturating_sub(devices * EXPERT_RELAY_BYTES),
    };
    for pool in pools {
        let buffer = &plan.buffers[pool.experts.index()];
        let (bytes, room) = (buffer.bytes, buffer.bytes.next_multiple_of(BUFFER_ALIGNMENT));
        let Role::Weight(contents) = &buffer.role else { unreachable!("experts are weights") };
        let (file, offset_in_file) = (contents.file, contents.offset);
        let (arena, offset) = if room <= ram {
            ram -= room;
            let arena = if room <= pinnable { pinned } else { arena_in(plan, "pageable experts", Place::Host) };
            pinnable = pinnable.saturating_sub(room);
            let offset = plan.arenas[arena as usize].bytes.next_multiple_of(BUFFER_ALIGNMENT);
            plan.arenas[arena as usize].bytes = offset + bytes;
            (arena, offset)
        } else {
            let arena = arena_in(plan, "experts on disk", Place::Mapped { file });
            plan.arenas[arena as usize].bytes = plan.files[file as usize].bytes;
            (arena, offset_in_file)
        };
        let buffer = &mut plan.buffers[pool.experts.index()];
        (buffer.arena, buffer.offset) = (arena, offset);
    }
}

fn arena_in(plan: &mut Plan, name: &str, place: Place) -> u32 {
    let found = plan.arenas.iter().position(|arena| arena.name == name);
    found.unwrap_or_else(|| {
        plan.arenas.push(Arena { name: name.into(), place, bytes: 0 });
        plan.arenas.len() - 1
    }) as u32
}

/// Lets the steps reach the slots, and gives a kernel nothing to pull from where it cannot address the experts.
fn declare(plan: &mut Plan) {
    for step in plan.programs.iter_mut().flat_map(|program| &mut program.steps) {
        let Some(&control) = step.accesses.first() else { continue };
        for access in &mut step.accesses {
            let buffer = &plan.buffers[access.buffer.index()];
            let out_of_reach = matches!(plan.arenas[buffer.arena as usize].place, Place::Host | Place::Mapped { .. });
            if matches!(buffer.role, Role::Slots { .. }) {
                access.extent = Extent::fixed(buffer.bytes);
            } else if out_of_reach && matches!(step.action, Action::Launch(_)) {
                *access = strata_plan::Access { extent: Extent::fixed(0), ..control };
            }
        }
    }
}
