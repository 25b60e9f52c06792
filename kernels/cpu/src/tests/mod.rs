//! The operations against their definitions, written out plainly, at sizes that fit no register evenly.
//! Whole models are compared with their references in the `tests` crate.

mod attention;
mod matmul;
mod sequences;
mod weights;

use super::*;
use bytemuck::Pod;
use half::f16;
use strata_plan::op::{Matrix, Shape, WeightLayout};
use strata_plan::{RowLimits, Segment, WeightType};
use strata_quant::layout::{factor_offset, matrix_bytes};
use strata_quant::{decode_gguf, repack};

/// Buffers, and a source of random values to fill them with.
#[derive(Clone)]
struct Bench {
    buffers: Vec<(Vec<Line>, usize)>,
    random: fastrand::Rng,
}

impl Default for Bench {
    fn default() -> Self {
        Self { buffers: Vec::new(), random: fastrand::Rng::with_seed(1) }
    }
}

/// A matrix's rows.
type Rows = Vec<Vec<f32>>;

impl Bench {
    fn word(&mut self) -> u32 {
        self.random.u32(..)
    }

    /// Between -1 and 1, and exact in f16.
    fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| f16::from_f32(self.word() as i32 as f32 / 2f32.powi(31)).to_f32()).collect()
    }

    fn add<T: Pod>(&mut self, values: &[T]) -> BufferId {
        self.buffers.push((vec![Line::ZERO; size_of_val(values).div_ceil(64)], size_of_val(values)));
        let id = BufferId(self.buffers.len() as u32 - 1);
        self.set(id, values);
        id
    }

    fn zeros(&mut self, words: usize) -> BufferId {
        self.add(&vec![0u32; words])
    }

    fn random(&mut self, count: usize) -> BufferId {
        let values = self.values(count);
        self.add(&values)
    }

    fn add_halves(&mut self, values: &[f32]) -> BufferId {
        self.add(&values.iter().copied().map(f16::from_f32).collect::<Vec<_>>())
    }

    fn set<T: Pod>(&mut self, id: BufferId, values: &[T]) {
        bytemuck::cast_slice_mut(&mut self.buffers[id.index()].0)[..values.len()].copy_from_slice(values);
    }

    fn get<T: Pod>(&self, id: BufferId) -> &[T] {
        let (lines, bytes) = &self.buffers[id.index()];
        bytemuck::cast_slice(&bytemuck::cast_slice::<Line, u8>(lines)[..*bytes])
    }

    fn halves(&self, id: BufferId) -> Vec<f32> {
        self.get::<f16>(id).iter().map(|half| half.to_f32()).collect()
    }

    /// Random blocks, kept if their values are of a moderate size, with a factor that makes products about 1.
    fn weights(&mut self, format: WeightType, rows: u32, columns: u32) -> (Shape, Vec<u8>, Rows) {
        let (shape, (length, bytes)) =
            (Shape { format, rows, columns, scaled: true, layout: WeightLayout::Tiled }, format.block());
        let (mut blocks, mut values) = (Vec::new(), Vec::new());
        while values.len() < (rows * columns) as usize {
            let block: Vec<u8> = (0..bytes).map(|_| self.word() as u8).collect();
            let mut decoded = vec![0.0; length as usize];
            decode_gguf(format, &block, &mut decoded);
            if decoded.iter().all(|value| value.abs() < 16.0) && decoded.iter().any(|value| value.abs() > 1.0) {
                blocks.extend(block);
                values.extend(decoded);
            }
        }
        let factor = (rows as f32 / dot(&values, &values)).sqrt();
        let mut matrix = vec![0; matrix_bytes(shape) as usize];
        repack(format, columns, &blocks, &mut matrix);
        matrix[factor_offset(shape) as usize..][..4].copy_from_slice(&factor.to_le_bytes());
        (shape, matrix, values.chunks(columns as usize).map(|row| scaled(row, factor)).collect())
    }

    fn matrix(&mut self, format: WeightType, rows: u32, columns: u32) -> (Matrix, Rows) {
        let (shape, bytes, rows) = self.weights(format, rows, columns);
        (Matrix { buffer: self.add(&bytes), shape }, rows)
    }

    fn run(&mut self, cpu: &mut Cpu, op: &Op, position: usize, tokens: usize, chunk: bool) -> Result<(), Fault> {
        let limits = RowLimits { sequences: 1, context: u32::MAX, pool: u32::MAX, alignment: 1 };
        let table = RowTable::new(&[Segment::alone(position as u32, &vec![0; tokens])], limits);
        let table = table.map_err(Fault::Invalid)?.gathering(1, 2);
        let mut accesses = strata_quant::accesses(op, 1);
        for access in &mut accesses {
            let held = self.buffers[access.buffer.index()].1 as u64;
            access.extent = strata_plan::Extent::fixed(access.extent.at(position as u32, tokens as u32).min(held));
        }
        let address = |access: &strata_plan::Access| self.buffers[access.buffer.index()].0.as_mut_ptr().cast();
        let addresses: Vec<_> = accesses.iter().map(address).collect();
        // Nothing may depend on what the workspace held.
        cpu.workspace.fill(Line([f32::NAN; 16]));
        // SAFETY: every access has been cut down to its buffer, and the buffers are borrowed for the run.
        cpu.run(op, &table, chunk, &unsafe { Memory::new(&accesses, &addresses) })
    }
}

/// One for each instruction set that this machine has.
fn cpus(op: &Op, capacity: usize, context: usize, precision: Precision) -> impl Iterator<Item = Cpu> + use<> {
    let workspace = workspace_bytes(op, capacity as u32, context as u32);
    let sets = InstructionSet::ALL.into_iter().filter(|set| set.is_available());
    sets.map(move |set| Cpu::new(3, set, precision, workspace).unwrap())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn scaled(values: &[f32], factor: f32) -> Vec<f32> {
    values.iter().map(|value| value * factor).collect()
}

fn product(matrix: &Rows, input: &[f32]) -> Vec<f32> {
    matrix.iter().map(|row| dot(row, input)).collect()
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn rms(values: &[f32], norm_weight: &[f32]) -> Vec<f32> {
    let root = (dot(values, values) / values.len() as f32 + 1e-6).sqrt();
    values.iter().zip(norm_weight).map(|(value, norm_weight)| value * norm_weight / root).collect()
}

/// The indices of the `count` largest values, the lower first among equals.
fn largest(values: &[f32], count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].partial_cmp(&values[a]).unwrap());
    order.truncate(count);
    order
}

/// The error's length is at most `tolerance` times that of what is expected.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, cpu: &Cpu, case: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len());
    let errors: Vec<f32> = found.iter().zip(expected).map(|(found, expected)| found - expected).collect();
    let (error, Arithmetic { set, precision, .. }) =
        ((dot(&errors, &errors) / dot(expected, expected)).sqrt(), cpu.arithmetic);
    assert!(error <= tolerance, "{case:?}, {set:?}, {precision:?}: off by {error}");
}

#[test]
fn exp_is_accurate() {
    for x in (-6400..8800).map(|hundredths| hundredths as f32 / 100.0) {
        assert!((f64::from(vector::exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.4e-7, "{x}");
    }
    assert!(vector::exp(f32::NEG_INFINITY) == 0.0 && vector::exp(f32::NAN).is_nan());
}

#[test]
fn the_pool_runs_every_task_once_and_survives_a_panic() {
    let (mut pool, mut counts) = (Pool::new(4).unwrap(), [0u32; 100]);
    for pass in 0..300 {
        pool.for_each(parts::runs(&mut counts, 1 + pass % 60), |_, run| run.iter_mut().for_each(|count| *count += 1));
        if pass % 100 == 0 {
            std::thread::sleep(std::time::Duration::from_millis(5));
            let failing = || pool.for_each(parts::runs(&mut counts, 1), |task, _| assert!(task.index != 50));
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(failing)).is_err());
        }
    }
    assert_eq!(counts, [300; 100]);
}

#[test]
fn the_caller_polls_while_tasks_run_and_a_panic_there_waits_for_them() {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    for threads in [1, 4] {
        let (mut pool, mut counts, polled) = (Pool::new(threads).unwrap(), [0u32; 8], AtomicBool::new(false));
        pool.for_each_polling(parts::runs(&mut counts, 1), &mut || polled.store(true, Relaxed), |_, run| {
            while !polled.load(Relaxed) {
                std::thread::yield_now();
            }
            run[0] += 1;
        });
        let failing = || pool.for_each_polling(parts::runs(&mut counts, 1), &mut || panic!(), |_, run| run[0] += 1);
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(failing)).is_err());
        // Alone, the caller has nobody to wait for.
        assert_eq!(counts, [if threads == 1 { 1 } else { 2 }; 8]);
    }
}
