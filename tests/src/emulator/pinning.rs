//! The limits on pinned memory that users of Windows and WSL report. After one refusal, every later call is refused.

use clap::Args;

#[derive(Clone, Debug, Default, Args)]
pub struct Pinning {
    /// The most bytes that one call may pin
    #[arg(long = "emulate-pin-call")]
    per_call: Option<u64>,
    /// The most bytes that may be pinned in all
    #[arg(long = "emulate-pin-total")]
    total: Option<u64>,
    /// One call may pin at most this share of the free VRAM
    #[arg(long = "emulate-pin-vram")]
    share_of_vram: Option<f64>,
    /// Allocations on a GPU fail while more bytes than this are pinned
    #[arg(long = "emulate-pin-segment")]
    segment: Option<u64>,
    /// The budget for pinned bytes that the OS states
    #[arg(long = "emulate-pin-budget")]
    budget: Option<u64>,
    #[arg(skip)]
    has_refused: bool,
}

impl Pinning {
    pub fn allows(&mut self, bytes: u64, pinned: u64, free_vram: u64) -> bool {
        let by_vram = self.share_of_vram.map(|share| (share * free_vram as f64) as u64);
        let limits = [self.per_call, self.total.map(|total| total.saturating_sub(pinned)), by_vram];
        self.has_refused |= limits.into_iter().flatten().any(|limit| bytes > limit);
        !self.has_refused
    }

    pub fn starves_gpu(&self, pinned: u64) -> bool {
        self.segment.is_some_and(|segment| pinned > segment)
    }

    pub fn budget_left(&self, pinned: u64) -> Option<u64> {
        self.budget.map(|budget| budget.saturating_sub(pinned))
    }
}
