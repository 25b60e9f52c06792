//! Buffers that have a device, but no size or address yet.

use crate::graph::{Graph, Pack, Storage};
use std::ops::{Index, IndexMut};
use strata_plan::BufferId;

/// The graph's buffers, under the same ids, and then those that the passes have added.
pub(crate) struct Buffers(Vec<Buffer>);

pub(crate) struct Buffer {
    pub name: String,
    pub kind: Kind,
    /// The device that it is on, or the GPU that it serves from the host. The CPU is the one after the last GPU.
    pub device: u32,
}

#[derive(Clone)]
pub(crate) enum Kind {
    Plain(Storage),
    /// Scratch in pinned memory, through which one GPU passes a buffer to the next.
    SendBuffer,
    /// A KV cache in pinned memory.
    PagedCache,
    /// Lists the pages of such a cache that are on the GPU.
    PageDirectory(BufferId),
    /// A layer's routed experts, `Graph::packs[pack][index]`, which live on the host.
    OffloadedExperts {
        pack: Pack,
        index: usize,
    },
    /// An embedding table whose VRAM an expert cache could use. Kernels can look up its rows in pinned memory.
    Embeddings {
        pack: Pack,
        index: usize,
    },
    /// A weight of the image encoder that stays in RAM, and is copied to scratch for each use.
    StreamedWeight {
        pack: Pack,
        index: usize,
    },
    /// Slots on a GPU for copies of some offloaded experts.
    ExpertCache {
        experts: BufferId,
        slot_bytes: u32,
    },
}

impl From<Storage> for Kind {
    fn from(storage: Storage) -> Self {
        Self::Plain(storage)
    }
}

impl Kind {
    /// Its pack and its index there, if it is a weight of one.
    pub fn packed(&self) -> Option<(Pack, usize)> {
        match *self {
            Self::Plain(Storage::Packed { pack, index })
            | Self::OffloadedExperts { pack, index }
            | Self::Embeddings { pack, index }
            | Self::StreamedWeight { pack, index } => Some((pack, index)),
            _ => None,
        }
    }
}

impl Buffers {
    pub(super) fn new(graph: &Graph, devices: Vec<u32>) -> Self {
        let nodes = graph.buffers.iter().cloned().zip(devices);
        Self(nodes.map(|(node, device)| Buffer { name: node.name, kind: node.storage.into(), device }).collect())
    }

    pub(super) fn stream_encoder(&mut self) {
        for buffer in &mut self.0 {
            if let Some((pack @ Pack::Encoder, index)) = buffer.kind.packed() {
                buffer.kind = Kind::StreamedWeight { pack, index };
            }
        }
    }

    pub fn add(&mut self, name: String, kind: impl Into<Kind>, device: u32) -> BufferId {
        self.0.push(Buffer { name, kind: kind.into(), device });
        BufferId(self.0.len() as u32 - 1)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Buffer> {
        self.0.iter()
    }
}

impl Index<BufferId> for Buffers {
    type Output = Buffer;

    fn index(&self, id: BufferId) -> &Buffer {
        &self.0[id.index()]
    }
}

impl IndexMut<BufferId> for Buffers {
    fn index_mut(&mut self, id: BufferId) -> &mut Buffer {
        &mut self.0[id.index()]
    }
}
