//! Each launch's configuration, from the `table`, the shapes, and the GPU's multiprocessors and shared memory.

mod overrides;
mod table;

pub use overrides::Overrides;
pub use table::{ENTRIES, Table};

use super::Pass;
use super::gemm::{Format, INT8_STEP_BYTES, TRANSPOSE_BYTES};
use super::kernel::{REGISTER_FILE, staged_codebook_bytes};
use strata_plan::op::Shape;
use strata_plan::{Precision, WeightType};
use strata_quant::layout::{Layout, tiles};

/// Unless they are plain f16, a block must hold all 128 outputs of a step.
const SWIGLU_WARPS: u32 = 8;
/// For three stages of 128 tokens, and the codebooks.
const WGMMA_SHARED_BYTES: u32 = 128 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub table: Table,
    pub mma_depth: u32,
    pub async_copy: bool,
    pub dependent_launch: bool,
    pub multiprocessors: u32,
    pub threads_per_multiprocessor: u32,
    allows_int8: bool,
    allows_wgmma: bool,
    shared_bytes: u32,
}

/// A decode step's split-K GEMV: how many warps divide a tile's columns, and what each may hold.
#[derive(Clone, Copy, Debug)]
pub struct GemvConfig {
    pub warps: u32,
    /// That a block takes, one after another.
    pub tiles: u32,
    pub registers: u32,
    /// Of those, the registers for weights that are on their way, for each matrix.
    pub weight_registers: u32,
}

/// A prefill GEMM: each warp takes two tiles of weights against all of the block's tokens.
#[derive(Clone, Copy, Debug)]
pub struct GemmConfig {
    pub warps: u32,
    pub tokens: u32,
    pub stages: u32,
    pub registers: u32,
    /// It has a stage and the registers to spare for what `prefill/gemm.cuh` calls `WAITS_MIDWAY`.
    pub can_wait_midway: bool,
    pub format: Format,
    /// At the end, its stages hold the block's results as padded rows of f16.
    pub scatters: bool,
}

impl GemmConfig {
    pub fn stage_bytes(self) -> u32 {
        let step_bytes = if self.format == Format::Int8 { INT8_STEP_BYTES } else { 256 };
        self.tokens * (self.stages * step_bytes).max(if self.scatters { 64 * self.warps + 16 } else { 0 })
    }
}

/// FlashAttention: each warp takes `row_tiles` tiles of 16 query rows.
#[derive(Clone, Copy, Debug)]
pub struct FlashConfig {
    pub warps: u32,
    pub row_tiles: u32,
}

impl FlashConfig {
    pub fn rows(self) -> u32 {
        16 * self.row_tiles * self.warps
    }
}

impl Table {
    pub fn flash(&self, head_width: u32) -> FlashConfig {
        match head_width {
            ..=96 => FlashConfig { warps: self.narrow_flash_warps, row_tiles: self.narrow_flash_row_tiles },
            _ => FlashConfig { warps: self.flash_warps, row_tiles: self.flash_row_tiles },
        }
    }
}

impl Tuning {
    pub fn of(pass: &Pass) -> Self {
        let device = pass.device;
        let (mma_depth, threads_per_multiprocessor) = match device.arch {
            ..75 => (0, 2048),
            75..80 => (8, 1024),
            80 | 90..120 => (16, 2048),
            _ => (16, 1536),
        };
        Self {
            table: pass.tuning.apply(Table::for_device(device)),
            mma_depth,
            async_copy: device.arch >= 80,
            dependent_launch: device.arch >= 90,
            multiprocessors: device.multiprocessors,
            threads_per_multiprocessor,
            allows_int8: pass.prefill && pass.precision == Precision::Fast && mma_depth > 0,
            allows_wgmma: pass.prefill
                && (device.arch, device.cubin_arch) == (90, 90)
                && device.shared_bytes_per_block >= WGMMA_SHARED_BYTES,
            shared_bytes: device.shared_bytes_per_block,
        }
    }

    /// For a launch of `tiles` tiles in all, whose warps each hold `held` of the `shapes` in registers at once.
    pub fn gemv(&self, shapes: &[Shape], held: u32, tiles: u32, tokens: u32) -> GemvConfig {
        let steps = shapes.iter().map(|shape| shape.columns.div_ceil(128)).max().unwrap_or(1);
        let widest = shapes.iter().map(|shape| fragment_registers(shape.format)).max().unwrap_or(0);
        let table = &self.table;
        let most = match () {
            _ if widest > 32 => table.gemv_f32_warps,
            _ if tiles <= self.multiprocessors => table.gemv_few_tiles_warps,
            _ if steps > table.gemv_long_steps => table.gemv_long_warps,
            _ => table.gemv_warps,
        };
        let own_steps = steps.div_ceil(most);
        let weight_registers = if held > 1 { table.experts_up_weight_registers } else { table.gemv_weight_registers };
        // Above 8 tokens, they are loaded step by step.
        let activations = if tokens > 8 { 32 } else { 16 * (own_steps * tokens).div_ceil(8) };
        let sums = if self.sums_by_quarters() { 32 } else { 16 };
        let least = if own_steps > table.gemv_unrolled_steps { table.gemv_unrolled_registers } else { 0 };
        let registers = (held * widest.max(weight_registers) + activations + sums).max(least);
        GemvConfig {
            warps: steps.div_ceil(own_steps),
            tiles: 1,
            registers: registers.next_multiple_of(8),
            weight_registers,
        }
    }

    /// For a matmul that joins the residual.
    pub fn update_gemv(&self, shape: Shape, tokens: u32) -> GemvConfig {
        let (config, steps) = (self.gemv(&[shape], 1, tiles(shape), 1), shape.columns.div_ceil(128));
        let warps = steps.div_ceil(steps.div_ceil(self.table.gemv_staged_warps));
        let has_fewer = tokens == 1 && tiles(shape) > self.multiprocessors && self.staged_bytes(&[shape]) > 0;
        if has_fewer { GemvConfig { warps: config.warps.min(warps), ..config } } else { config }
    }

    /// Gives each block several tiles, since a second wave of blocks would wait for the memory all over again.
    /// `blocks(tiles)` is then their number, and the sums of one tile take `sums_bytes`.
    pub fn with_tiles(&self, config: GemvConfig, sums_bytes: u32, blocks: impl Fn(u32) -> u32) -> GemvConfig {
        let (table, registers) = (&self.table, config.registers.max(self.table.gemv_unrolled_registers));
        let side_by_side = self.blocks_at_once(32 * config.warps, registers);
        let room = ((table.gemv_sums_kib << 10) / sums_bytes).max(1);
        let is_one_wave = |&tiles: &u32| blocks(tiles) <= side_by_side * self.multiprocessors;
        let tiles = (1..=room.min(table.gemv_one_wave_tiles)).find(is_one_wave);
        let tiles = tiles.unwrap_or(room.min(table.gemv_many_waves_tiles));
        // A block alone would leave its multiprocessor idle while it waits for each tile.
        if side_by_side > 1 && blocks(tiles) < blocks(1) { GemvConfig { tiles, registers, ..config } } else { config }
    }

    /// On one multiprocessor.
    pub fn blocks_at_once(&self, threads: u32, registers: u32) -> u32 {
        (REGISTER_FILE / registers).min(self.threads_per_multiprocessor) / threads
    }

    /// The shared memory for a tile of each of `shapes`, or 0 if a block had better hold them in registers.
    /// Only the matmuls that join the residual ask: their few blocks have more bytes each than registers can hold.
    pub fn staged_bytes(&self, shapes: &[Shape]) -> u32 {
        let tile_bytes = |shape: &Shape| Layout::of(shape.format).planes(shape.columns).tile_bytes as u32;
        let bytes = shapes.iter().map(|shape| tile_bytes(shape).next_multiple_of(128)).sum();
        if self.async_copy && bytes <= self.shared_bytes / self.table.gemv_staged_blocks { bytes } else { 0 }
    }

    /// In which the GEMMs with these matrices take their activations. One with few rows has nothing to gain.
    pub fn format(&self, shapes: &[Shape]) -> Format {
        use WeightType::*;
        let suits = |shape: &Shape| !is_float(shape) && !matches!(shape.format, Q2_K | IQ1_S | IQ1_M);
        match self.allows_int8 && self.table.int8_gemms == 1 {
            true if shapes.iter().all(|shape| suits(shape) && shape.rows >= 64) => Format::Int8,
            _ => self.f16_format(shapes),
        }
    }

    /// The same for GEMMs that must not round their activations.
    pub fn f16_format(&self, shapes: &[Shape]) -> Format {
        let suits = |shape: &Shape| shape.columns.is_multiple_of(128) && shape.rows >= 128;
        match self.allows_wgmma && self.has_room_for_large_gemm(shapes) && shapes.iter().all(suits) {
            true => Format::Interleaved,
            false => Format::F16,
        }
    }

    pub fn linear_gemm(&self, format: Format, shape: Shape) -> GemmConfig {
        match format {
            Format::F16 => self.dense_gemm(&[shape], tiles(shape).div_ceil(2)),
            Format::Interleaved => self.warpgroup_gemm(&[shape], self.table.wgmma_warps),
            Format::Int8 => self.int8_gemm(&[shape], self.table.int8_warps),
        }
    }

    pub fn swiglu_gemm(&self, format: Format, shapes: [Shape; 2]) -> GemmConfig {
        match format {
            Format::F16 => self.dense_gemm(&shapes, tiles(shapes[0])),
            Format::Interleaved => self.warpgroup_gemm(&shapes, SWIGLU_WARPS),
            Format::Int8 => self.int8_gemm(&shapes, SWIGLU_WARPS),
        }
    }

    pub fn dense_gemm(&self, shapes: &[Shape], warps_wanted: u32) -> GemmConfig {
        let table = &self.table;
        if self.has_room_for_large_gemm(shapes) && warps_wanted >= table.large_gemm_warps {
            let tokens =
                if shapes.iter().any(is_float) { table.large_gemm_float_tokens } else { table.large_gemm_tokens };
            return self.gemm(shapes, table.large_gemm_warps, tokens, table.large_gemm_registers);
        }
        self.small_gemm(shapes, warps_wanted.clamp(4, table.small_gemm_warps), table.small_gemm_tokens)
    }

    fn warpgroup_gemm(&self, shapes: &[Shape], warps: u32) -> GemmConfig {
        let config = self.gemm(shapes, warps, self.table.wgmma_tokens, 255);
        GemmConfig { stages: config.stages.max(3), format: Format::Interleaved, ..config }
    }

    fn has_room_for_large_gemm(&self, shapes: &[Shape]) -> bool {
        self.shared_bytes > 96 << 10
            && self.mma_depth == 16
            && shapes.iter().all(|shape| shape.format != WeightType::F32)
    }

    /// Fewer tokens and two blocks side by side, so that one works while the other starts or ends.
    fn small_gemm(&self, shapes: &[Shape], warps: u32, tokens: u32) -> GemmConfig {
        let widest = shapes.iter().map(|shape| fragment_registers(shape.format)).max().unwrap_or(0);
        let registers = match widest {
            ..=10 => self.table.narrow_gemm_registers,
            11..=32 => self.table.wide_gemm_registers,
            _ => 255,
        };
        self.gemm(shapes, warps, tokens, registers)
    }

    /// For the gate and up matrices, and for the down matrix. Both take the same batches.
    pub fn expert_gemms(&self, [gate, up, down]: [Shape; 3]) -> [GemmConfig; 2] {
        let table = &self.table;
        let format = self.format(&[gate, up, down]);
        let is_large = staged_codebook_bytes(gate.format) > 0 && self.has_room_for_large_gemm(&[gate, up, down]);
        let [first, second] = match format {
            Format::F16 => [&[gate, up][..], &[down]].map(|shapes| match is_large {
                true => {
                    self.gemm(shapes, table.codebook_gemm_warps, table.codebook_gemm_tokens, table.large_gemm_registers)
                }
                false => self.small_gemm(shapes, table.expert_gemm_warps, table.expert_gemm_tokens),
            }),
            _ => [self.swiglu_gemm(format, [gate, up]), self.linear_gemm(format, down)],
        };
        [first, GemmConfig { scatters: true, ..second }]
    }

    /// For a matrix of few rows and many columns, in blocks of equal size.
    pub fn flat_gemm(&self, shapes: &[Shape], warps_wanted: u32) -> GemmConfig {
        let (most, tokens) = (self.table.hyper_gemm_warps, self.table.hyper_gemm_tokens);
        self.gemm(shapes, warps_wanted.div_ceil(warps_wanted.div_ceil(most)).max(4), tokens, 255)
    }

    /// How many tokens a block of a hyper-connection's gates takes at a time, given the shared memory for so many.
    pub fn gate_tile_tokens(&self, shared_bytes: impl Fn(u32) -> u32) -> u32 {
        let fits =
            |&tokens: &u32| tokens <= self.table.hyper_gate_tile_tokens && shared_bytes(tokens) <= self.shared_bytes;
        [64, 32].into_iter().find(fits).unwrap_or(16)
    }

    /// Of a block that holds a row of the residual, four values at a time in each thread.
    pub fn row_threads(&self, width: u32) -> u32 {
        let quads = width / 4;
        quads.div_ceil(quads.div_ceil(self.table.row_threads)).next_multiple_of(32)
    }

    /// Into how many blocks a decode step's hyper-connection cuts one stream, at a warp for each of its `steps`.
    pub fn stream_slices(&self, steps: u32) -> u32 {
        steps.div_ceil(self.table.hyper_down_warps)
    }

    /// Volta's sums take four times the registers; see `tensor_cores.cuh`.
    fn sums_by_quarters(&self) -> bool {
        self.mma_depth == 0
    }

    fn gemm(&self, shapes: &[Shape], warps: u32, tokens: u32, registers: u32) -> GemmConfig {
        let blocks = (REGISTER_FILE / (32 * warps * registers)).max(1);
        let tables = shapes.iter().map(|shape| staged_codebook_bytes(shape.format)).sum::<u32>() + 2048;
        let stages =
            ((self.shared_bytes / blocks).saturating_sub(tables) / (256 * tokens)).clamp(2, self.table.gemm_stages);
        let can_wait_midway = stages > 2 && !shapes.iter().any(is_float);
        GemmConfig { warps, tokens, stages, registers, can_wait_midway, format: Format::F16, scatters: false }
    }

    fn int8_gemm(&self, shapes: &[Shape], warps: u32) -> GemmConfig {
        let (tokens, registers) = (self.table.int8_tokens, 255);
        let blocks = (REGISTER_FILE / (32 * warps * registers)).max(1);
        let tables = shapes.iter().map(|shape| staged_codebook_bytes(shape.format)).sum::<u32>() + 2048;
        let room = (self.shared_bytes / blocks).saturating_sub(tables + warps * TRANSPOSE_BYTES);
        let stages = (room / (INT8_STEP_BYTES * tokens)).clamp(2, self.table.gemm_stages);
        GemmConfig { warps, tokens, stages, registers, can_wait_midway: false, format: Format::Int8, scatters: false }
    }
}

pub fn is_float(shape: &Shape) -> bool {
    matches!(shape.format, WeightType::F32 | WeightType::F16 | WeightType::BF16)
}

/// What one lane's share of 128 columns of one tile takes.
fn fragment_registers(format: WeightType) -> u32 {
    let layout = Layout::of(format);
    4 * layout.code_lines + (layout.extra + layout.block_extra + layout.scale) / 2 + layout.sub.min(1)
}
