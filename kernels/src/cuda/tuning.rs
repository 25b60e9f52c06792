//! Every tile and launch choice, by architecture family, derived from the multiprocessor count and shared memory.

use super::kernel::{REGISTER_FILE, staged_codebook_bytes};
use crate::weights::layout::Layout;
use strata_plan::op::Shape;
use strata_plan::{Device, WeightType};

const SMALL_PANEL_TOKENS: u32 = 64;
/// A block's share of a chunk in a hyper-connection's gates: enough to repay decoding its weights, and little enough
/// to fill a GPU evenly.
pub const GATE_RUN_TOKENS: u32 = 512;

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub mma_depth: u32,
    pub async_copy: bool,
    pub dependent_launch: bool,
    pub multiprocessors: u32,
    pub threads_per_multiprocessor: u32,
    shared_bytes: u32,
}

/// A window's product: how many warps divide a tile's columns, and what each may hold.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub warps: u32,
    pub registers: u32,
    /// Of those, the registers for weights that are on their way, for each matrix.
    pub weight_registers: u32,
}

/// A chunk's product: each warp takes two tiles of weights against all of the block's tokens.
#[derive(Clone, Copy, Debug)]
pub struct Panel {
    pub warps: u32,
    pub tokens: u32,
    pub stages: u32,
    pub registers: u32,
}

impl Panel {
    pub fn stage_bytes(self) -> u32 {
        self.stages * self.tokens * 256
    }
}

impl Tuning {
    pub fn of(device: &Device) -> Self {
        let (mma_depth, threads_per_multiprocessor) = match device.arch {
            ..75 => (0, 2048),
            75..80 => (8, 1024),
            80 | 90..120 => (16, 2048),
            _ => (16, 1536),
        };
        Self {
            mma_depth,
            async_copy: device.arch >= 80,
            dependent_launch: device.arch >= 90,
            multiprocessors: device.multiprocessors,
            threads_per_multiprocessor,
            shared_bytes: device.shared_bytes_per_block,
        }
    }

    /// For a launch of `tiles` tiles in all, whose warps each hold `held` of the `shapes` in registers at once.
    pub fn split(&self, shapes: &[Shape], held: u32, tiles: u32, tokens: u32) -> Split {
        let steps = shapes.iter().map(|shape| shape.columns.div_ceil(128)).max().unwrap_or(1);
        let widest = shapes.iter().map(|shape| slot_registers(shape.format)).max().unwrap_or(0);
        let most = match () {
            _ if widest > 32 => 8,
            _ if tiles <= self.multiprocessors => 20,
            _ if steps > 20 => 16,
            _ if tiles <= 3 * self.multiprocessors => 10,
            // With blocks to spare, long shares repay a warp's set-up better.
            _ => 5,
        };
        let own_steps = steps.div_ceil(most);
        let weight_registers = if held > 1 { 20 } else { 32 };
        let activations = 16 * (own_steps * tokens).div_ceil(8);
        let sums = if self.sums_by_quarters() { 32 } else { 16 };
        let least = if own_steps > 3 { 96 } else { 0 };
        let registers = (held * widest.max(weight_registers) + activations + sums).max(least);
        Split { warps: steps.div_ceil(own_steps), registers: registers.next_multiple_of(8), weight_registers }
    }

    /// The shared memory for a tile of each of `shapes`, or 0 if a block had better hold them in registers.
    /// Only the products that join the residual ask: their few blocks have more bytes each than registers can hold.
    pub fn staged_bytes(&self, shapes: &[Shape]) -> u32 {
        let tile_bytes = |shape: &Shape| Layout::of(shape.format).planes(shape.columns).tile_bytes as u32;
        let bytes = shapes.iter().map(|shape| tile_bytes(shape).next_multiple_of(128)).sum();
        if self.async_copy && bytes <= self.shared_bytes / 3 { bytes } else { 0 }
    }

    /// Many tokens for each decoded weight, with the multiprocessor to itself.
    pub fn dense_panel(&self, shapes: &[Shape], warps_wanted: u32) -> Panel {
        let roomy = self.shared_bytes > 96 << 10
            && self.mma_depth == 16
            && shapes.iter().all(|shape| shape.format != WeightType::F32);
        if roomy && warps_wanted >= 8 {
            return self.panel(shapes, 8, 128, 255);
        }
        self.small_panel(shapes, warps_wanted.clamp(4, 8))
    }

    /// Fewer tokens and two blocks side by side, so that one works while the other starts or ends.
    fn small_panel(&self, shapes: &[Shape], warps: u32) -> Panel {
        let widest = shapes.iter().map(|shape| slot_registers(shape.format)).max().unwrap_or(0);
        let registers = match widest {
            ..=10 => 128,
            11..=32 => 168,
            _ => 255,
        };
        self.panel(shapes, warps, SMALL_PANEL_TOKENS, registers)
    }

    /// Experts see few tokens each, so their batches are small.
    pub fn expert_panel(&self, shapes: &[Shape]) -> Panel {
        self.small_panel(shapes, 8)
    }

    /// For a matrix of few rows and many columns: all rows in one block where they fit, so that the input is read once.
    pub fn flat_panel(&self, shapes: &[Shape], warps_wanted: u32) -> Panel {
        let most = if self.sums_by_quarters() { 8 } else { 12 };
        self.panel(shapes, warps_wanted.div_ceil(warps_wanted.div_ceil(most)).max(4), SMALL_PANEL_TOKENS, 255)
    }

    /// How many of its [`GATE_RUN_TOKENS`] a block takes at a time, given the shared memory that it needs for so many.
    pub fn gate_turn(&self, shared_bytes: impl Fn(u32) -> u32) -> u32 {
        if shared_bytes(32) <= self.shared_bytes { 32 } else { 16 }
    }

    /// Into how many blocks a window's hyper-connection cuts one stream, at a warp for each of its `steps`.
    pub fn stream_slices(&self, steps: u32) -> u32 {
        steps.div_ceil(10)
    }

    /// Volta's sums take four times the registers; see `tensor_cores.cuh`.
    fn sums_by_quarters(&self) -> bool {
        self.mma_depth == 0
    }

    fn panel(&self, shapes: &[Shape], warps: u32, tokens: u32, registers: u32) -> Panel {
        let (tokens, registers) = if self.sums_by_quarters() { (32, 255) } else { (tokens, registers) };
        let blocks = (REGISTER_FILE / (32 * warps * registers)).max(1);
        let tables = shapes.iter().map(|shape| staged_codebook_bytes(shape.format)).sum::<u32>() + 2048;
        let stages = ((self.shared_bytes / blocks).saturating_sub(tables) / (256 * tokens)).clamp(2, 3);
        Panel { warps, tokens, stages, registers }
    }
}

/// What one lane's share of 128 columns of one tile takes.
fn slot_registers(format: WeightType) -> u32 {
    let layout = Layout::of(format);
    4 * layout.code_lines + (layout.extra + layout.block_extra + layout.scale) / 2 + layout.sub.min(1)
}
