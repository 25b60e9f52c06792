//! The table of tile and launch choices. `docs/tuning.md` says how to sweep it.

use super::overrides::Values::{self, OneOf, Steps};
use strata_plan::Device;

/// An entry's name, and the values that its kernels can be compiled for.
pub struct Entry {
    pub name: &'static str,
    pub values: Values,
    pub(super) field: fn(&mut Table) -> &mut u32,
}

macro_rules! table {
    ($($(#[$doc:meta])* $name:ident: $default:literal in $values:expr,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub struct Table {
            $($(#[$doc])* pub $name: u32,)*
        }

        const DEFAULTS: Table = Table { $($name: $default,)* };

        pub const ENTRIES: &[Entry] =
            &[$(Entry { name: stringify!($name), values: $values, field: |table| &mut table.$name },)*];
    };
}

const fn range(least: u32, most: u32) -> Values {
    Steps { least, most, step: 1 }
}

const GEMV_WARPS: Values = range(1, 32);
const GEMV_TILES: Values = range(1, 64);
const WEIGHT_REGISTERS: Values = range(8, 128);
const EXTRA_REGISTERS: Values = range(0, 64);
const GEMM_WARPS: Values = range(4, 12);
const GEMM_TOKENS: Values = Steps { least: 16, most: 256, step: 16 };
const REGISTERS: Values = range(32, 255);
const WARPS: Values = OneOf(&[1, 2, 4, 8, 16]);
const THREADS: Values = Steps { least: 32, most: 1024, step: 32 };
const SELECT_THREADS: Values = OneOf(&[256, 512, 1024]);
const BLOCKS_PER_SM: Values = range(1, 16);

table! {
    // A decode step's GEMVs. The first of the four cases that applies gives the most warps on one tile.
    /// With F32 weights.
    gemv_f32_warps: 16 in GEMV_WARPS,
    /// With at most a tile for each multiprocessor.
    gemv_few_tiles_warps: 20 in GEMV_WARPS,
    /// With more than `gemv_long_steps` steps of 128 columns.
    gemv_long_warps: 16 in GEMV_WARPS,
    gemv_long_steps: 20 in range(1, 256),
    /// Otherwise.
    gemv_warps: 10 in GEMV_WARPS,
    /// The most tiles of a block, if all blocks then run at once, and if they do not.
    gemv_one_wave_tiles: 16 in GEMV_TILES,
    gemv_many_waves_tiles: 4 in GEMV_TILES,
    /// The most shared memory for their sums.
    gemv_sums_kib: 24 in range(1, 96),
    /// For weights that are on their way.
    gemv_weight_registers: 32 in WEIGHT_REGISTERS,
    /// A warp with more than `gemv_unrolled_steps` steps, or with several tiles, gets at least so many registers.
    gemv_unrolled_registers: 96 in REGISTERS,
    gemv_unrolled_steps: 3 in range(0, 64),
    /// Weights go through shared memory only if it holds so many blocks' tiles.
    gemv_staged_blocks: 3 in range(1, 1024),
    /// The most warps on such a tile for one row, where blocks share a multiprocessor. More would spill registers.
    gemv_staged_warps: 12 in GEMV_WARPS,

    // Prefill GEMMs. Tokens are a block's, and stages the most in its pipeline.
    gemm_stages: 3 in range(2, 6),
    /// Many tokens for each dequantised weight, with the multiprocessor to itself.
    large_gemm_warps: 8 in GEMM_WARPS,
    large_gemm_tokens: 128 in GEMM_TOKENS,
    /// For weights of 16 bits, which leave fewer registers.
    large_gemm_float_tokens: 96 in GEMM_TOKENS,
    large_gemm_registers: 255 in REGISTERS,
    /// Where the matrix or the shared memory is too small for that: two blocks side by side.
    small_gemm_warps: 8 in GEMM_WARPS,
    small_gemm_tokens: 64 in GEMM_TOKENS,
    /// Of small and expert GEMMs, for types of up to about 2 bits and of up to 16.
    narrow_gemm_registers: 128 in REGISTERS,
    wide_gemm_registers: 168 in REGISTERS,

    // Prefill GEMMs with wgmma.
    wgmma_tokens: 128 in OneOf(&[64, 128]),
    /// Of a linear layer.
    wgmma_warps: 8 in OneOf(&[4, 8]),

    // Prefill GEMMs in int8.
    /// Whether `--precision fast` takes them.
    int8_gemms: 0 in range(0, 1),
    /// Of a projection back to the residual.
    int8_warps: 4 in OneOf(&[4, 8]),
    int8_tokens: 96 in GEMM_TOKENS,

    // Routed experts.
    /// Tokens that a block routes.
    route_warps: 2 in OneOf(&[1, 2, 4, 8]),
    /// For each of a decode step's gate and up matrices.
    experts_up_weight_registers: 20 in WEIGHT_REGISTERS,
    /// Beyond those of a plain GEMV.
    experts_down_extra_registers: 16 in EXTRA_REGISTERS,
    expert_gemm_warps: 8 in GEMM_WARPS,
    /// Experts see few tokens each, so their batches are small.
    expert_gemm_tokens: 64 in GEMM_TOKENS,
    /// Types with a codebook take so long to dequantise that larger ones pay, with the multiprocessor to themselves.
    codebook_gemm_warps: 8 in GEMM_WARPS,
    codebook_gemm_tokens: 128 in GEMM_TOKENS,
    /// Beyond those for a token's residual.
    combine_extra_registers: 32 in EXTRA_REGISTERS,
    /// Together they keep several times more bytes under way than the fastest link needs.
    pull_blocks: 24 in range(1, 1024),
    collect_threads: 640 in THREADS,

    // Hyper-connections.
    /// In a decode step: the most on one slice of a stream.
    hyper_down_warps: 10 in GEMV_WARPS,
    /// For each row after the first.
    hyper_down_row_registers: 4 in range(0, 8),
    hyper_up_warps: 16 in range(8, 32),
    hyper_up_extra_registers: 8 in EXTRA_REGISTERS,
    /// In a prefill chunk: the most in a block of the down projection.
    hyper_gemm_warps: 4 in GEMM_WARPS,
    hyper_gemm_tokens: 96 in GEMM_TOKENS,
    hyper_gate_warps: 8 in OneOf(&[8, 16]),
    /// A block's share of a chunk: enough to repay dequantising its weights, and little enough to fill a GPU evenly.
    hyper_gate_run_tokens: 512 in Steps { least: 64, most: 8192, step: 64 },
    /// How many of them it takes at a time, if shared memory allows.
    hyper_gate_tile_tokens: 32 in OneOf(&[16, 32, 64]),

    // Attention.
    attention_prepare_warps: 4 in WARPS,
    /// What a decode step's splits of the keys aim at.
    attend_blocks_per_sm: 2 in BLOCKS_PER_SM,
    /// With two key heads, the default gives two blocks to each multiprocessor of the largest GPUs.
    attend_most_splits: 128 in range(1, 256),
    flash_warps: 8 in OneOf(&[2, 4, 8]),
    flash_row_tiles: 1 in range(1, 2),
    /// For heads of up to 96. A second tile halves the reads of shared memory, where the registers hold it.
    narrow_flash_warps: 4 in OneOf(&[2, 4, 8]),
    narrow_flash_row_tiles: 2 in range(1, 2),
    /// Prefill scores its tokens in batches that fit in this, so that scratch does not grow with chunk times context.
    score_mib: 128 in range(1, 2048),
    /// Of a block's eight warps, how many take different tokens of a prefill chunk.
    score_token_warps: 8 in OneOf(&[1, 2, 4, 8]),
    decode_score_blocks_per_sm: 1 in BLOCKS_PER_SM,
    prefill_score_blocks_per_sm: 4 in BLOCKS_PER_SM,
    decode_select_threads: 1024 in SELECT_THREADS,
    prefill_select_threads: 512 in SELECT_THREADS,
    select_registers: 64 in REGISTERS,
    /// The most in the block that looks up a paged cache's pages.
    page_threads: 1024 in OneOf(&[256, 512, 1024]),
    fetch_threads: 256 in THREADS,
    fetch_blocks_per_sm: 2 in BLOCKS_PER_SM,

    // A prefill chunk's gated delta nets.
    delta_prepare_warps: 4 in WARPS,
    delta_transform_warps: 4 in WARPS,
    /// Of the state, for one block, where they divide the head's width.
    delta_scan_columns: 64 in OneOf(&[32, 64, 128]),
    delta_scan_stages: 3 in range(2, 6),
    delta_finish_threads: 256 in THREADS,

    // Operations on rows of the residual.
    /// The most in a block that takes a whole row.
    row_threads: 320 in THREADS,
    elementwise_threads: 256 in THREADS,
}

impl Table {
    pub fn for_device(device: &Device) -> Self {
        // On the large tensor cores of sm_80, sm_90 and sm_100, an f16 product is done before an int8 one is scaled.
        // So this goes by the GPU that will run the cubins, even where they are another's variants.
        let has_small_tensor_cores = match device.cubin_arch {
            // The smaller Turing chips, as in a GTX 16, have none, and take int8 too slowly for the watchdog's estimate.
            75 => device.multiprocessors > 24,
            arch => matches!(arch, 86 | 89 | 120..),
        };
        Self { int8_gemms: has_small_tensor_cores.into(), ..Self::for_architecture(device.arch) }
    }

    pub(super) fn for_architecture(arch: u32) -> Self {
        match arch {
            // Volta's sums take four times the registers; see `tensor_cores.cuh`.
            ..75 => Self {
                small_gemm_tokens: 32,
                narrow_gemm_registers: 255,
                wide_gemm_registers: 255,
                expert_gemm_tokens: 32,
                hyper_gemm_warps: 8,
                hyper_gemm_tokens: 32,
                narrow_flash_warps: 8,
                narrow_flash_row_tiles: 1,
                ..DEFAULTS
            },
            // Turing's shared memory holds only one block.
            75..80 => Self { hyper_gemm_warps: 12, hyper_gemm_tokens: 64, ..DEFAULTS },
            // These have the shared memory for more and smaller blocks, which do not all wait at once.
            90..120 => Self {
                large_gemm_warps: 4,
                expert_gemm_warps: 4,
                narrow_gemm_registers: 168,
                hyper_gate_tile_tokens: 64,
                ..DEFAULTS
            },
            _ => Self { expert_gemm_warps: 4, narrow_gemm_registers: 168, ..DEFAULTS },
        }
    }
}
