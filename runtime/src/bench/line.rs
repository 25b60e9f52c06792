//! What a benchmark prints for one depth.

use super::rounded;
use crate::offload::Tally;
use serde::Serialize;

#[derive(Serialize)]
pub struct Line {
    pub depth: u32,
    pub prefill: u64,
    pub vram_mib: Option<u64>,
    /// Of all sequences together.
    pub decode: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequences: Option<u32>,
    pub start_s: f64,
    #[serde(flatten)]
    pub experts: Option<Picks>,
    #[serde(flatten)]
    pub window: Option<WindowCost>,
    #[serde(flatten)]
    pub draft: Option<DraftCost>,
    #[serde(flatten)]
    pub speculation: Option<Speculation>,
    #[serde(flatten)]
    pub image: Option<ImageCost>,
}

/// Shares of the timed decode steps' picks. The CPU computed the rest.
#[derive(Serialize)]
pub struct Picks {
    pub hit_rate: f64,
    pub pull_rate: f64,
    pub peer_rate: f64,
}

impl Picks {
    pub fn between(before: Tally, after: Tally) -> Option<Self> {
        let picks = after.picks() - before.picks();
        let share = |count: u64| rounded(count as f64 / picks as f64, 3);
        (picks > 0).then(|| Self {
            hit_rate: share(after.hits - before.hits),
            pull_rate: share(after.pulled - before.pulled),
            peer_rate: share(after.on_peer - before.on_peer),
        })
    }
}

#[derive(Serialize)]
pub struct Speculation {
    pub speculative_decode: f64,
    pub drafted: u32,
    pub accepted: u32,
    /// The share of guesses that were made right, if that was not left to the draft block.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub derived_at_acceptance: Option<f64>,
}

/// Ratios are to the time of a decode step.
#[derive(Serialize)]
pub struct WindowCost {
    pub window: u32,
    pub window_ms: f64,
    pub window_ratio: f64,
}

#[derive(Serialize)]
pub struct DraftCost {
    pub draft_ms: f64,
    pub draft_ratio: f64,
}

/// Of the largest tile, from its resized pixels to its embeddings on the host.
#[derive(Serialize)]
pub struct ImageCost {
    pub image_tokens: u32,
    pub image_ms: f64,
}

impl std::fmt::Display for Line {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { depth, prefill, decode, start_s, .. } = self;
        write!(out, "depth {depth}: prefill {prefill} tokens/s, decode {decode} tokens/s")?;
        if let Some(sequences @ 2..) = self.sequences {
            write!(out, " in all from {sequences} sequences")?;
        }
        write!(out, ", start {start_s} s")?;
        if let Some(mebibytes) = self.vram_mib {
            write!(out, ", VRAM {mebibytes} MiB")?;
        }
        if let Some(Picks { hit_rate, pull_rate, peer_rate }) = self.experts {
            write!(out, ", expert hits {:.1}%, pulled {:.1}%", 100.0 * hit_rate, 100.0 * pull_rate)?;
            if peer_rate > 0.0 {
                write!(out, ", on the peer {:.1}%", 100.0 * peer_rate)?;
            }
        }
        if let Some(WindowCost { window, window_ms, window_ratio }) = self.window {
            write!(out, ", window of {window} {window_ms} ms ({window_ratio} steps)")?;
        }
        if let Some(DraftCost { draft_ms, draft_ratio }) = self.draft {
            write!(out, ", draft token {draft_ms} ms ({draft_ratio} steps)")?;
        }
        if let Some(ImageCost { image_tokens, image_ms }) = self.image {
            write!(out, ", image of {image_tokens} tokens {image_ms} ms")?;
        }
        if let Some(Speculation { speculative_decode, drafted, accepted, derived_at_acceptance }) = self.speculation {
            write!(out, ", with speculation {speculative_decode} tokens/s ({accepted} of {drafted} guesses right)")?;
            if let Some(acceptance) = derived_at_acceptance {
                write!(out, ", derived at an acceptance of {acceptance}")?;
            }
        }
        Ok(())
    }
}
