//! A peer GPU's kernels. A window reaches them only if a pick happens to be in its slots, so they get a request of their own.

use super::coding::Coding;
use super::compare::Sample;
use super::{Checker, kernel_of};
use crate::executor::Executor;
use crate::offload::PeerRequest;
use crate::{Error, Result};
use std::collections::BTreeSet;
use strata_cpu::ExpertJob;
use strata_plan::{Mailbox, ProgramKind};

/// Compares each distinct set of a peer's kernels with the CPU.
pub fn compare(checker: &mut Checker, executor: &mut Executor) -> Result<()> {
    let (plan, mut tested) = (executor.plan.clone(), BTreeSet::new());
    if plan.programs.iter().all(|program| program.kind != ProgramKind::Peer) {
        return Ok(());
    }
    let run = executor.set_tokens(ProgramKind::Decode, 0, &[0; Mailbox::ROWS as usize])?;
    executor.offload.prepare(&plan, &run)?;
    for (program, weight, held) in executor.offload.peers() {
        let kernels: Vec<_> = plan.programs[program].steps.iter().filter_map(|step| kernel_of(&step.action)).collect();
        let mut operations = plan.programs[run.program()].operations.iter();
        let routed = operations.find_map(|each| each.op.routed().filter(|routed| routed.experts == weight));
        let Some(routed) = routed.filter(|_| !held.is_empty() && tested.insert(kernels.clone())) else { continue };

        let (picks, values) = (Mailbox::ROWS * routed.used, (Mailbox::ROWS * routed.gate.columns) as usize);
        let inputs = Coding::F16.random(2 * values, &[weight.0]);
        let inputs: Vec<_> = inputs.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half)).collect();
        let weights: Vec<_> = (0..picks).map(|pick| 1.0 / (1 + pick % 5) as f32).collect();
        let (mut slots, mut jobs) = (vec![Mailbox::NO_SLOT; picks as usize], Vec::new());
        // The first pick is left to others.
        for (pick, &(expert, slot)) in (1..picks).zip(held.iter().cycle()) {
            slots[pick as usize] = slot;
            jobs.push(ExpertJob { token: pick / routed.used, expert, weight: weights[pick as usize] });
        }
        let (mut found, mut expected) = (vec![0.0; values], vec![0.0; values]);
        let layout = Mailbox { width: routed.gate.columns };
        executor.ask_peer(
            &run,
            program,
            PeerRequest { layout, slots: &slots, weights: &weights, inputs: &inputs },
            &mut found,
        )?;
        checker.reference.run_experts(
            routed,
            executor.memory.buffer(weight),
            &jobs,
            &inputs,
            &mut expected,
            &mut || (),
        )?;

        let (found, expected) = (bytemuck::cast_slice(&found), bytemuck::cast_slice(&expected));
        let sample = Sample { coding: Coding::F32, rows: Mailbox::ROWS as usize, found, expected, before: &[] };
        let deviation = sample.compare_values(checker.tolerance.error, &[]);
        if deviation.failure.is_some() {
            let names: String =
                kernels.iter().map(|&index| format!("  kernel {}\n", plan.kernels[index as usize])).collect();
            return Err(Error::Fault(format!(
                "a known-answer test failed: the peer GPU and the CPU disagree on `{}`, with an error of {:.1e}.\n{names}\
                 Please report this. A plan built with --split layers does not use these kernels",
                plan.buffers[weight.index()].name,
                deviation.error
            )));
        }
    }
    Ok(())
}
