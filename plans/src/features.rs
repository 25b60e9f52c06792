//! What a plan needs of its runtime, by name, so that an older runtime can say which it lacks.

use crate::op::Op;
use crate::{Action, ExpertStep, Place, Plan, ProgramKind, Step};
use std::collections::BTreeSet;

type IsNeeded = fn(&Plan) -> bool;

const FEATURES: [(&str, IsNeeded); 9] = [
    ("cuda", |plan| !plan.target.devices.is_empty()),
    ("sequences", |plan| plan.model.sequences > 1),
    ("expert-offload", |plan| plan.offloaded_experts().next().is_some()),
    ("expert-prefetch", |plan| steps(plan).filter_map(Step::expert_accesses).any(|each| each.prefetch.is_some())),
    ("partly-pinned", |plan| plan.arenas.iter().any(|arena| matches!(arena.place, Place::PartlyPinned { .. }))),
    ("cpu-prefill-share", |plan| steps(plan).any(|step| step.action == Action::Experts(ExpertStep::Share))),
    ("paged-kv", |plan| {
        let mut operations = plan.programs.iter().flat_map(|program| &program.operations);
        operations.any(|each| matches!(&each.op, Op::Attention(attention) if attention.paging.is_some()))
    }),
    ("pipeline-parallel", |plan| plan.programs.iter().any(|program| !program.stages.is_empty())),
    ("peer-gpu", |plan| has_program(plan, ProgramKind::Peer)),
];

fn steps(plan: &Plan) -> impl Iterator<Item = &Step> {
    plan.programs.iter().flat_map(|program| &program.steps)
}

fn has_program(plan: &Plan, kind: ProgramKind) -> bool {
    plan.programs.iter().any(|program| program.kind == kind)
}

pub(crate) fn is_known(name: &str) -> bool {
    FEATURES.iter().any(|&(known, _)| known == name) || Op::FEATURES.contains(&Some(name))
}

impl Plan {
    pub fn features(&self) -> Vec<&'static str> {
        let mut names: Vec<_> =
            FEATURES.iter().filter(|(_, is_needed)| is_needed(self)).map(|&(name, _)| name).collect();
        let operations = self.programs.iter().flat_map(|program| &program.operations);
        names.extend(operations.filter_map(|each| each.op.feature()).collect::<BTreeSet<_>>());
        names
    }
}
