//! The peer tier: a GPU that has no layers, only slots for experts that the first GPU lacks.

use super::lower::Lowered;
use crate::graph::Storage;
use strata_kernels::cuda::{self, Pass, Unsupported};
use strata_plan::abi::MAX_WINDOW;
use strata_plan::op::Routed;
use strata_plan::{Action, BufferId, ExpertStep, Program, ProgramKind};

impl Lowered {
    /// Adds a program on the present GPU for each layer whose experts are on the host.
    pub(super) fn add_peer_programs(&mut self, pass: &Pass, host_control: BufferId) -> Result<(), Unsupported> {
        let window = &self.programs[0];
        let serving = window.steps.iter().filter(|step| step.action == Action::Experts(ExpertStep::Serve));
        let layers = serving.filter_map(|step| {
            let operation = &window.operations[step.operation? as usize];
            Some((operation.layer?, operation.op.routed()?.clone(), step.accesses[1].buffer))
        });
        let layers: Vec<_> = layers.collect();
        let mailbox = self.add("peer mailbox".into(), Storage::Port);
        for (layer, routed, own_slots) in layers {
            let name = |name: &str| format!("blk.{layer}.{name} on the peer");
            let slots = self.add(name("expert slots"), self.buffers[own_slots.index()].storage.clone());
            let scratch = &mut |part: &str| self.add(name(part), Storage::Scratch);
            let calls = cuda::lower_peer(&Routed { experts: slots, ..routed }, mailbox, host_control, pass, scratch)?;
            let mut steps = Vec::new();
            for mut call in calls {
                // There are no slots yet.
                call.accesses.iter_mut().filter(|each| each.buffer == slots).for_each(|each| each.extent.fixed = 0);
                steps.push(self.launch(None, call, pass, !steps.is_empty()));
            }
            let (kind, capacity) = (ProgramKind::Peer, MAX_WINDOW);
            self.programs.push(Program { kind, capacity, operations: Vec::new(), steps, stages: Vec::new() });
        }
        Ok(())
    }
}
