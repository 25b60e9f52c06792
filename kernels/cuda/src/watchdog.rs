//! How long a launch may take. Windows resets a GPU that is busy with one for 2 seconds, and Linux does after 7.

use strata_plan::Device;

/// No launch of a plan may be estimated above this.
pub const LONGEST_LAUNCH_SECONDS: f64 = 1.0;
/// Work that can be cut into launches is cut to this.
pub(crate) const CUT_SECONDS: f64 = 0.25;

/// That of the slowest cards, Turing without tensor cores. Most GeForce cards reach five times as much.
const FLOPS_PER_MULTIPROCESSOR: f64 = 2e11;

/// An upper estimate, in which no cache helps.
pub(crate) fn seconds(device: &Device, flops: f64, bytes: f64) -> f64 {
    let computing = flops / (FLOPS_PER_MULTIPROCESSOR * f64::from(device.multiprocessors.max(1)));
    computing.max(bytes / (1e9 * f64::from(device.gigabytes_per_second.max(1))))
}
