//! The buffers of one step, as checked slices.

use strata_plan::Access;

/// A step's declared accesses, and where each one starts.
pub struct Memory<'a> {
    accesses: &'a [Access],
    addresses: &'a [*mut u8],
}

impl<'a> Memory<'a> {
    /// `addresses[i]` is the first byte of `accesses[i]`: arena, plus buffer offset, plus access offset.
    ///
    /// # Safety
    /// During each run that is given this, every access must be valid for its extent at that run's position and token
    /// count, and writable unless its mode is `Read`. Nothing else may write those bytes, or read the writable ones.
    pub unsafe fn new(accesses: &'a [Access], addresses: &'a [*mut u8]) -> Self {
        Self { accesses, addresses }
    }
}
