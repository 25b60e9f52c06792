//! The explanation as titled tables, which the page shows too.

use super::Explanation;
use super::speed::ASSUMED_HOST_GIGABYTES_PER_SECOND;
use strata_command::Table;
use strata_command::units::{grouped, size};

/// One part of the explanation, for people.
pub struct Section {
    pub title: String,
    pub remark: String,
    pub table: Table,
}

impl Explanation {
    pub fn text(&self) -> String {
        let mut text =
            format!("Model    {}\nMachine  {}\nContext  {} tokens\n", self.model, self.machine, grouped(self.ctx));
        let memory = Section { title: "Memory".into(), remark: String::new(), table: self.ledger.table() };
        for Section { title, remark, table } in [memory].into_iter().chain(self.details()) {
            text += &format!("\n{title}\n{table}{}", if remark.is_empty() { remark } else { format!("  {remark}\n") });
        }
        text
    }

    pub(super) fn details(&self) -> Vec<Section> {
        let mut speed = Table::new("rrr", ["position", "read for a token", "tokens/s at most"]);
        for line in &self.speed {
            speed.row([grouped(line.position), size(line.bytes_per_token), grouped(line.tokens_per_second as u64)]);
        }
        let bandwidth = if self.ledger.devices.is_empty() {
            format!("an assumed {ASSUMED_HOST_GIGABYTES_PER_SECOND} GB/s of RAM")
        } else {
            "the GPU's nominal bandwidth".into()
        };
        let hits = if self.expert_tiers.is_some() { ", if every expert that is picked is in VRAM" } else { "" };
        let mut files = Table::new("lr", ["path", "size"]);
        self.files.iter().for_each(|file| files.row([file.path.clone(), size(file.bytes)]));
        let mut programs = Table::new("lrrr", ["kind", "tokens", "operations", "steps"]);
        for line in &self.programs {
            let kind = line.kind.name().into();
            programs.row([kind, grouped(line.capacity), line.operations.to_string(), line.steps.to_string()]);
        }
        // On a CPU, the last three are the same for every step.
        let heading = ["step", "operation", "traffic", "queue", "grid", "action"];
        let mut steps = if self.ledger.devices.is_empty() {
            Table::new("rlr", heading[..3].to_vec())
        } else {
            Table::new("rlrlrl", heading)
        };
        for line in &self.steps {
            let grid = line.grid.map_or("-".into(), |[x, y, z]| format!("{x} x {y} x {z}"));
            let (operation, queue, action) = (line.operation.clone(), line.queue.clone(), line.action.clone());
            let cells = [line.index.to_string(), operation, size(line.traffic_bytes), queue, grid, action];
            steps.row(cells.into_iter().take(steps.alignment.len()));
        }
        let mut kernels =
            Table::new("lrrrrll", ["kernel", "threads", "registers", "shared", "local", "used by", "variant"]);
        for line in &self.kernels {
            let (threads, registers) = (line.threads.to_string(), line.registers.to_string());
            let (shared, local) = (size(line.shared_bytes), size(line.local_bytes.into()));
            let used_by = line.used_by.join(", ").replace(", window", ",");
            kernels.row([line.name.clone(), threads, registers, shared, local, used_by, line.variant.clone()]);
        }
        let sections = [
            ("Decode speed limit".into(), format!("From {bandwidth} alone, with no speculation{hits}."), speed),
            ("Files".into(), "Paths are relative to the plan.".into(), files),
            ("Programs".into(), String::new(), programs),
            (format!("Layer {}, decoding one token", self.layer), "For another layer, pass --layer N.".into(), steps),
            (
                "Kernels".into(),
                "Shared memory is for a block; registers and local memory are for a thread.".into(),
                kernels,
            ),
        ];
        let sections = sections.into_iter().map(|(title, remark, table)| Section { title, remark, table });
        sections.filter(|section| section.table.rows.len() > 1).collect()
    }
}
