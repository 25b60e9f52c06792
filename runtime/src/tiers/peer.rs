//! The peer tier: another GPU keeps the most used of the experts that a layer's own slots lack, and computes their picks.
//!
//! The host starts it for each request and waits for its stream, so no kernel on it ever spins.

use super::mailbox::HostEnd;
use super::table::Table;
use super::{Layer, Machine};
use crate::Result;
use crate::gpus::Lane;
use crate::memory::Region;
use strata_plan::{BufferId, Mailbox, ProgramKind, Role};

/// Starts the program of this index.
pub type StartProgram<'a> = &'a dyn Fn(usize) -> Result<()>;

/// One layer's part of the peer.
pub struct Peer {
    pub device: u32,
    pub slots: Region,
    pub table: Table,
    /// It is on the same card as the layer, where a kernel that waited for it could keep it from running.
    pub shares_card: bool,
    program: usize,
    lane: Lane,
    mailbox: Region,
}

/// Each peer program, with its slots and its mailbox.
pub fn programs(machine: &Machine) -> Vec<(usize, BufferId, BufferId)> {
    let peers = machine.plan.programs.iter().enumerate().filter(|(_, program)| program.kind == ProgramKind::Peer);
    peers
        .filter_map(|(index, each)| machine.plan.peer_buffers(each).map(|(slots, mailbox)| (index, slots, mailbox)))
        .collect()
}

impl Peer {
    /// For the layer whose experts are in `weight`, if it has a peer.
    pub fn of(
        machine: &Machine,
        programs: &[(usize, BufferId, BufferId)],
        weight: BufferId,
        layer: &Layer,
    ) -> Option<Self> {
        let &(program, slots, mailbox) = programs.iter().find(|(_, slots, _)| {
            matches!(machine.plan.buffers[slots.index()].role, Role::Slots { experts, .. } if experts == weight)
        })?;
        let (slots, cards) = (machine.memory.buffer(slots), &machine.gpus.cards);
        let device = slots.device()?;
        Some(Self {
            device,
            slots,
            table: Table::new(layer.table.experts(), (slots.bytes / layer.expert_bytes) as u32),
            shares_card: cards[device as usize].ordinal == cards[layer.device as usize].ordinal,
            program,
            lane: machine.gpus.lane(device, 0).clone(),
            mailbox: machine.memory.buffer(mailbox),
        })
    }

    /// Has `on_cpu` fill in the sums while the peer works on the picks that have a slot, and adds the peer's to them.
    pub fn compute_beside(
        &self,
        request: Request,
        sums: &mut [f32],
        start: StartProgram,
        on_cpu: impl FnOnce(&mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let mailbox = HostEnd::new(request.layout, self.mailbox);
        // SAFETY: the peer runs only within this function, and has not been started yet.
        unsafe { mailbox.ask_peer(request.slots, request.weights, request.inputs) };
        start(self.program)?;
        // Windows holds work back until the driver is asked about it.
        self.lane.enter()?.is_idle(self.lane.stream)?;
        let computed = on_cpu(sums);
        self.lane.finish()?;
        // SAFETY: the peer has finished.
        unsafe { mailbox.add_sums_to(sums) };
        computed
    }
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub layout: Mailbox,
    /// For each pick: its slot on the peer or [`Mailbox::NO_SLOT`], and its weight.
    pub slots: &'a [u32],
    pub weights: &'a [f32],
    pub inputs: &'a [u16],
}
