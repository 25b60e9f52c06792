//! Arenas, buffers and ports: all that holds whichever program runs.

use super::{Verdict, buffer, offload, place};
use crate::abi::{Fault, TopK};
use crate::{Arena, BUFFER_ALIGNMENT, Buffer, BufferId, Contents, HASH_PIECE_BYTES, Place, Plan, Role, WeightFile};
use std::collections::BTreeSet;

pub(super) fn check(plan: &Plan) -> Verdict {
    for WeightFile { path, bytes, identity_bytes, .. } in &plan.files {
        require!(
            identity_bytes <= bytes,
            Bounds,
            "{path} has {bytes} bytes, and is known by its first {identity_bytes}"
        );
    }
    for arena in &plan.arenas {
        check_arena(plan, arena).map_err(|error| error.within(format!("arena {}", arena.name)))?;
    }
    for buffer in &plan.buffers {
        check_buffer(plan, buffer).map_err(|error| error.within(format!("buffer {}", buffer.name)))?;
    }
    for buffer in &plan.buffers {
        offload::check_slots(plan, buffer).map_err(|error| error.within(format!("buffer {}", buffer.name)))?;
    }
    let offloaded: BTreeSet<_> = plan.offloaded_experts().collect();
    for (id, buffer) in (0..).map(BufferId).zip(&plan.buffers) {
        let suits = offloaded.contains(&id) || !matches!(place(plan, buffer), Place::PartlyPinned { .. });
        require!(suits, Owner, "{} is partly pinned, and no GPU has slots for it", buffer.name);
    }
    check_lasting_buffers_apart(plan)?;
    check_ports(plan)
}

fn file(plan: &Plan, index: u32) -> Verdict<&WeightFile> {
    require!((index as usize) < plan.files.len(), Structure, "there is no file {index}, only {}", plan.files.len());
    Ok(&plan.files[index as usize])
}

fn check_arena(plan: &Plan, arena: &Arena) -> Verdict {
    let devices = plan.target.devices.len();
    match arena.place {
        Place::Host => {}
        Place::Pinned => require!(devices > 0, Owner, "it is pinned, and there is no GPU to pin it"),
        Place::PartlyPinned { bytes } => {
            require!(bytes <= arena.bytes, Bounds, "it pins {bytes} bytes, and has {}", arena.bytes);
        }
        Place::Gpu { device } => require!((device as usize) < devices, Owner, "it is on GPU {device} of {devices}"),
        Place::Mapped { file: index } => {
            let WeightFile { path, bytes, .. } = file(plan, index)?;
            require!(arena.bytes <= *bytes, Bounds, "it maps {} bytes of {path}, which has {bytes}", arena.bytes);
        }
    }
    Ok(())
}

fn check_buffer(plan: &Plan, buffer: &Buffer) -> Verdict {
    let &Buffer { arena, offset, bytes, .. } = buffer;
    require!((arena as usize) < plan.arenas.len(), Structure, "there is no arena {arena}, only {}", plan.arenas.len());
    let arena = &plan.arenas[arena as usize];
    let end = u128::from(offset) + u128::from(bytes);
    require!(end <= arena.bytes.into(), Bounds, "it ends at byte {end} of {}, which has {}", arena.name, arena.bytes);

    let mapped = matches!(arena.place, Place::Mapped { .. });
    let in_shard = mapped && matches!(&buffer.role, Role::Weight(contents) if contents.in_place);
    require!(
        in_shard || offset % BUFFER_ALIGNMENT == 0,
        Bounds,
        "its offset {offset} is not a multiple of {BUFFER_ALIGNMENT}"
    );
    match buffer.role {
        Role::Weight(ref contents) => return check_weight(plan, buffer, contents),
        Role::PerPosition { bytes: entry, span } => {
            require!(entry > 0 && span > 0, Role, "it keeps {entry} bytes for every {span} positions");
            let needed = u64::from(entry) * u64::from(plan.model.pool / span);
            require!(bytes >= needed, Role, "it has {bytes} bytes, and {} positions need {needed}", plan.model.pool);
        }
        Role::Directory { of } => {
            let listed = super::buffer(plan, of)?;
            let per_position = matches!(listed.role, Role::PerPosition { .. });
            require!(per_position, Role, "it is a directory of {}, which has no entries", listed.name);
        }
        Role::Recurrent => {
            let sequences = plan.model.sequences;
            require!(
                bytes.is_multiple_of(sequences.into()),
                Role,
                "{sequences} sequences cannot share its {bytes} bytes"
            );
        }
        Role::Scratch | Role::Exchange | Role::Slots { .. } => {}
    }
    require!(!mapped, Role, "it is not a weight, and its arena {} is a read-only file", arena.name);
    Ok(())
}

fn check_weight(plan: &Plan, buffer: &Buffer, contents: &Contents) -> Verdict {
    let WeightFile { path, bytes, .. } = file(plan, contents.file)?;
    let end = u128::from(contents.offset) + u128::from(buffer.bytes);
    require!(end <= u128::from(*bytes), Bounds, "its contents end at byte {end} of {path}, which has {bytes}");
    if let Place::Mapped { file } = place(plan, buffer) {
        require!(
            (file, buffer.offset) == (contents.file, contents.offset),
            Role,
            "it is mapped at byte {} of file {file}, and its contents are at byte {} of file {}",
            buffer.offset,
            contents.offset,
            contents.file
        );
    }
    if contents.in_place {
        let mapped = matches!(place(plan, buffer), Place::Mapped { .. });
        require!(mapped, Role, "it is read in place, and its arena is not its file");
        if contents.hashes.is_empty() {
            return Ok(());
        }
    }
    let (hashes, pieces) = (contents.hashes.len() as u64, buffer.bytes.div_ceil(HASH_PIECE_BYTES));
    require!(hashes == pieces, Role, "it has {hashes} hashes for {pieces} pieces");
    Ok(())
}

/// Scratch may share bytes with scratch, and both it and what programs exchange may lie over expert slots.
fn check_lasting_buffers_apart(plan: &Plan) -> Verdict {
    let mut buffers: Vec<_> = plan.buffers.iter().filter(|buffer| buffer.bytes > 0).collect();
    buffers.sort_by_key(|buffer| (buffer.arena, buffer.offset));
    let end = |buffer: &Buffer| buffer.offset + buffer.bytes;
    for arena in buffers.chunk_by(|a, b| a.arena == b.arena) {
        // The buffers that reach furthest so far, of each kind that may share and of the rest.
        let mut furthest: [Option<&Buffer>; 4] = [None; 4];
        for &buffer in arena {
            for earlier in furthest.into_iter().flatten() {
                require!(
                    end(earlier) <= buffer.offset || offload::may_share(&earlier.role, &buffer.role),
                    Overlap,
                    "buffer {} starts at byte {}, before {} ends at byte {}",
                    buffer.name,
                    buffer.offset,
                    earlier.name,
                    end(earlier)
                );
            }
            let of_its_kind = &mut furthest[match buffer.role {
                Role::Scratch => 0,
                Role::Exchange => 1,
                Role::Slots { .. } => 2,
                _ => 3,
            }];
            if of_its_kind.is_none_or(|earlier| end(buffer) > end(earlier)) {
                *of_its_kind = Some(buffer);
            }
        }
    }
    Ok(())
}

fn check_ports(plan: &Plan) -> Verdict {
    let (ports, rows) = (&plan.ports, u64::from(plan.logit_rows()));
    let most_rows = plan.programs.iter().map(|program| program.capacity).max().unwrap_or(0);
    let table = [
        ("control", ports.control, plan.abi.control_bytes(most_rows)),
        ("history", ports.history, 4 * u64::from(plan.model.pool)),
        ("fault", ports.fault, size_of::<Fault>() as u64),
        ("top-k", ports.top_k, rows * size_of::<TopK>() as u64),
        ("logits", ports.logits, rows * 4 * u64::from(plan.model.vocabulary)),
        ("conversations", ports.conversations, 0),
    ];
    for (index, &(name, id, needed)) in table.iter().enumerate() {
        let port = buffer(plan, id).map_err(|error| error.within(format!("the {name} port")))?;
        require!(table[..index].iter().all(|other| other.1 != id), Role, "buffer {} serves as two ports", port.name);
        require!(port.bytes >= needed, Bounds, "the {name} port has {} bytes, and needs {needed}", port.bytes);
        let per_position = id == ports.history && port.role == Role::PerPosition { bytes: 4, span: 1 };
        require!(
            port.role == Role::Exchange || per_position,
            Role,
            "the {name} port, {}, has the wrong role",
            port.name
        );
        let reachable = match place(plan, port) {
            Place::Pinned => true,
            // Every kernel is handed the fault record, without declaring it.
            Place::Host => id != ports.fault || plan.target.devices.is_empty(),
            Place::Gpu { .. } | Place::Mapped { .. } => id == ports.logits,
            Place::PartlyPinned { .. } => false,
        };
        require!(reachable, Owner, "the {name} port cannot be in {:?} memory", place(plan, port));
    }
    Ok(())
}
