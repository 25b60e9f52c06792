//! How long work takes on a GPU or a CPU. The constants are fitted to runs in `measured.rs`, unless they say otherwise.

use super::hardware::{Gpu, Host};
use super::work::{Experts, Instruction, Kernel, Run};
use strata_plan::{Cpu, Os};

/// For a launch to start and end. What one adds without programmatic dependent launch was measured on its own.
const LAUNCH_SECONDS: f64 = 2.3e-6;
const PLAIN_LAUNCH_SECONDS: f64 = 1.5e-6;
/// Measured, on a kernel that does nothing but read.
const BANDWIDTH_SHARE: f64 = 0.9;
/// Assumed, since no run has been bound by its tensor cores.
const TENSOR_SHARE: f64 = 0.75;
/// A GeForce's tensor rate in int8, over that in f16 with f32 sums.
const INT8_SPEEDUP: f64 = 4.0;

/// What one multiprocessor does in a second, if neither the memory nor the tensor cores hold it up.
const MULTIPROCESSOR_BYTES: f64 = 1.2e11;
const GEMV_FLOPS: f64 = 1.17e11;
const GEMM_FLOPS: f64 = 2.7e12;
const WGMMA_FLOPS: f64 = 4.3e12;
const INT8_GEMM_FLOPS: f64 = 1.9e12;
const ATTENTION_FLOPS: f64 = 5.5e11;

/// What one core with AVX-512 does in a second: bytes of weights for one token, and operations for a chunk.
const CORE_BYTES: f64 = 8.4e9;
const CORE_CODEBOOK_BYTES: f64 = 3.4e9;
const CORE_GEMM_FLOPS: f64 = 1.06e11;
const CORE_ATTENTION_FLOPS: f64 = 4.4e10;
/// A CPU plan's threads meet after every operation, which leaves this share of their speed.
const CPU_PLAN_SHARE: f64 = 0.7;

/// For a layer to ask the host about its experts.
const SERVING_SECONDS: f64 = 3e-6;
/// What a layer with misses takes besides their bytes, since the CPU and the link start late and take whole experts.
const MISSING_SECONDS: f64 = 10e-6;
/// Of the experts that a chunk lacks, the CPU computes the least used. This share crosses the link.
const STREAMED_SHARE: f64 = 0.85;
/// Assumed: a common NVMe drive, read in pieces the size of an expert.
pub const DISK_BYTES_PER_SECOND: f64 = 2e9;

impl Gpu {
    pub(super) fn decode_seconds(&self, run: &Run) -> f64 {
        let kernel = |kernel: &Kernel| self.kernel_seconds(kernel, GEMV_FLOPS);
        run.kernels.iter().map(kernel).sum::<f64>() + self.attention_seconds(run)
    }

    pub(super) fn prefill_seconds(&self, run: &Run) -> f64 {
        let in_f16 = (TENSOR_SHARE * self.tensor_rate).min(GEMM_FLOPS);
        let in_int8 = (TENSOR_SHARE * INT8_SPEEDUP * self.tensor_rate).min(INT8_GEMM_FLOPS);
        let kernel = |kernel: &Kernel| match kernel.instruction {
            Instruction::F16 => self.kernel_seconds(kernel, in_f16),
            Instruction::Int8 => self.kernel_seconds(kernel, in_int8),
            Instruction::Wgmma => self.kernel_seconds(kernel, WGMMA_FLOPS),
        };
        run.kernels.iter().map(kernel).sum::<f64>() + self.attention_seconds(run)
    }

    fn kernel_seconds(&self, kernel: &Kernel, flops_per_second: f64) -> f64 {
        let on_one = kernel.bytes / MULTIPROCESSOR_BYTES + kernel.flops / flops_per_second;
        let start = LAUNCH_SECONDS + if kernel.dependent { 0.0 } else { PLAIN_LAUNCH_SECONDS };
        start + self.reading_seconds(kernel.bytes).max(on_one / self.multiprocessors)
    }

    pub(super) fn reading_seconds(&self, bytes: f64) -> f64 {
        bytes / (BANDWIDTH_SHARE * self.bandwidth)
    }

    fn attention_seconds(&self, run: &Run) -> f64 {
        let rate = (TENSOR_SHARE * self.tensor_rate).min(ATTENTION_FLOPS);
        run.attention_flops / (rate * self.multiprocessors) + run.link_bytes / self.link
    }
}

/// For a chunk whose GPU computes while its experts arrive. Neither side always keeps the other busy.
pub(super) fn overlapped(computing: f64, streaming: f64) -> f64 {
    (computing.powi(4) + streaming.powi(4)).powf(0.25)
}

impl Host {
    pub(super) fn decode_seconds(&self, run: &Run) -> f64 {
        run.on_cpu.iter().map(|kernel| kernel.bytes / (CPU_PLAN_SHARE * self.weight_rate(kernel.codebook_share))).sum()
    }

    pub(super) fn prefill_seconds(&self, run: &Run) -> f64 {
        let kernel =
            |kernel: &Kernel| (kernel.flops / (CORE_GEMM_FLOPS * self.power())).max(kernel.bytes / self.bandwidth);
        run.on_cpu.iter().map(kernel).sum::<f64>() + run.cpu_attention_flops / (CORE_ATTENTION_FLOPS * self.power())
    }

    /// For one token's experts in one layer, of which the share `missing` is on no GPU. The GPU spends `computing`
    /// seconds on the layer.
    pub(super) fn miss_seconds(&self, experts: &Experts, missing: f64, gpu: &Gpu, computing: f64) -> f64 {
        let pulling = experts.pinned * gpu.link;
        let (bytes, in_time) = (missing * experts.used * experts.bytes_each, computing * pulling);
        // Misses come unevenly and some are not foreseen, so a prefetch never hides all of them, nor fills the link.
        let prefetched = bytes * in_time / (bytes + in_time).max(1.0);
        let rate = (self.weight_rate(experts.codebook_share) + pulling).min(self.bandwidth);
        let has_misses = 1.0 - (1.0 - missing).powf(experts.used);
        SERVING_SECONDS + has_misses * MISSING_SECONDS + (bytes - prefetched) / rate
    }

    /// For bytes that a chunk brings to a GPU. Those that are not pinned cross the RAM three times.
    pub(super) fn streaming_seconds(&self, bytes: f64, pinned: f64, gpu: &Gpu) -> f64 {
        let rate = |passes: f64| gpu.link.min(self.bandwidth / passes);
        STREAMED_SHARE * bytes * (pinned / rate(1.0) + (1.0 - pinned) / rate(3.0))
    }

    /// Assumed: for the host to start work on another GPU and learn that it has ended.
    pub(super) fn crossing_seconds(&self) -> f64 {
        if self.os == Os::Windows { 120e-6 } else { 50e-6 }
    }

    /// The bytes of weights that one token is multiplied by in a second.
    fn weight_rate(&self, codebook_share: f64) -> f64 {
        (self.power() / (codebook_share / CORE_CODEBOOK_BYTES + (1.0 - codebook_share) / CORE_BYTES))
            .min(self.bandwidth)
    }

    /// In cores with AVX-512. Of the others, only AVX2 has been measured.
    fn power(&self) -> f64 {
        f64::from(self.cores)
            * match self.cpu {
                Cpu::X86_64V4 => 1.0,
                Cpu::X86_64V3 | Cpu::Aarch64 => 0.85,
                Cpu::X86_64 => 0.2,
            }
    }
}
