//! Finds the tokens on which activations of 8 bits are no fair test.
//!
//! A trained model's first token has massive activations, and a late layer cancels them. Correct rounding then changes
//! that layer's update by a tenth or more.

use super::Copies;
use super::coding::Coding;
use super::compare::Sample;
use crate::Result;
use crate::executor::{Executor, Run};
use crate::host::{CpuOptions, Processor};
use strata_plan::op::Op;
use strata_plan::{Access, Mode, Precision};

/// A GPU's scale serves four times as many values as the CPU's, which at worst doubles the error. The rest is for chance.
const MOST_ERROR_RATIO: f64 = 3.0;

/// Runs the operation once more, with the CPU's own rounding. Gives the rows of the residual that exceed `tolerance`, but
/// not by much more than they do then.
#[allow(unsafe_code, reason = "runs the reference on copies of the buffers")]
pub(super) fn sensitive_rows(
    executor: &Executor,
    (run, op): (&Run, &Op),
    (accesses, copies): (&[Access], &[Option<Copies>]),
    options: CpuOptions,
    tolerance: f64,
) -> Result<Vec<usize>> {
    let residual = copies.iter().position(|copies| copies.as_ref().is_some_and(|copies| !copies.before.is_empty()));
    let (Op::FeedForward(_) | Op::LinearAdd(_), Some(residual)) = (op, residual) else { return Ok(Vec::new()) };
    let Copies { reference, before, found } = copies[residual].as_ref().expect("it was just found");
    let (plan, rows) = (&executor.plan, run.control().tokens);
    let errors = |found: &[u8], tolerance| {
        let sample = Sample { coding: Coding::Sum, rows: rows as usize, found, expected: reference, before };
        sample.compare_values(tolerance, &[]).row_errors
    };
    let on_device = errors(found, tolerance);
    if on_device.iter().all(|&error| error <= tolerance) {
        return Ok(Vec::new());
    }

    let output = |(access, copies): (&Access, &Option<Copies>)| {
        let Some(copies) = copies.as_ref().filter(|_| access.mode != Mode::Read) else { return Ok(None) };
        let mut pages = super::pages(copies.reference.len())?;
        pages[..copies.before.len()].copy_from_slice(&copies.before);
        Ok(Some(pages))
    };
    let mut outputs = accesses.iter().zip(copies).map(output).collect::<Result<Vec<_>>>()?;
    let addresses =
        accesses.iter().zip(copies).zip(&mut outputs).map(|((access, copies), output)| match (output, copies) {
            (Some(output), _) => output.as_mut_ptr(),
            (None, Some(copies)) => copies.reference.as_ptr().cast_mut(),
            (None, None) => executor.memory.weight_in_file(plan, access.buffer).unwrap_or_default().as_ptr().cast_mut(),
        });
    let mut cpu = Processor::new(options, Precision::Fast, strata_cpu::workspace_bytes(op, rows, 0))?.beside(plan);
    // SAFETY: the reference has run on buffers of these sizes, and each that is written is a private copy.
    unsafe { cpu.run(plan, op, plan.programs[run.program()].kind, run.table(), accesses, addresses) }?;
    let rounded = errors(outputs[residual].as_ref().expect("the residual is written"), f64::INFINITY);
    let is_sensitive = |&row: &usize| on_device[row] > tolerance && on_device[row] <= MOST_ERROR_RATIO * rounded[row];
    Ok((0..on_device.len()).filter(|row| on_device[*row].is_finite()).filter(is_sensitive).collect())
}
