//! The peer tier: another GPU keeps the most used of the experts that a layer's own slots lack, and computes their picks.
//!
//! The host starts it for each request and waits for its stream, so no kernel on it ever spins.

use super::mailbox::HostEnd;
use super::table::Table;
use super::{Layer, Offload, Resources};
use crate::Result;
use crate::gpu_stream::GpuStream;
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
    weight: BufferId,
    gpu_stream: GpuStream,
    mailbox: Region,
}

/// Each peer program, with its slots and its mailbox.
pub fn programs(resources: &Resources) -> Vec<(usize, BufferId, BufferId)> {
    let peers = resources.plan.programs.iter().enumerate().filter(|(_, program)| program.kind == ProgramKind::Peer);
    peers
        .filter_map(|(index, each)| resources.plan.peer_buffers(each).map(|(slots, mailbox)| (index, slots, mailbox)))
        .collect()
}

impl Peer {
    /// For the layer whose experts are in `weight`, if it has a peer.
    pub fn of(
        resources: &Resources,
        programs: &[(usize, BufferId, BufferId)],
        weight: BufferId,
        layer: &Layer,
    ) -> Option<Self> {
        let &(program, slots, mailbox) = programs.iter().find(|(_, slots, _)| {
            matches!(resources.plan.buffers[slots.index()].role, Role::Slots { experts, .. } if experts == weight)
        })?;
        let (slots, cards) = (resources.memory.buffer(slots), &resources.gpus.cards);
        let device = slots.device()?;
        Some(Self {
            device,
            slots,
            table: Table::new(layer.table.experts(), layer.table.pinned(), (slots.bytes() / layer.expert_bytes) as u32),
            shares_card: cards[device as usize].ordinal == cards[layer.device as usize].ordinal,
            program,
            weight,
            gpu_stream: resources.gpus.gpu_stream(device, 0).clone(),
            mailbox: resources.memory.buffer(mailbox),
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
        self.gpu_stream.enter()?.is_idle(self.gpu_stream.stream)?;
        let computed = on_cpu(sums);
        self.gpu_stream.finish()?;
        // SAFETY: the peer has finished.
        unsafe { mailbox.add_sums_to(sums) };
        computed
    }
}

impl Offload {
    fn each_peer(&self) -> impl Iterator<Item = &Peer> {
        self.layers.values().filter_map(|layer| layer.peer.as_ref())
    }

    /// Each peer program, the weight that it serves, and each expert that it holds with its slot.
    pub fn peers(&self) -> Vec<(usize, BufferId, Held)> {
        let held = |table: &Table| (0..table.experts()).filter_map(|each| Some((each, table.slot_of(each)?))).collect();
        self.each_peer().map(|peer| (peer.program, peer.weight, held(&peer.table))).collect()
    }

    /// Adds what one peer program makes of the request to `sums`.
    pub fn ask_peer(&self, program: usize, request: Request, sums: &mut [f32], start: StartProgram) -> Result<()> {
        let peer = self.each_peer().find(|peer| peer.program == program);
        peer.map_or(Ok(()), |peer| peer.compute_beside(request, sums, start, |_| Ok(())))
    }
}

type Held = Vec<(u32, u32)>;

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub layout: Mailbox,
    /// For each pick: its slot on the peer or [`Mailbox::NO_SLOT`], and its weight.
    pub slots: &'a [u32],
    pub weights: &'a [f32],
    pub inputs: &'a [u16],
}
