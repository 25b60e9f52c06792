//! `stratac check`: the verifier, the weight files, and the plan against a machine, field by field.

use super::{Verdict, read_plan};
use crate::fit::Report;
use crate::ledger::{Ledger, Resource};
use crate::options::{Cpu, Machine, expand_home, spelling};
use crate::output::{self, Table, progress_bar};
use crate::staged::folder_of;
use crate::units::{grouped, size};
use crate::{Error, Result, cli, machine};
use rayon::prelude::*;
use serde::Serialize;
use std::fs::File;
use std::path::Path;
use strata_plan::{Action, HASH_PIECE_BYTES, Hash, Plan, Queue, Role};

const REMEDY: &str = "restore it, or delete it and build the plan again";

#[derive(Serialize)]
struct Field {
    field: String,
    plan: String,
    machine: String,
    ok: bool,
}

pub fn run(arguments: &cli::Check) -> Result<Verdict> {
    let path = expand_home(&arguments.plan);
    let plan = read_plan(&path)?;
    let warnings = check_files(&plan, folder_of(&path), arguments.deep)?;
    let fields = if arguments.machine == Machine::default() { Vec::new() } else { compare(&plan, &arguments.machine)? };
    let wrong: Vec<&Field> = fields.iter().filter(|field| !field.ok).collect();

    if arguments.json {
        let ledger = Ledger::new(&plan, None);
        output::print_json(&serde_json::json!({
            "ok": wrong.is_empty(),
            "verified": true,
            "weights_checked": arguments.deep,
            "model": plan.model.name,
            "ctx": plan.model.context,
            "devices": ledger.devices,
            "host": ledger.host,
            "fields": fields,
            "warnings": warnings,
        }))?;
    } else {
        warnings.iter().for_each(|warning| output::log(&format!("warning: {warning}")));
        let weights = if arguments.deep { "Every weight matches its hash." } else { "--deep also reads the weights." };
        let (name, context, target) = (&plan.model.name, grouped(plan.model.context), Report::describe(&plan.target));
        let mut text = format!("{} is sound: {name}, {context} tokens, for {target}.\n{weights}\n", path.display());
        if !fields.is_empty() {
            let mut table = Table::new("lrrl", ["", "the plan needs", "the machine has", ""]);
            for Field { field, plan, machine, ok } in &fields {
                table.row([field.clone(), plan.clone(), machine.clone(), if *ok { "ok" } else { "WRONG" }.into()]);
            }
            text += &format!("\n{table}\n{}", if wrong.is_empty() { "It would run there." } else { "" });
        }
        output::print(&text)?;
    }
    if wrong.is_empty() {
        return Ok(Ok(()));
    }
    let lines = wrong
        .iter()
        .map(|wrong| format!("  {}: it needs {}, and there is {}\n", wrong.field, wrong.plan, wrong.machine));
    let flags = arguments.machine.flags();
    let (lines, command) = (lines.collect::<String>(), &plan.target.build_command);
    Ok(Err(Error::Unfit(format!(
        "{} would not run there.\n{lines}Build one that does: {command}{flags}",
        path.display()
    ))))
}

/// Only what the flags describe is compared, except that `--gpu auto` stands for this whole machine.
fn compare(plan: &Plan, flags: &Machine) -> Result<Vec<Field>> {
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
    kernels
        .map(|kernel| u64::from(kernel.dynamic_shared_bytes) + u64::from(kernel.resources.static_shared_bytes))
        .max()
        .unwrap_or(0)
}

/// Returns warnings: a plan may be checked far from its weights, unless `deep`.
fn check_files(plan: &Plan, folder: &Path, deep: bool) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for (index, expected) in plan.files.iter().enumerate() {
        let path = folder.join(&expected.path);
        match File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file))) {
            Err(error) if deep => return Err(Error::file(path, format!("cannot be read: {error}; {REMEDY}"))),
            Err(error) => warnings.push(format!("{}, which the plan needs, cannot be read: {error}", path.display())),
            Ok((bytes, _)) if bytes != expected.bytes => {
                let cause = format!("it has {bytes} bytes, and the plan expects {}; {REMEDY}", expected.bytes);
                return Err(Error::file(path, cause));
            }
            Ok((_, file)) if deep => check_hashes(plan, index, &file).map_err(|cause| Error::file(path, cause))?,
            Ok(_) => {}
        }
    }
    Ok(warnings)
}

fn check_hashes(plan: &Plan, index: usize, file: &File) -> Result<(), String> {
    let mut pieces: Vec<(&str, u64, u64, &Hash)> =
        vec![("its header", 0, plan.files[index].identity_bytes, &plan.files[index].identity)];
    for buffer in &plan.buffers {
        if let Role::Weight(contents) = &buffer.role
            && contents.file as usize == index
        {
            let starts = (0..buffer.bytes).step_by(HASH_PIECE_BYTES as usize).zip(&contents.hashes);
            pieces.extend(starts.map(|(start, hash)| {
                (buffer.name.as_str(), contents.offset + start, HASH_PIECE_BYTES.min(buffer.bytes - start), hash)
            }));
        }
    }
    let bar = progress_bar("Checking weights", "{bytes}/{total_bytes}, {bytes_per_sec}");
    bar.set_length(pieces.iter().map(|piece| piece.2).sum());
    let problem = |&(name, offset, bytes, hash): &(&str, u64, u64, &Hash)| {
        let (mut hasher, mut block) = (blake3::Hasher::new(), vec![0; bytes.min(1 << 20) as usize]);
        for start in (0..bytes).step_by(1 << 20) {
            let block = &mut block[..(bytes - start).min(1 << 20) as usize];
            if let Err(error) = strata_system::read_at(file, block, offset + start) {
                return Some(format!("cannot be read at byte {}: {error}", offset + start));
            }
            hasher.update(block);
        }
        bar.inc(bytes);
        (hasher.finalize() != *hash).then(|| {
            format!("it is damaged or is another file: {name} does not match its hash at byte {offset}; {REMEDY}")
        })
    };
    pieces.par_iter().find_map_first(problem).map_or(Ok(()), Err)
}
