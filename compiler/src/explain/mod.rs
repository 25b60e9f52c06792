//! What a plan holds and does, as data; `text` and `html` show it.

mod axes;
mod charts;
mod html;
mod lifetimes;
mod speed;
mod text;

pub use speed::traffic;

use crate::fit::ExpertPlacement;
use crate::ledger::Ledger;
use crate::{Error, Result, machine};
use serde::Serialize;
use speed::{Speed, speed};
use strata_plan::{Action, Kernel, Plan, Program, ProgramKind, Queue};

#[derive(Serialize)]
pub struct Explanation {
    model: String,
    machine: String,
    ctx: u32,
    format_version: u32,
    build_command: String,
    #[serde(flatten)]
    ledger: Ledger,
    /// Null if the routed experts are all on the GPU.
    expert_tiers: Option<ExpertPlacement>,
    files: Vec<FileLine>,
    /// At the start and at the end of the context.
    speed: [Speed; 2],
    programs: Vec<ProgramLine>,
    layer: u32,
    /// Of that layer, in the narrowest decode step.
    steps: Vec<StepLine>,
    kernels: Vec<KernelLine>,
}

#[derive(Serialize)]
struct FileLine {
    path: String,
    bytes: u64,
}

#[derive(Serialize)]
struct ProgramLine {
    #[serde(serialize_with = "capitalised")]
    kind: ProgramKind,
    capacity: u32,
    operations: usize,
    steps: usize,
}

fn capitalised<S: serde::Serializer>(kind: &ProgramKind, out: S) -> Result<S::Ok, S::Error> {
    let (first, rest) = kind.name().split_at(1);
    out.collect_str(&format_args!("{}{rest}", first.to_uppercase()))
}

#[derive(Serialize)]
struct StepLine {
    index: usize,
    operation: String,
    queue: String,
    action: String,
    grid: Option<[u64; 3]>,
    traffic_bytes: u64,
}

#[derive(Serialize)]
struct KernelLine {
    name: String,
    variant: String,
    arch: String,
    threads: u32,
    registers: u32,
    shared_bytes: u64,
    local_bytes: u32,
    /// The programs that launch it: `window 4`, `chunk`.
    used_by: Vec<String>,
}

impl Explanation {
    pub fn new(plan: &Plan, layer: u32) -> Result<Self> {
        let decodes = plan.programs.iter().filter(|program| program.kind == ProgramKind::Decode);
        let decode =
            decodes.min_by_key(|program| program.capacity).ok_or_else(|| Error::Fault("no decode program".into()))?;
        let last = decode.operations.iter().filter_map(|operation| operation.layer).max().unwrap_or(0);
        if layer > last {
            return Err(Error::Usage(format!("--layer {layer} does not exist: the layers are 0 to {last}")));
        }
        let steps = decode.steps.iter().enumerate().filter_map(|(index, step)| {
            let operation = &decode.operations[step.operation? as usize];
            (operation.layer == Some(layer)).then(|| step_line(plan, decode, index, &operation.name))
        });
        let kernels = plan.kernels.iter().zip(users(plan)).map(|(kernel, used_by)| KernelLine {
            name: kernel.name.clone(),
            variant: kernel.variant.clone(),
            arch: format!("sm_{}", kernel.arch),
            threads: kernel.threads,
            registers: kernel.resources.registers,
            shared_bytes: kernel.shared_bytes(),
            local_bytes: kernel.resources.local_bytes,
            used_by,
        });
        let mut kernels: Vec<KernelLine> = kernels.collect();
        kernels.sort_by(|a, b| (&a.name, &a.variant).cmp(&(&b.name, &b.variant)));
        // The peer has one program for each layer, and they are alike.
        let mut programs: Vec<_> = plan.programs.iter().collect();
        programs.dedup_by(|one, other| one.kind == ProgramKind::Peer && other.kind == ProgramKind::Peer);
        let programs = programs.into_iter().map(|program| ProgramLine {
            kind: program.kind,
            capacity: program.capacity,
            operations: program.operations.len(),
            steps: program.steps.len(),
        });
        Ok(Self {
            model: plan.model.name.clone(),
            machine: machine::describe(&plan.target),
            ctx: plan.model.context,
            format_version: plan.format_version,
            build_command: plan.target.build_command.clone(),
            ledger: Ledger::new(plan, None),
            expert_tiers: ExpertPlacement::of(plan),
            files: plan.files.iter().map(|file| FileLine { path: file.path.clone(), bytes: file.bytes }).collect(),
            speed: [0, plan.model.context.saturating_sub(1)].map(|position| speed(plan, decode, position)),
            programs: programs.collect(),
            layer,
            steps: steps.collect(),
            kernels,
        })
    }
}

/// For each kernel, the programs that launch it.
fn users(plan: &Plan) -> Vec<Vec<String>> {
    let mut users = vec![Vec::new(); plan.kernels.len()];
    for program in &plan.programs {
        let name = match program.kind {
            ProgramKind::Decode => format!("window {}", program.capacity),
            kind => kind.name().into(),
        };
        for step in &program.steps {
            if let Action::Launch(launch) = &step.action
                && !users[launch.kernel as usize].contains(&name)
            {
                users[launch.kernel as usize].push(name.clone());
            }
        }
    }
    users
}

fn step_line(plan: &Plan, program: &Program, index: usize, operation: &str) -> StepLine {
    let step = &program.steps[index];
    let (action, grid) = match &step.action {
        Action::Launch(launch) => {
            let Kernel { name, variant, .. } = &plan.kernels[launch.kernel as usize];
            let action = if variant.is_empty() { name.clone() } else { format!("{name} ({variant})") };
            (action, Some(launch.grid.map(|count| count.at(1))))
        }

        Action::Host => ("CPU code".into(), None),
        Action::Experts(kind) => (format!("{kind:?} experts, on the host").to_lowercase(), None),
        other => (format!("{other:?}").to_lowercase(), None),
    };
    let queue = match step.queue {
        Queue::Host => "host".into(),
        Queue::Gpu { device, stream } => format!("GPU {device}.{stream}"),
    };
    StepLine { index, operation: operation.into(), queue, action, grid, traffic_bytes: traffic(plan, program, step, 0) }
}
