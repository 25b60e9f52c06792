//! Records that the runtime, the CPU operations and the cubins all read. `kernels/cuda/abi.cuh` is their C++ twin.

use bytemuck::{Pod, Zeroable};

/// The most tokens in a decode window, and so the most that can be taken back.
pub const MAX_WINDOW: u32 = 8;
pub const SHORTLIST_LENGTH: usize = 64;
pub const MAX_ARGUMENTS: usize = 24;

/// What varies from one run of a program to the next.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Control {
    /// Position of the run's first token.
    pub position: u32,
    pub tokens: u32,
    /// The head program reads the last chunk's rows `first_row + i * row_stride`, for `i < tokens`.
    pub first_row: u32,
    pub row_stride: u32,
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
pub struct Shortlist {
    pub tokens: [u32; SHORTLIST_LENGTH],
    pub logits: [f32; SHORTLIST_LENGTH],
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
