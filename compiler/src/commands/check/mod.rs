//! `stratac check`: the verifier, the weight files, and the plan against a machine, field by field.

mod comparison;
mod files;

use super::Verdict;
use crate::ledger::Ledger;
use crate::options::Machine;
use crate::{Error, Result, cli, machine, output};
use comparison::{Field, compare};
use strata_command::paths::expand_home;
use strata_command::units::grouped;
use strata_command::{Table, console, plan_file};

pub fn run(arguments: &cli::Check) -> Result<Verdict> {
    let path = expand_home(&arguments.plan);
    let plan = plan_file::read(&path)?;
    let warnings = files::check(&plan, &path, arguments.deep)?;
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
        warnings.iter().for_each(|warning| console::log(&format!("warning: {warning}")));
        let weights = if arguments.deep { "Every weight matches its hash." } else { "--deep also reads the weights." };
        let (name, context, target) = (&plan.model.name, grouped(plan.model.context), machine::describe(&plan.target));
        let mut text = format!("{} is sound: {name}, {context} tokens, for {target}.\n{weights}\n", path.display());
        if !fields.is_empty() {
            let mut table = Table::new("lrrl", ["", "the plan needs", "the machine has", ""]);
            for Field { field, plan, machine, ok } in &fields {
                table.row([field.clone(), plan.clone(), machine.clone(), if *ok { "ok" } else { "WRONG" }.into()]);
            }
            text += &format!("\n{table}\n{}", if wrong.is_empty() { "It would run there." } else { "" });
        }
        console::print(&text)?;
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
