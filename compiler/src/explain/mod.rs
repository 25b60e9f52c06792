//! What a plan holds and does, as data; `text` and `html` show it.

mod charts;
mod html;

use crate::fit::Report;
use crate::ledger::Ledger;
use crate::output::Table;
use crate::units::{grouped, size};
use crate::{Error, Result};
use serde::Serialize;
use strata_plan::op::Op;
use strata_plan::{Action, Plan, Program, ProgramKind, Queue, Role, Step};

/// Two channels of DDR4-3200. A plan does not know its host's memory.
const ASSUMED_HOST_GIGABYTES_PER_SECOND: u32 = 50;

#[derive(Serialize)]
pub struct Explanation {
    model: String,
    machine: String,
    ctx: u32,
    format_version: u32,
    build_command: String,
    #[serde(flatten)]
    ledger: Ledger,
    files: Vec<FileLine>,
    speed: Vec<Speed>,
    programs: Vec<ProgramLine>,
    layer: u32,
    /// Of that layer, in the narrowest decode window.
    steps: Vec<StepLine>,
    kernels: Vec<KernelLine>,
}

#[derive(Serialize)]
struct FileLine {
    path: String,
    bytes: u64,
}

/// Decoding one token, if memory bandwidth were the only limit.
#[derive(Serialize)]
struct Speed {
    position: u32,
    bytes_per_token: u64,
    tokens_per_second: f64,
}

#[derive(Serialize)]
struct ProgramLine {
    kind: ProgramKind,
    capacity: u32,
    operations: usize,
    steps: usize,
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
}

/// One part of the explanation, for people.
struct Section {
    title: String,
    remark: String,
    table: Table,
}

impl Explanation {
    pub fn new(plan: &Plan, layer: u32) -> Result<Self> {
        let windows = plan.programs.iter().filter(|program| program.kind == ProgramKind::Window);
        let decode =
            windows.min_by_key(|program| program.capacity).ok_or_else(|| Error::Fault("no decode program".into()))?;
        let last = decode.operations.iter().filter_map(|operation| operation.layer).max().unwrap_or(0);
        if layer > last {
            return Err(Error::Usage(format!("--layer {layer} does not exist: the layers are 0 to {last}")));
        }
        let steps = decode.steps.iter().enumerate().filter_map(|(index, step)| {
            let operation = &decode.operations[step.operation? as usize];
            (operation.layer == Some(layer)).then(|| step_line(plan, decode, index, &operation.name))
        });
        let kernels = plan.kernels.iter().map(|kernel| KernelLine {
            name: kernel.name.clone(),
            variant: kernel.variant.clone(),
            arch: format!("sm_{}", kernel.arch),
            threads: kernel.threads,
            registers: kernel.resources.registers,
            shared_bytes: u64::from(kernel.resources.static_shared_bytes) + u64::from(kernel.dynamic_shared_bytes),
            local_bytes: kernel.resources.local_bytes,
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
            machine: Report::describe(&plan.target),
            ctx: plan.model.context,
            format_version: strata_plan::file::FORMAT_VERSION,
            build_command: plan.target.build_command.clone(),
            ledger: Ledger::new(plan, None),
            files: plan.files.iter().map(|file| FileLine { path: file.path.clone(), bytes: file.bytes }).collect(),
            speed: [0, plan.model.context.saturating_sub(1)].map(|position| speed(plan, decode, position)).into(),
            programs: programs.collect(),
            layer,
            steps: steps.collect(),
            kernels,
        })
    }

    pub fn text(&self) -> String {
        let mut text =
            format!("Model    {}\nMachine  {}\nContext  {} tokens\n", self.model, self.machine, grouped(self.ctx));
        for Section { title, remark, table } in [self.memory()].into_iter().chain(self.details()) {
            text += &format!("\n{title}\n{table}{}", if remark.is_empty() { remark } else { format!("  {remark}\n") });
        }
        text
    }

    fn memory(&self) -> Section {
        Section { title: "Memory".into(), remark: String::new(), table: self.ledger.table() }
    }

    fn details(&self) -> Vec<Section> {
        let mut speed = Table::new("rrr", ["position", "read for a token", "tokens/s at most"]);
        for line in &self.speed {
            speed.row([grouped(line.position), size(line.bytes_per_token), grouped(line.tokens_per_second as u64)]);
        }
        let bandwidth = if self.ledger.devices.is_empty() {
            format!("an assumed {ASSUMED_HOST_GIGABYTES_PER_SECOND} GB/s of RAM")
        } else {
            "the GPU's nominal bandwidth".into()
        };
        let mut files = Table::new("lr", ["path", "size"]);
        self.files.iter().for_each(|file| files.row([file.path.clone(), size(file.bytes)]));
        let mut programs = Table::new("lrrr", ["kind", "tokens", "operations", "steps"]);
        for line in &self.programs {
            let kind = format!("{:?}", line.kind).to_lowercase();
            programs.row([kind, grouped(line.capacity), line.operations.to_string(), line.steps.to_string()]);
        }
        let mut steps = Table::new("rllrrl", ["step", "operation", "queue", "traffic", "grid", "action"]);
        for line in &self.steps {
            let grid = line.grid.map_or("-".into(), |[x, y, z]| format!("{x} x {y} x {z}"));
            let (operation, queue, action) = (line.operation.clone(), line.queue.clone(), line.action.clone());
            steps.row([line.index.to_string(), operation, queue, size(line.traffic_bytes), grid, action]);
        }
        let mut kernels = Table::new("lrrrrl", ["kernel", "threads", "registers", "shared", "local", "variant"]);
        for line in &self.kernels {
            let (threads, registers) = (line.threads.to_string(), line.registers.to_string());
            let (shared, local) = (size(line.shared_bytes), size(line.local_bytes.into()));
            kernels.row([line.name.clone(), threads, registers, shared, local, line.variant.clone()]);
        }
        let sections = [
            ("Decode speed limit".into(), format!("From {bandwidth} alone, with no speculation."), speed),
            ("Files".into(), "Paths are relative to the plan.".into(), files),
            ("Programs".into(), String::new(), programs),
            (format!("Layer {}, decoding one token", self.layer), "--layer shows another.".into(), steps),
            ("Kernels".into(), String::new(), kernels),
        ];
        let sections = sections.into_iter().map(|(title, remark, table)| Section { title, remark, table });
        sections.filter(|section| section.table.rows.len() > 1).collect()
    }
}

fn step_line(plan: &Plan, program: &Program, index: usize, operation: &str) -> StepLine {
    let step = &program.steps[index];
    let (action, grid) = match &step.action {
        Action::Launch(launch) => {
            let kernel = &plan.kernels[launch.kernel as usize];
            (format!("{} ({})", kernel.name, kernel.variant), Some(launch.grid.map(|count| count.at(1))))
        }
        Action::Host => ("CPU code".into(), None),
        other => (format!("{other:?}").to_lowercase(), None),
    };
    let queue = match step.queue {
        Queue::Host => "host".into(),
        Queue::Gpu { device, stream } => format!("GPU {device}.{stream}"),
    };
    StepLine { index, operation: operation.into(), queue, action, grid, traffic_bytes: traffic(plan, program, step, 0) }
}

fn speed(plan: &Plan, decode: &Program, position: u32) -> Speed {
    let (mut bytes_per_token, mut nanoseconds) = (0u64, 0.0);
    for step in &decode.steps {
        let rate = match step.queue {
            Queue::Host => ASSUMED_HOST_GIGABYTES_PER_SECOND,
            Queue::Gpu { device, .. } => plan.target.devices[device as usize].gigabytes_per_second,
        };
        let bytes = traffic(plan, decode, step, position);
        bytes_per_token = bytes_per_token.saturating_add(bytes);
        nanoseconds += bytes as f64 / f64::from(rate);
    }
    Speed { position, bytes_per_token, tokens_per_second: (1e9 / nanoseconds).round() }
}

/// The bytes that a step moves for one token.
fn traffic(plan: &Plan, program: &Program, step: &Step, position: u32) -> u64 {
    if let Action::Launch(launch) = &step.action {
        return launch.traffic.at(position, 1);
    }
    // The launches count the experts, as though every pick were in a slot.
    if matches!(step.action, Action::Experts(_)) {
        return 0;
    }
    // A host step declares all that it may read, and of a table, the experts or a sparse cache it reads only a share.
    let op = step.operation.map(|index| &program.operations[index as usize].op);
    let bytes = step.accesses.iter().map(|access| {
        let (part, whole) = match op {
            Some(Op::Embed(embed)) if embed.table.buffer == access.buffer => (1, embed.table.shape.rows.into()),
            Some(Op::DraftInput(draft)) if draft.table.buffer == access.buffer => (1, draft.table.shape.rows.into()),
            Some(Op::NgramGather(gather)) if gather.table == access.buffer => (gather.heads.len() as u64, gather.rows),
            Some(Op::FeedForward(network)) => (network.routed.as_ref())
                .filter(|routed| routed.experts == access.buffer)
                .map_or((1, 1), |routed| (routed.used.into(), routed.router.shape.rows.into())),
            Some(Op::Attention(attention)) if attention.cache == access.buffer => {
                let seen = match (&attention.queries, &attention.indexer) {
                    (None, _) => 1,
                    (Some(queries), Some(indexer)) => (queries.selection.as_ref())
                        .map_or(u64::MAX, |selection| u64::from(selection.kept) * u64::from(indexer.block)),
                    (Some(_), None) => u64::MAX,
                };
                (seen.min(u64::from(position) + 1), u64::from(position) + 1)
            }
            _ if plan.buffers[access.buffer.index()].role == Role::Exchange => (0, 1),
            _ => (1, 1),
        };
        (u128::from(access.extent.at(position, 1)) * u128::from(part) / u128::from(whole.max(1))) as u64
    });
    bytes.fold(0, u64::saturating_add)
}
