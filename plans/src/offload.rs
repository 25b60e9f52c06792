//! Routed experts that live on the host, with copies of some in a GPU's [`crate::Role::Slots`].

use crate::{Access, Action, BufferId, Place, Plan, Program, Role, Step};

/// Work that the host does at its place in a GPU's queue, for one layer. Only the host knows what the slots hold.
///
/// The step's accesses are the layer's experts, its slots, and then what each variant names. A chunk takes the experts in
/// groups of neighbours, from the first to the last, and its steps access only their own group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertStep {
    /// In a decode step: answers the request that the launch ahead has left in a [`Mailbox`].
    /// The graph runs on meanwhile, and the launches that need the answer wait for it themselves.
    Serve,
    /// In a chunk: may start to fill a staging buffer, which has a place for each expert of the group.
    Fetch,
    /// In a chunk: completes the staging buffer of this layer's oldest open `Fetch`, as far as the u32 experts in a
    /// fourth access, the chunk's picks, need it.
    Stage,
}

/// The accesses of a step for experts, by name.
#[derive(Clone, Copy, Debug)]
pub struct ExpertAccesses<'a> {
    pub experts: &'a Access,
    pub slots: &'a Access,
    /// The mailbox, or in a chunk the staging buffer.
    pub buffer: &'a Access,
    /// Only for [`ExpertStep::Stage`].
    pub picks: Option<&'a Access>,
}

impl Step {
    /// `None` unless it is a step for experts, with the accesses that its kind has.
    pub fn expert_accesses(&self) -> Option<ExpertAccesses<'_>> {
        match (&self.action, self.accesses.as_slice()) {
            (Action::Experts(ExpertStep::Serve | ExpertStep::Fetch), [experts, slots, buffer]) => {
                Some(ExpertAccesses { experts, slots, buffer, picks: None })
            }
            (Action::Experts(ExpertStep::Stage), [experts, slots, buffer, picks]) => {
                Some(ExpertAccesses { experts, slots, buffer, picks: Some(picks) })
            }
            _ => None,
        }
    }
}

/// The most experts that one token may use.
pub const MAX_USED_EXPERTS: u32 = 31;
/// The most experts in a layer, and so the most slots.
pub const MAX_EXPERTS: u32 = Mailbox::ORDER_SLOT + 1;

/// Pinned memory that the runtime takes for each GPU some of whose experts are not pinned, to relay them through.
/// It is part of the host's overhead.
pub const EXPERT_RELAY_BYTES: u64 = 32 << 20;

/// Pinned memory through which a GPU asks the host about a decode step's picks, one layer at a time. Offsets are in bytes.
///
/// The GPU clears the orders and `DONE`, writes the request and sets `DOORBELL`. The host clears `DOORBELL` and gives an
/// order for each pick. If it keeps any for itself, it then writes each token's weighted sum of those and sets `DONE`.
#[derive(Clone, Copy, Debug)]
pub struct Mailbox {
    /// Values in a token's input and in its sum.
    pub width: u32,
}

impl Mailbox {
    /// The most rows of a decode step that has offloaded experts. More would gain nothing, since misses take the time.
    pub const ROWS: u32 = 8;
    /// Room for the picks of a decode step, each at `token * used + rank`.
    pub const PICKS: u32 = Self::ROWS * (MAX_USED_EXPERTS + 1);

    /// Flags of one u32, each in a cache line of its own.
    pub const DOORBELL: u32 = 0;
    pub const DONE: u32 = 128;
    /// For each pick: a u32 order, its u32 expert, and its f32 weight.
    pub const ORDERS: u32 = 256;
    pub const EXPERTS: u32 = Self::ORDERS + 4 * Self::PICKS;
    pub const WEIGHTS: u32 = Self::EXPERTS + 4 * Self::PICKS;
    /// f16 `[ROWS][width]`.
    pub const INPUTS: u32 = Self::WEIGHTS + 4 * Self::PICKS;

    /// An order is one of these three, the first two with a slot: the expert is there, or is to be copied there.
    pub const ORDER_USE: u32 = 1 << 16;
    pub const ORDER_PULL: u32 = 2 << 16;
    pub const ORDER_LEAVE: u32 = 4 << 16;
    pub const ORDER_SLOT: u32 = 0xffff;
    /// A peer's order is just a slot, or this.
    pub const NO_SLOT: u32 = u32::MAX;

    /// f32 `[ROWS][width]`.
    pub const fn sums(self) -> u64 {
        Self::INPUTS as u64 + 2 * self.values()
    }

    pub const fn bytes(self) -> u64 {
        self.sums() + 4 * self.values()
    }

    const fn values(self) -> u64 {
        Self::ROWS as u64 * self.width as u64
    }
}

impl Plan {
    /// The slots and the mailbox of a [`crate::ProgramKind::Peer`]. The buffers that its steps name must exist.
    pub fn peer_buffers(&self, program: &Program) -> Option<(BufferId, BufferId)> {
        let touched = || program.steps.iter().flat_map(|step| &step.accesses).map(|access| access.buffer);
        let is_pinned = |id: BufferId| self.arenas[self.buffers[id.index()].arena as usize].place == Place::Pinned;
        let slots = touched().find(|id| matches!(self.buffers[id.index()].role, Role::Slots { .. }));
        slots.zip(touched().find(|&id| id != self.ports.control && is_pinned(id)))
    }
}
