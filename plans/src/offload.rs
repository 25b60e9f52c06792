//! Routed experts that live on the host, with copies of some in a GPU's [`crate::Role::Slots`].

use crate::op::Routed;
use crate::{Access, Action, BufferId, Place, Plan, Program, Role, Step};

/// Work that the host does at its place in a GPU's queue, for one layer. Only the host knows what the slots hold.
///
/// The step's accesses are the layer's experts, its slots, and then what each variant names. A chunk takes the experts in
/// groups of neighbours, from the first to the last, and its steps access only their own group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertStep {
    /// In a decode step: answers the request that the launch ahead has left in a [`Mailbox`].
    /// The graph runs on meanwhile, and the launches that need the answer wait for it themselves.
    /// Two more accesses, a [`Prefetch`], let it start to bring the next layer's experts.
    Serve,
    /// In a chunk: may start to fill a staging buffer, which has a place for each expert of the group.
    Fetch,
    /// In a chunk: completes the staging buffer of this layer's oldest open `Fetch`, as far as the u32 experts in a
    /// fourth access, the chunk's picks, need it.
    Stage,
    /// In a chunk, ahead of a layer's first `Stage`: keeps some of the picks, a fourth access, for the CPU, and lists them
    /// in a [`Handover`]. The layer's `Stage` steps compute them, and the last leaves their results there.
    Share,
}

/// The accesses of a step for experts, by name.
#[derive(Clone, Copy, Debug)]
pub struct ExpertAccesses<'a> {
    pub experts: &'a Access,
    pub slots: &'a Access,
    /// The mailbox, the staging buffer or the handover.
    pub buffer: &'a Access,
    /// Only for [`ExpertStep::Stage`] and [`ExpertStep::Share`].
    pub picks: Option<&'a Access>,
    pub prefetch: Option<Prefetch<'a>>,
}

/// The next layer's router has seen this layer's input, and so mostly knows its own picks already.
#[derive(Clone, Copy, Debug)]
pub struct Prefetch<'a> {
    /// u32 `[T][used]` in pinned memory, best first, written before the doorbell rings.
    pub predicted: &'a Access,
    /// The next layer's. Copies into them may be under way until that layer is served.
    pub slots: &'a Access,
}

impl Step {
    /// `None` unless it is a step for experts, with the accesses that its kind has.
    pub fn expert_accesses(&self) -> Option<ExpertAccesses<'_>> {
        let (Action::Experts(kind), [experts, slots, buffer, more @ ..]) = (&self.action, &*self.accesses) else {
            return None;
        };
        let (picks, prefetch) = match (kind, more) {
            (ExpertStep::Serve | ExpertStep::Fetch, []) => (None, None),
            (ExpertStep::Serve, [predicted, slots]) => (None, Some(Prefetch { predicted, slots })),
            (ExpertStep::Stage | ExpertStep::Share, [picks]) => (Some(picks), None),
            _ => return None,
        };
        Some(ExpertAccesses { experts, slots, buffer, picks, prefetch })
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

/// Pinned memory through which the CPU takes some of a chunk's picks, one layer at a time. Offsets are in bytes.
///
/// The host lists the picks and flags their experts. The GPU then copies each one's input here and leaves those experts
/// out. After the layer's last group it takes the results.
#[derive(Clone, Copy, Debug)]
pub struct Handover {
    pub experts: u32,
    /// Room for so many picks.
    pub rows: u32,
    /// Values in an input and in a result.
    pub width: u32,
}

impl Handover {
    /// The CPU takes the experts that fewest tokens use, and so seldom gets further.
    const MOST_ROWS: u32 = 512;
    /// It computes so many picks between two looks at the link.
    pub const BATCH: u32 = 16;

    /// u32: how many picks are listed.
    pub const COUNT: u64 = 0;
    /// u32 `[experts]`: not 0 for one whose picks are all listed.
    pub const FLAGS: u64 = 16;

    pub fn new(routed: &Routed, chunk: u32) -> Self {
        Self {
            experts: routed.router.shape.rows,
            rows: chunk.div_ceil(2).min(Self::MOST_ROWS),
            width: routed.gate.columns,
        }
    }

    /// u32 `[rows]`, each `token * used + rank`.
    pub const fn picks(self) -> u64 {
        Self::FLAGS + 4 * self.experts as u64
    }

    /// f16 `[rows][width]`.
    pub const fn inputs(self) -> u64 {
        (self.picks() + 4 * self.rows as u64).next_multiple_of(128)
    }

    /// f32 `[rows][width]`, before the router's weights.
    pub const fn results(self) -> u64 {
        self.inputs() + 2 * self.rows as u64 * self.width as u64
    }

    pub const fn bytes(self) -> u64 {
        self.results() + 4 * self.rows as u64 * self.width as u64
    }
}

impl Action {
    /// If the CPU computes some of the step's operation, the most rows that it takes at a time.
    pub fn rows_on_cpu(&self, capacity: u32) -> Option<u32> {
        match self {
            Self::Host | Self::Experts(ExpertStep::Serve) => Some(capacity),
            Self::Experts(ExpertStep::Share) => Some(Handover::BATCH),
            _ => None,
        }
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
