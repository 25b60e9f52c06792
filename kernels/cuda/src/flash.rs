//! Launches of the FlashAttention core, `attention/flash.cuh`.

use super::kernel::Kernel;
use super::lowering::Lowering;
use super::tuning::{FlashConfig, Table};
use super::{Calls, watchdog};
use strata_plan::{Count, Device, Mode};

const TILE_KEYS: u32 = 32;

/// What one launch attends to. Its grid is the key heads by the blocks of rows.
#[derive(Clone, Copy)]
pub struct Flash {
    pub head_width: u32,
    pub key_heads: u32,
    /// For each token and key head.
    pub rows_per_token: u32,
    pub most_keys: u32,
    /// Of a key with its value.
    pub entry_bytes: u32,
}

impl Flash {
    /// An upper estimate for a block on each multiprocessor.
    fn wave_seconds(self, device: &Device, config: FlashConfig) -> f64 {
        let keys = f64::from(device.multiprocessors) * f64::from(self.most_keys);
        let flops = 4 * self.head_width * config.rows();
        watchdog::seconds(device, keys * f64::from(flops), keys * f64::from(self.entry_bytes))
    }

    /// With the default tiles, so that an override does not change the size of a chunk.
    pub fn seconds_per_token(self, device: &Device) -> f64 {
        let config = Table::for_device(device).flash(self.head_width);
        let rows_per_wave = f64::from(device.multiprocessors) * f64::from(config.rows());
        self.wave_seconds(device, config) * f64::from(self.key_heads * self.rows_per_token) / rows_per_wave
    }

    /// Defines all that the core needs but `HEAD_WIDTH`.
    pub fn kernel<'a>(self, lowering: &'a Lowering, name: &'static str, file: &'static str, scale: f32) -> Kernel<'a> {
        let config = lowering.tuning.table.flash(self.head_width);
        lowering
            .kernel(name, file, 32 * config.warps)
            .constant("ROW_TILES", config.row_tiles)
            .float("SCALE", scale)
            .shared("KEY_TILE", 2 * TILE_KEYS * self.head_width.next_multiple_of(32))
            .shared("VALUE_TILE", self.head_width / 8 * (16 * TILE_KEYS + 32))
    }

    /// Attention grows with the context, so one launch for all tokens could outlast a display's watchdog.
    /// Each launch has its first block of rows as scalar 0.
    pub fn launch(self, lowering: &Lowering, kernel: Kernel) -> Calls {
        let (device, config) = (lowering.pass.device, lowering.tuning.table.flash(self.head_width));
        let wave_seconds = self.wave_seconds(device, config);
        let all = lowering.blocks(self.rows_per_token, config.rows());
        let (whole, blocks) = (kernel.launch(self.key_heads, all, 1)?, all.at(lowering.pass.capacity) as u32);
        let waves = ((watchdog::CUT_SECONDS / wave_seconds) as u32).max(1);
        let batch = (waves.saturating_mul(device.multiprocessors) / self.key_heads).clamp(1, blocks);
        let launch = |first: u32| {
            let mut call = whole.clone();
            call.scalars[0] = first;
            call.seconds = wave_seconds * f64::from((batch * self.key_heads).div_ceil(device.multiprocessors));
            if batch < blocks {
                call.grid[1] = Count::fixed(batch.min(blocks - first));
            }
            let later_writes = call.accesses.iter_mut().filter(|access| first > 0 && access.mode == Mode::Write);
            later_writes.for_each(|access| access.mode = Mode::Update);
            call
        };
        Ok((0..blocks).step_by(batch as usize).map(launch).collect())
    }
}
