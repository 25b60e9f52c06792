//! Moves routed experts to the host, and gives each of their layers an expert cache on its GPU.

use super::{Buffers, Kind, Placement, Program, Site};
use crate::graph::Storage;
use crate::{Error, Result};
use std::collections::{BTreeMap, BTreeSet};
use strata_plan::op::{DraftInput, Embed, Op, Routed};
use strata_plan::{BufferId, Operation};
use strata_quant::layout::expert_bytes;

/// A GPU that has no layers, only a second expert cache for each layer of the first.
pub(crate) struct Peer {
    pub device: u32,
    pub mailbox: BufferId,
    /// Each offloaded layer, with the peer's cache as its `experts`.
    pub layers: Vec<(u32, Routed)>,
}

/// The pinned buffers through which one GPU and the host deal with each other.
#[derive(Clone, Copy)]
pub(crate) struct ExpertPorts {
    pub mailbox: BufferId,
    pub predicted: BufferId,
    pub handover: BufferId,
}

/// The buffers that all programs share.
pub(super) struct ExpertCaches<'a> {
    devices: &'a [u32],
    /// By the weight that they hold copies of.
    caches: BTreeMap<BufferId, BufferId>,
    /// By device.
    ports: BTreeMap<u32, ExpertPorts>,
}

impl<'a> ExpertCaches<'a> {
    pub fn new(placement: &'a Placement) -> Self {
        Self { devices: &placement.offloading, caches: BTreeMap::new(), ports: BTreeMap::new() }
    }

    pub fn site(&mut self, buffers: &mut Buffers, operation: &Operation, device: u32) -> Result<Site> {
        let routed = operation.op.routed().filter(|_| self.devices.contains(&device));
        let (Some(routed), Some(layer)) = (routed, operation.layer) else { return Ok(Site::Gpu) };
        let experts = routed.experts;
        let (pack, index) = buffers[experts].kind.packed().expect("experts are repacked");
        buffers[experts].kind = Kind::OffloadedExperts { pack, index };
        let slot_bytes = expert_bytes(routed).try_into().map_err(|_| {
            Error::Unfit("an expert of more than 4 GiB cannot be offloaded; build for the CPU with --gpu none".into())
        })?;
        let cache =
            || buffers.add(format!("blk.{layer}.expert slots"), Kind::ExpertCache { experts, slot_bytes }, device);
        let cache = *self.caches.entry(experts).or_insert_with(cache);
        let ports = || {
            let names = ["expert mailbox", "predicted picks", "expert handover"];
            let [mailbox, predicted, handover] = names.map(|name| buffers.add(name.into(), Storage::Port, device));
            ExpertPorts { mailbox, predicted, handover }
        };
        Ok(Site::Offloaded { cache, ports: *self.ports.entry(device).or_insert_with(ports) })
    }

    /// Marks the tables that are only looked up, on the GPUs that have a cache. One that is also the LM head is read whole.
    pub fn mark_embeddings(&self, buffers: &mut Buffers, programs: &[Program]) {
        let (mut looked_up, mut read_whole) = (BTreeSet::new(), BTreeSet::new());
        for Operation { op, .. } in programs.iter().flat_map(|program| &program.operations) {
            match op {
                Op::Embed(Embed { table, .. }) | Op::DraftInput(DraftInput { table, .. }) => {
                    looked_up.insert(table.buffer);
                }
                _ => read_whole.extend(op.operands().iter().map(|operand| operand.buffer)),
            }
        }
        for &table in looked_up.difference(&read_whole) {
            let table = &mut buffers[table];
            if let Some((pack, index)) = table.kind.packed().filter(|_| self.ports.contains_key(&table.device)) {
                table.kind = Kind::Embeddings { pack, index };
            }
        }
    }

    /// `operations` are those of a decode step.
    pub fn peer(&self, buffers: &mut Buffers, operations: &[Operation], device: u32) -> Peer {
        let mailbox = buffers.add("peer mailbox".into(), Storage::Port, device);
        let layers = operations.iter().filter_map(|operation| {
            let (layer, routed) = (operation.layer?, operation.op.routed()?);
            let kind = buffers[*self.caches.get(&routed.experts)?].kind.clone();
            let experts = buffers.add(format!("blk.{layer}.expert slots on the peer"), kind, device);
            Some((layer, Routed { experts, ..routed.clone() }))
        });
        Peer { device, mailbox, layers: layers.collect() }
    }
}
