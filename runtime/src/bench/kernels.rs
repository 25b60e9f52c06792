//! A profile's step times, summed by kernel and set against the card's ceilings.

use super::rounded;
use crate::executor::Run;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use strata_command::Table;
use strata_plan::{Action, Device, Plan, Resources};

/// All in microseconds.
pub struct StepTimes {
    /// A normal run, as the host sees it.
    pub whole: f64,
    /// All GPU steps as one graph, on the GPU's clock.
    pub graph: Option<f64>,
    pub alone: Vec<f64>,
    /// For the steps that were sampled.
    pub marginal: Vec<Option<f64>>,
}

#[derive(Serialize)]
pub struct Profile {
    depth: u32,
    program: String,
    tokens: u32,
    run_us: f64,
    graph_us: Option<f64>,
    steps_us: f64,
    marginal_us: Option<f64>,
    kernels: Vec<Row>,
    variants: Vec<Row>,
}

/// Rates are by the marginal time where there is one.
#[derive(Serialize)]
struct Row {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    variant: Option<String>,
    calls: usize,
    us_each: f64,
    us_total: f64,
    marginal_us_each: Option<f64>,
    marginal_us_total: Option<f64>,
    gb_per_s: Option<f64>,
    tflop_per_s: Option<f64>,
    /// The larger of the shares of memory bandwidth and of arithmetic.
    ceiling_share: Option<f64>,
    /// The most for a thread, in any of its kernels. Spills go to local memory.
    registers: u32,
    local_bytes: u32,
    /// Of the machine code and grids, so that the profiles of two plans show which kernels differ.
    launch_hash: String,
}

#[derive(Clone, Default)]
struct Sample {
    name: String,
    variant: String,
    alone: f64,
    marginal: Option<f64>,
    bytes: f64,
    flops: f64,
    resources: Resources,
    launch_hash: u64,
}

/// Dense f16 products with f32 sums. Plans do not record it, so it is a typical figure for a multiprocessor.
fn peak_teraflops(device: &Device) -> f64 {
    let each = match device.cubin_arch {
        70 => 1.55,
        75 => 0.8,
        80 => 2.9,
        86 => 0.87,
        90 => 6.06,
        _ => 1.3,
    };
    each * f64::from(device.multiprocessors)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Profile {
    pub fn new(plan: &Plan, depth: u32, run: &Run, times: &StepTimes) -> Self {
        let (program, control) = (&plan.programs[run.program()], run.control());
        let images: Vec<_> = plan.kernels.iter().map(|kernel| hash(&kernel.image)).collect();
        let samples = program.steps.iter().enumerate().map(|(index, step)| {
            let timed = Sample { alone: times.alone[index], marginal: times.marginal[index], ..Sample::default() };
            match (&step.action, step.operation) {
                (Action::Launch(launch), _) => Sample {
                    name: plan.kernels[launch.kernel as usize].name.clone(),
                    variant: plan.kernels[launch.kernel as usize].variant.clone(),
                    bytes: launch.traffic.at(control.start, control.tokens) as f64,
                    flops: launch.flops_per_token as f64 * f64::from(control.tokens),
                    resources: plan.kernels[launch.kernel as usize].resources,
                    launch_hash: hash((
                        images[launch.kernel as usize],
                        launch.grid.map(|count| count.at(control.tokens)),
                    )),
                    ..timed
                },
                (Action::Host, Some(operation)) => {
                    Sample { name: format!("{} (CPU)", program.operations[operation as usize].name), ..timed }
                }
                (Action::Copy, _) => Sample { name: "(copy)".into(), ..timed },
                _ => Sample { name: "(hand-off)".into(), ..timed },
            }
        });
        let samples = with_estimates(samples.collect());
        let device = plan.target.devices.first();
        Self {
            depth,
            program: program.kind.name().into(),
            tokens: control.tokens,
            run_us: rounded(times.whole, 1),
            graph_us: times.graph.map(|time| rounded(time, 1)),
            steps_us: rounded(times.alone.iter().sum(), 1),
            marginal_us: times.graph.map(|_| rounded(samples.iter().filter_map(|sample| sample.marginal).sum(), 1)),
            kernels: rows(&samples, false, device),
            variants: rows(&samples, true, device),
        }
    }
}

/// Gives a step that was not sampled the mean marginal cost of its variant. Failing that, it is taken to gain as much
/// from overlap as others of its name do.
fn with_estimates(samples: Vec<Sample>) -> Vec<Sample> {
    let mean = |figure: &dyn Fn(&Sample) -> Option<f64>| {
        let figures: Vec<_> = samples.iter().filter_map(figure).collect();
        (!figures.is_empty()).then(|| figures.iter().sum::<f64>() / figures.len() as f64)
    };
    let estimate = |sample: &Sample| {
        let namesake = |other: &Sample| other.marginal.filter(|_| other.name == sample.name);
        let twins = || mean(&|other| namesake(other).filter(|_| other.variant == sample.variant));
        let namesakes = || mean(&|other| Some(sample.alone + namesake(other)? - other.alone));
        Sample { marginal: sample.marginal.or_else(twins).or_else(namesakes), ..sample.clone() }
    };
    samples.iter().map(estimate).collect()
}

/// The costliest first.
fn rows(samples: &[Sample], by_variant: bool, device: Option<&Device>) -> Vec<Row> {
    let mut groups: BTreeMap<_, Vec<&Sample>> = BTreeMap::new();
    for sample in samples {
        groups.entry((&sample.name, by_variant.then_some(&sample.variant))).or_default().push(sample);
    }
    let row = |((name, variant), group): ((&String, Option<&String>), Vec<&Sample>)| {
        let sum = |figure: fn(&Sample) -> f64| group.iter().map(|&sample| figure(sample)).sum::<f64>();
        let (calls, alone) = (group.len(), sum(|sample| sample.alone));
        let marginal: Option<f64> = group.iter().map(|sample| sample.marginal).sum();
        let time = marginal.unwrap_or(alone);
        let rate = |amount: f64| (amount > 0.0 && time > 0.0).then_some(amount / time);
        let (gigabytes, teraflops) = (rate(sum(|s| s.bytes) / 1e3), rate(sum(|s| s.flops) / 1e6));
        let share = device.filter(|_| gigabytes.or(teraflops).is_some()).map(|device| {
            let memory = gigabytes.unwrap_or(0.0) / f64::from(device.gigabytes_per_second);
            memory.max(teraflops.unwrap_or(0.0) / peak_teraflops(device))
        });
        Row {
            name: name.clone(),
            variant: variant.cloned(),
            calls,
            us_each: rounded(alone / calls as f64, 2),
            us_total: rounded(alone, 1),
            marginal_us_each: marginal.map(|time| rounded(time / calls as f64, 2)),
            marginal_us_total: marginal.map(|time| rounded(time, 1)),
            gb_per_s: gigabytes.map(f64::round),
            tflop_per_s: teraflops.map(|rate| rounded(rate, 1)),
            ceiling_share: share.map(|share| rounded(share, 3)),
            registers: group.iter().map(|sample| sample.resources.registers).max().unwrap_or(0),
            local_bytes: group.iter().map(|sample| sample.resources.local_bytes).max().unwrap_or(0),
            launch_hash: format!("{:016x}", hash(group.iter().map(|sample| sample.launch_hash).collect::<Vec<_>>())),
        }
    };
    let mut rows: Vec<_> = groups.into_iter().map(row).collect();
    let cost = |row: &Row| row.marginal_us_total.unwrap_or(row.us_total);
    rows.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
    rows
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { depth, program, tokens, run_us, steps_us, .. } = self;
        write!(out, "\ndepth {depth}, {program} of {tokens}: {run_us} us a run, {steps_us} us step by step")?;
        if let Some((graph, marginal)) = self.graph_us.zip(self.marginal_us) {
            write!(out, ", {graph} us as one graph, {marginal} us by marginal costs")?;
        }
        let heading =
            ["kernel", "calls", "us each", "us total", "marginal", "in graph", "GB/s", "TFLOP/s", "% ceiling"];
        let mut table = Table::new("lrrrrrrrr", heading);
        for row in &self.kernels {
            let times = [
                (Some(row.us_each), 2),
                (Some(row.us_total), 1),
                (row.marginal_us_each, 2),
                (row.marginal_us_total, 1),
            ];
            let rates = [(row.gb_per_s, 0), (row.tflop_per_s, 1), (row.ceiling_share.map(|share| 100.0 * share), 0)];
            let cell =
                |(figure, decimals): (Option<f64>, usize)| figure.map_or("-".into(), |x| format!("{x:.decimals$}"));
            table.row(
                [row.name.clone(), row.calls.to_string()].into_iter().chain(times.into_iter().chain(rates).map(cell)),
            );
        }
        write!(out, "\n{table}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unsampled_steps_borrow_from_their_variant_and_then_their_name() {
        let sample = |name: &str, variant: &str, alone, marginal| Sample {
            name: name.into(),
            variant: variant.into(),
            alone,
            marginal,
            bytes: 3e6,
            flops: 0.0,
            ..Sample::default()
        };
        let samples = with_estimates(vec![
            sample("product", "a", 5.0, Some(2.0)),
            sample("product", "a", 5.0, Some(4.0)),
            sample("product", "a", 9.0, None),
            sample("product", "b", 8.0, None),
            sample("gather", "", 1.0, None),
        ]);
        let marginals: Vec<_> = samples.iter().map(|sample| sample.marginal).collect();
        assert_eq!(marginals, [Some(2.0), Some(4.0), Some(3.0), Some(6.0), None]);
        let by_name = rows(&samples, false, None);
        assert_eq!((by_name[0].calls, by_name[0].us_total, by_name[0].marginal_us_total), (4, 27.0, Some(15.0)));
        assert_eq!((by_name[0].gb_per_s, by_name[1].gb_per_s), (Some(800.0), Some(3000.0)));
        assert_eq!(rows(&samples, true, None).len(), 3);
    }
}
