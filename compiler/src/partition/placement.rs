//! What lives on which device. `fit` chooses it, and the passes carry it out.

use crate::{Error, Result};
use std::ops::Range;
use strata_plan::op::Op;

/// By default, everything is resident on the first GPU.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// The first layer of each GPU after the first, ascending. The last one also has the head and the draft block.
    pub cuts: Vec<u32>,
    /// From this layer on, the CPU does the work, as the device after the last GPU. It also looks up the embeddings.
    pub first_cpu_layer: Option<u32>,
    /// One more GPU has no layers, and only caches for the experts that the others offload.
    pub peer: bool,
    /// The GPUs whose layers keep their routed experts on the host.
    pub offloading: Vec<u32>,
    /// Slots in the expert cache of each such layer, or else as many as fit.
    pub slots: Option<u32>,
    /// Positions of each layer's KV cache that its GPU keeps, if not all.
    pub kv_resident: Option<u32>,
}

impl Placement {
    pub fn device_of(&self, layer: u32) -> u32 {
        self.cuts.iter().chain(&self.first_cpu_layer).filter(|&&cut| cut <= layer).count() as u32
    }

    /// The one with the head.
    pub fn last_device(&self) -> u32 {
        self.device_of(u32::MAX)
    }

    /// The last GPU that has layers, or the CPU if there is none.
    pub fn encoder_device(&self) -> u32 {
        self.cuts.len() as u32
    }

    /// Whether an operation in a GPU's layers reads its table on the host, which saves the VRAM of that.
    pub(super) fn looks_up_on_host(&self, op: &Op) -> bool {
        matches!(op, Op::NgramGather(_)) || matches!(op, Op::Embed(_)) && self.first_cpu_layer.is_some()
    }

    /// Each GPU's part of a trunk of `layers`. The last one's includes the CPU's layers.
    pub fn shares(&self, layers: u32) -> Vec<Range<u32>> {
        let bounds: Vec<u32> = [&[0], &self.cuts[..], &[layers]].concat();
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    pub(crate) fn check(&self, devices: usize, layers: u32) -> Result<()> {
        let shares = self.shares(self.first_cpu_layer.unwrap_or(layers));
        if shares.len() + usize::from(self.peer) == devices.max(1) && shares.iter().all(|share| !share.is_empty()) {
            return Ok(());
        }
        let cuts = &self.cuts;
        Err(Error::Usage(format!("{layers} layers cut at {cuts:?} do not give each of {devices} GPUs a layer")))
    }
}
