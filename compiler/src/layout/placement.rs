//! What lives on which GPU. `fit` chooses it, and `layout` carries it out.

use crate::{Error, Result};
use std::ops::Range;

/// By default, everything is resident on the first GPU.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// The first layer of each GPU after the first, ascending. The last one also has the head and the draft block.
    pub cuts: Vec<u32>,
    /// One more GPU has no layers, and only slots for the experts that the others offload.
    pub peer: bool,
    /// The GPUs whose layers keep their routed experts on the host. [`super::place_experts`] then gives them slots.
    pub offloading: Vec<u32>,
    /// Positions of each layer's KV cache that its GPU keeps, if not all.
    pub kv_resident: Option<u32>,
}

impl Placement {
    pub fn device_of(&self, layer: u32) -> u32 {
        self.cuts.partition_point(|&cut| cut <= layer) as u32
    }

    /// The GPU with the head.
    pub fn last_device(&self) -> u32 {
        self.cuts.len() as u32
    }

    /// Each GPU's part of a trunk of `layers`.
    pub fn shares(&self, layers: u32) -> Vec<Range<u32>> {
        let bounds: Vec<u32> = [&[0], &self.cuts[..], &[layers]].concat();
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    pub(super) fn check(&self, devices: usize, layers: u32) -> Result<()> {
        let shares = self.shares(layers);
        if shares.len() + usize::from(self.peer) == devices.max(1) && shares.iter().all(|share| !share.is_empty()) {
            return Ok(());
        }
        let cuts = &self.cuts;
        Err(Error::Usage(format!("{layers} layers cut at {cuts:?} do not give each of {devices} GPUs a layer")))
    }
}
