//! A plan against a machine, field by field.

use crate::ledger::{Ledger, Resource};
use crate::options::{Cpu, Machine, spelling};
use crate::{Result, machine};
use serde::Serialize;
use strata_command::units::size;
use strata_plan::{Action, Kernel, Plan, Queue};

#[derive(Serialize)]
pub struct Field {
    pub field: String,
    pub plan: String,
    pub machine: String,
    pub ok: bool,
}

/// Only what the flags describe is compared, except that `--gpu auto` stands for this whole machine.
pub fn compare(plan: &Plan, flags: &Machine) -> Result<Vec<Field>> {
    let here = flags.gpu.as_deref().is_some_and(machine::is_auto);
    let gpu = flags.gpu.clone().or(Some("none".into()));
    let several = plan.target.devices.len() > 1;
    // With only --pin given, nothing is known of the RAM.
    let ram = flags.ram.or(flags.pin.filter(|_| !here).map(|_| u64::MAX));
    // Reserves follow the plan's OS, unless the machine named has its own.
    let its_own = machine::resolve(&Machine { gpu: gpu.clone(), ram, ..flags.clone() }, None, several)?;
    let (devices, host) = match flags.os {
        None if !here && !its_own.0.iter().any(|device| device.unified) => machine::resolve(
            &Machine { gpu, ram, os: Some(plan.target.host.os.into()), ..flags.clone() },
            None,
            several,
        )?,
        _ => its_own,
    };
    let mut fields = Vec::new();
    let mut field = |field: String, plan, machine, ok| fields.push(Field { field, plan, machine, ok });

    let mut ledger = Ledger::new(plan, flags.disk);
    if flags.gpu.is_some() {
        let (needed, found) = (plan.target.devices.len(), devices.len());
        field("GPUs".into(), needed.to_string(), found.to_string(), needed <= found);
    }
    for (index, (planned, found)) in plan.target.devices.iter().zip(&devices).enumerate() {
        let archs = [planned.cubin_arch, found.arch].map(|arch| format!("sm_{arch}"));
        field(format!("GPU {index} architecture"), archs[0].clone(), archs[1].clone(), archs[0] == archs[1]);
        let (needed, offered) = (shared_bytes(plan, index), u64::from(found.shared_bytes_per_block));
        field(format!("GPU {index} shared memory"), size(needed), size(offered), needed <= offered);
        let device = &mut ledger.devices[index];
        (device.pool.budget_bytes, device.unified) = (Some(found.budget_bytes), found.unified);
    }
    ledger.devices.truncate(devices.len());
    (ledger.host.budget_bytes, ledger.pinned.budget_bytes) = (Some(host.budget_bytes), Some(host.pinned_budget_bytes));
    for limit in ledger.limits() {
        let name = match limit.resource {
            Resource::Gpu(index) => format!("GPU {index} memory"),
            Resource::Ram if !here && flags.ram.is_none() => continue,
            Resource::Pinned if !here && flags.ram.or(flags.pin).is_none() => continue,
            resource => ledger.name(resource),
        };
        field(name, size(limit.planned), size(limit.budget), limit.shortfall() == 0);
    }
    if here || flags.cpu.is_some() || devices.iter().any(|device| device.unified) {
        let [planned, found] = [plan.target.host.cpu, host.cpu].map(|cpu| spelling(Cpu::from(cpu)));
        field("CPU".into(), planned, found, plan.target.accepts(host.cpu));
    }
    Ok(fields)
}

/// The most shared memory that a block takes on one device.
fn shared_bytes(plan: &Plan, index: usize) -> u64 {
    let steps = plan.programs.iter().flat_map(|program| &program.steps);
    let kernels = steps.filter_map(|step| match (&step.action, step.queue) {
        (Action::Launch(launch), Queue::Gpu { device, .. }) if device as usize == index => {
            plan.kernels.get(launch.kernel as usize)
        }
        _ => None,
    });
    kernels.map(Kernel::shared_bytes).max().unwrap_or(0)
}
