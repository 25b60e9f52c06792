//! The largest value of each tensor in a self-test, which shows how close a model comes to the end of f16's range.

use super::Comparison;
use super::coding::Coding;
use std::collections::BTreeMap;
use strata_command::Table;
use strata_plan::Plan;

/// By the operation's name and the tensor's, both without their layer.
#[derive(Default)]
pub struct Ranges(BTreeMap<(String, String), Largest>);

struct Largest {
    magnitude: f64,
    layer: Option<u32>,
    is_f16: bool,
}

impl Ranges {
    pub fn note(&mut self, plan: &Plan, comparison: &Comparison) {
        let operation = &plan.programs[comparison.run.program()].operations[comparison.operation];
        let prefix = operation.layer.map_or_else(String::new, |layer| format!("blk.{layer}."));
        let outputs = comparison.outputs.iter().filter(|output| output.coding != Coding::Choices).map(|output| {
            let is_f16 = matches!(output.coding, Coding::F16 | Coding::Int8Rows { .. } | Coding::Q4Rows { .. });
            (plan.buffers[output.buffer.index()].name.trim_start_matches(&prefix), output.largest, is_f16)
        });
        let hidden = ["expert hidden", "dense hidden"].into_iter().zip(comparison.largest_hidden);
        for (name, magnitude, is_f16) in
            outputs.chain(hidden.filter_map(|(name, largest)| Some((name, largest?.into(), true))))
        {
            let key = (operation.name.clone(), name.to_owned());
            if self.0.get(&key).is_none_or(|known| magnitude > known.magnitude) {
                self.0.insert(key, Largest { magnitude, layer: operation.layer, is_f16 });
            }
        }
    }
}

impl std::fmt::Display for Ranges {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut table = Table::new("llrrr", ["operation", "tensor", "largest value", "in layer", "f16 margin"]);
        for ((operation, tensor), &Largest { magnitude, layer, is_f16 }) in &self.0 {
            let margin = match half::f16::MAX.to_f64() / magnitude {
                margin if !is_f16 || margin.is_infinite() => String::new(),
                ..1.01 => "saturated".into(),
                margin => format!("{margin:.1}"),
            };
            let layer = layer.map_or_else(String::new, |layer| layer.to_string());
            table.row([operation.clone(), tensor.clone(), format!("{magnitude:.3}"), layer, margin]);
        }
        write!(out, "{table}")
    }
}
