//! An image encoder's operands that live on the host. Each passes through scratch on the GPU, around its operation.

use super::stream::{Stream, Work};
use crate::graph::Storage;
use crate::partition::Kind;
use strata_cuda::{self as cuda, Unsupported};
use strata_plan::op::Op;
use strata_plan::{Access, Mode};

pub(super) fn lower(stream: &mut Stream, index: Option<u32>, op: &Op) -> Result<Vec<Work>, Unsupported> {
    let pass = stream.pass;
    let mut calls = cuda::lower(op, &pass, &mut |name| stream.scratch(name.into()))?;
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for Access { buffer, mode, extent, .. } in strata_quant::accesses(op, pass.sequences) {
        let (name, kind) = (&stream.buffer(buffer).name, &stream.buffer(buffer).kind);
        if !matches!(kind, Kind::StreamedWeight { .. } | Kind::Plain(Storage::Port)) {
            continue;
        }
        let staged = stream.scratch(format!("{name} on the GPU"));
        let uses = calls.iter_mut().flat_map(|call| &mut call.accesses).filter(|access| access.buffer == buffer);
        uses.for_each(|access| access.buffer = staged);
        match mode {
            Mode::Read => before.push(Work::copy(index, buffer, staged, extent)),
            Mode::Write | Mode::Update => after.push(Work::copy(index, staged, buffer, extent)),
        }
    }
    Ok(before.into_iter().chain(calls.into_iter().map(|call| Work::Launch(index, call))).chain(after).collect())
}
