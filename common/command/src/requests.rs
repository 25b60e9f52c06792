//! The host memory for requests, which the compiler plans and the server keeps to.

use crate::units::MIB;

/// For all requests together, from their first byte to their answer's last. It is part of the host's overhead.
///
/// A format 1 plan did not count it, and gets it all the same: its clients may send bodies up to the released limit.
pub const REQUEST_BYTES: u64 = 192 * MIB;
