//! A peer GPU's programs: one for each layer whose experts are on the host.

use super::Program;
use super::stream::{Kernels, Stream, Work};
use crate::partition::{Buffers, Peer};
use strata_cuda::{self as cuda, Pass, Unsupported};
use strata_plan::op::Routed;
use strata_plan::{BufferId, ProgramKind};

pub(super) fn programs(
    peer: &Peer,
    pass: Pass,
    host_control: BufferId,
    buffers: &mut Buffers,
    kernels: &mut Kernels,
) -> Result<Vec<Program>, Unsupported> {
    let program = |(layer, routed): &(u32, Routed)| {
        let mut steps = Vec::new();
        let mut stream = Stream::new(peer.device, pass, buffers, kernels, &mut steps);
        let scratch = &mut |name: &str| stream.scratch(format!("blk.{layer}.{name} on the peer"));
        let calls = cuda::lower_peer(routed, peer.mailbox, host_control, &pass, scratch)?;
        calls.into_iter().for_each(|call| stream.push(Work::Launch(None, call)));
        Ok(Program {
            kind: ProgramKind::Peer,
            capacity: pass.capacity,
            operations: Vec::new(),
            steps,
            stages: Vec::new(),
        })
    };
    peer.layers.iter().map(program).collect()
}
