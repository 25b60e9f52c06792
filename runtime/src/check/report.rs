//! Comparisons, and the machine that they were made on, in words.

use super::coding::Coding;
use super::{Comparison, Output};
use crate::executor::{Executor, describe_operation, describe_run};
use crate::host::CpuOptions;
use strata_plan::Plan;

/// Whole lines.
pub fn comparison(plan: &Plan, comparison: &Comparison) -> String {
    let Comparison { run, operation, steps, kernels, outputs, .. } = comparison;
    let operation = describe_operation(&plan.programs[run.program()].operations[*operation]);
    let mut lines =
        vec![format!("{operation}, steps {} to {} of {}", steps.start, steps.end - 1, describe_run(plan, run))];
    lines.extend(kernels.iter().map(|&index| format!("  kernel {}", plan.kernels[index as usize])));
    lines.extend(outputs.iter().map(|each| output(plan, each)));
    lines.join("\n") + "\n"
}

fn output(plan: &Plan, Output { buffer, coding, first_row, deviation, not_finite, .. }: &Output) -> String {
    let (name, rows, width) = (&plan.buffers[buffer.index()].name, deviation.rows, deviation.width);
    let heading = format!("  buffer `{name}` ({coding:?}, {rows} x {width})");
    let Some(failure) = &deviation.failure else {
        return match not_finite {
            Some(index) => format!("{heading}: element {index} is not finite, in the reference too"),
            None => format!("{heading}: agrees, error {:.1e}", deviation.error),
        };
    };
    let values = |values: &[f64]| {
        let show = |&value: &f64| {
            if value.fract() == 0.0 && value.abs() < 1e10 { format!("{value:>12}") } else { format!("{value:>12.4e}") }
        };
        values.iter().map(show).collect::<String>()
    };
    format!(
        "{heading}: DIFFERS, error {:.1e}{}, in {} values of {} rows\n    first at row {}, column {}\n    found   {}\n    expected{}",
        deviation.error,
        if *coding == Coding::Sum { " of the update" } else { "" },
        failure.bad_values,
        failure.bad_rows,
        first_row + failure.row,
        failure.column,
        values(&failure.found),
        values(&failure.expected)
    )
}

pub fn setting(executor: &Executor, options: CpuOptions) -> String {
    let (model, target, gpus) = (&executor.plan.model, &executor.plan.target, &executor.gpus);
    let mut lines = vec![
        format!("strata-run {}", *strata_command::VERSION),
        format!("model    {}, context {}, {} kernels", model.name, model.context, executor.plan.kernels.len()),
        format!("built    {}", target.build_command),
        format!("options  precision {:?}, {}", target.precision, if target.checked { "checked" } else { "unchecked" }),
        format!(
            "host     {} {}, {} threads, {}",
            std::env::consts::OS,
            std::env::consts::ARCH,
            options.threads,
            options.instructions
        ),
    ];
    if let Some((major, minor)) = target.nvrtc.filter(|_| !gpus.cards.is_empty()) {
        let driver = crate::driver::release(gpus.driver_version);
        lines.push(format!("CUDA     driver for {driver}, NVRTC {major}.{minor}"));
    }
    for (device, card) in target.devices.iter().zip(&gpus.cards) {
        lines.push(format!("device   {} (sm_{}) on {card}", device.name, device.arch));
    }
    lines.join("\n")
}
