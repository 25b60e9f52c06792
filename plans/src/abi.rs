//! Records that the runtime, the CPU operations and the cubins all read. `kernels/cuda/sources/abi.cuh` is their C++ twin.

use crate::Mailbox;
use bytemuck::{Pod, Zeroable};

/// The most rows in a decode step, of all its sequences together.
pub const MAX_ROWS: u32 = 16;
/// The most rows of one sequence in a decode step, and so the most that can be taken back.
pub const MAX_ROLLBACK: u32 = 8;
/// The most sequences whose state a plan can hold.
pub const MAX_SEQUENCES: u32 = 64;
pub const TOP_K: usize = 64;
pub const MAX_ARGUMENTS: usize = 24;
/// Set beside the token in the history, for a row whose embedding comes from an image.
pub const IMAGE_ROW: u32 = 1 << 31;

/// What a plan's cubins and buffers were made for, beyond what its operations say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abi {
    /// Of the records in this module, the [`crate::Mailbox`], and the layouts of caches, rings and pending updates.
    pub version: u32,
    /// The tokens that can be taken back, which sets the length of rings and pending updates.
    pub rollback: u32,
    /// The tokens that a mailbox has room for.
    pub mailbox_rows: u32,
}

impl Abi {
    pub const CURRENT: Self = Self { version: 2, rollback: MAX_ROLLBACK, mailbox_rows: Mailbox::ROWS };
    /// Its kernels know no table of rows, and take [`Control::start`] for the position of the first token.
    pub const FIRST: Self = Self { version: 1, rollback: 8, mailbox_rows: 8 };

    pub fn has_row_table(self) -> bool {
        self.version > Self::FIRST.version
    }

    /// A [`Control`] with its table.
    pub fn control_bytes(self, rows: u32) -> u64 {
        size_of::<Control>() as u64 + if self.has_row_table() { u64::from(rows) * size_of::<Row>() as u64 } else { 0 }
    }
}

/// What varies from one run of a program to the next. A [`Row`] for each token follows it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Control {
    /// The run's furthest cache index is `start + tokens - 1`. It bounds the run's [`crate::Extent`]s.
    pub start: u32,
    pub tokens: u32,
    /// The head program reads the last chunk's rows `first_row + i * row_stride`, for `i < tokens`.
    pub first_row: u32,
    pub row_stride: u32,
}

/// One token of a run. The rows of one sequence are neighbours, and their positions count up.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Row {
    /// Selects the state and the rings.
    pub sequence: u32,
    /// The tokens before it in its sequence: its causal limit, and its place in a ring.
    pub position: u32,
    /// Its place in the KV pool, right after its sequence's earlier tokens.
    pub cache_index: u32,
    /// The first of its sequence's rows in this run, and their number.
    pub first: u32,
    pub count: u32,
    /// Time, height and width.
    pub rope: [u32; 3],
}

impl Row {
    /// The cache index of its sequence's position 0.
    pub fn base(&self) -> u32 {
        self.cache_index - self.position
    }
}

/// The first thing that went wrong in a kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Fault {
    /// 0, or one of the `FAULT_` values.
    pub kind: u32,
    /// Index in the running program's steps.
    pub step: u32,
    /// Index in that step's accesses.
    pub argument: u32,
    /// Every kernel, as it begins, leaves its step's index plus 1 here, since a driver error names no kernel.
    pub steps_begun: u32,
    pub index: u64,
    pub limit: u64,
}

/// An index that came from data was not below its limit.
pub const FAULT_INDEX: u32 = 1;
/// In a checked plan: an access ended at byte `index`, and the step declared `limit` bytes.
pub const FAULT_BOUNDS: u32 = 2;
/// In a checked plan: a write at byte `index` of an argument declared read-only.
pub const FAULT_READ_ONLY: u32 = 3;
/// The host left the word at byte `index` of a mailbox zero for `limit` milliseconds.
pub const FAULT_HOST_LATE: u32 = 4;

/// The best logits of one row, best first, the lower token first among equals.
/// Past the end of a smaller vocabulary, tokens are `u32::MAX` and logits minus infinity.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct TopK {
    pub tokens: [u32; TOP_K],
    pub logits: [f32; TOP_K],
    /// Over the whole row. It is not finite if any logit is not.
    pub log_sum_exp: f32,
    pub reserved: [u32; 3],
}

/// The one parameter of every kernel, passed by value. Argument `i` is the step's access `i`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct KernelParameters {
    /// Device address of [`crate::Ports::fault`].
    pub fault: u64,
    pub step: u32,
    pub argument_count: u32,
    pub scalars: [u32; 4],
    /// Device address of each access: arena, plus buffer offset, plus access offset.
    pub addresses: [u64; MAX_ARGUMENTS],
    pub bounds: [Bound; MAX_ARGUMENTS],
}

/// An [`crate::Access`]'s extent, as a kernel sees it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Bound {
    pub fixed: u64,
    pub per_token: u32,
    pub per_span: u32,
    pub span: u32,
    pub writable: u32,
}

impl From<&crate::Access> for Bound {
    fn from(access: &crate::Access) -> Self {
        let crate::Extent { fixed, per_token, per_span, span } = access.extent;
        Self { fixed, per_token, per_span, span, writable: u32::from(access.mode != crate::Mode::Read) }
    }
}

macro_rules! assert_layout {
    ($type:ty, $bytes:literal: $($field:ident $offset:literal),*) => {
        assert!(size_of::<$type>() == $bytes $(&& std::mem::offset_of!($type, $field) == $offset)*)
    };
}

// Versions 1 and 2. Users' stored cubins have these numbers compiled in, so none may change.
const _: () = {
    assert_layout!(Control, 16: start 0, tokens 4, first_row 8, row_stride 12);
    assert_layout!(Row, 32: sequence 0, position 4, cache_index 8, first 12, count 16, rope 20);
    assert_layout!(Fault, 32: kind 0, step 4, argument 8, steps_begun 12, index 16, limit 24);
    assert_layout!(TopK, 528: tokens 0, logits 256, log_sum_exp 512);
    assert_layout!(Bound, 24: fixed 0, per_token 8, per_span 12, span 16, writable 20);
    assert_layout!(KernelParameters, 800: fault 0, step 8, argument_count 12, scalars 16, addresses 32, bounds 224);
    assert!(matches!([FAULT_INDEX, FAULT_BOUNDS, FAULT_READ_ONLY, FAULT_HOST_LATE], [1, 2, 3, 4]));

    use Mailbox as M;
    assert!(matches!([M::DOORBELL, M::DONE, M::ORDERS], [0, 128, 256]));
    assert!(matches!([M::EXPERTS, M::WEIGHTS, M::INPUTS], [1280, 2304, 3328]));
    assert!(matches!([M { width: 100 }.sums(), M { width: 100 }.bytes()], [4928, 8128]));
    assert!(matches!([M::ORDER_USE, M::ORDER_PULL, M::ORDER_LEAVE], [0x10000, 0x20000, 0x40000]));
    assert!(matches!([M::ORDER_SLOT, M::NO_SLOT], [0xffff, 0xffff_ffff]));
};
