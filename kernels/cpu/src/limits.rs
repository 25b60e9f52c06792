//! The largest sizes that the CPU code takes.

use super::Fault;
use strata_plan::op::Residual;

/// This keeps a task's arrays within a thread's own space.
pub(super) const MAX_HEAD_WIDTH: usize = 1024;
/// Keeps products of two sizes within 32 bits.
pub(super) const MAX_COUNT: u64 = 1 << 15;

pub(super) fn at_most(name: &str, value: impl Into<u64>, most: u64) -> Result<(), Fault> {
    match value.into() {
        value if value <= most => Ok(()),
        value => Err(Fault::Invalid(format!("its {name} is {value}, and the CPU takes 1 to {most}"))),
    }
}

pub(super) fn counts(counts: &[(&str, u32)]) -> Result<(), Fault> {
    counts.iter().try_for_each(|&(name, count)| at_most(name, count, MAX_COUNT))
}

pub(super) fn residual(residual: Residual) -> Result<(), Fault> {
    at_most("residual's size", u64::from(residual.streams) * u64::from(residual.width), MAX_COUNT * MAX_COUNT)
}
