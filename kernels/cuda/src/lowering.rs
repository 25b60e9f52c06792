//! What the launches of one operation share: the pass, the tuning, and the extent of each buffer.

use super::kernel::Kernel;
use super::tuning::Tuning;
use super::{NewScratch, Pass};
use strata_plan::op::Op;
use strata_plan::{BufferId, Count, Extent, Size};

pub struct Lowering<'a> {
    pub pass: &'a Pass<'a>,
    pub tuning: Tuning,
    extents: Vec<(BufferId, Extent)>,
    /// The buffers that have a part for each sequence.
    states: Vec<BufferId>,
    new_scratch: Box<dyn FnMut(&str) -> BufferId + 'a>,
}

impl<'a> Lowering<'a> {
    pub fn new(pass: &'a Pass<'a>, new_scratch: NewScratch<'a>) -> Self {
        let tuning = Tuning::of(pass);
        Self { pass, tuning, extents: Vec::new(), states: Vec::new(), new_scratch: Box::new(new_scratch) }
    }

    /// With the operands of `op` declared, and those of a norm that it shares with a neighbour.
    pub fn of(op: &Op, pass: &'a Pass<'a>, new_scratch: NewScratch<'a>) -> Self {
        let mut lowering = Self::new(pass, new_scratch);
        let norms = pass.finished_norm.into_iter().chain(pass.next_norm);
        for operand in op.operands().into_iter().chain(norms.flat_map(|norm| Op::RmsNorm(norm).operands())) {
            lowering.declare(operand.buffer, strata_quant::access(&operand, pass.sequences).extent);
            if matches!(operand.size, Size::PerSequence(_)) {
                lowering.states.push(operand.buffer);
            }
        }
        lowering
    }

    pub fn declare(&mut self, buffer: BufferId, extent: Extent) {
        self.extents.push((buffer, extent));
    }

    pub fn scratch(&mut self, name: &str, extent: Extent) -> BufferId {
        let buffer = (self.new_scratch)(name);
        self.declare(buffer, extent);
        buffer
    }

    /// A graph's kernels may touch the rows of all its tokens, which spares most of them a look at the count.
    pub fn extent(&self, buffer: BufferId) -> Extent {
        let (_, extent) =
            *self.extents.iter().find(|(id, _)| *id == buffer).expect("an operation declares its buffers");
        if self.pass.prefill {
            return extent;
        }
        let fixed = extent.fixed + u64::from(extent.per_token) * u64::from(self.pass.capacity);
        Extent { fixed, per_token: 0, ..extent }
    }

    /// The part of [`Self::extent`] that the rows of one sequence touch.
    pub fn extent_of_one_sequence(&self, buffer: BufferId) -> Extent {
        let (extent, parts) =
            (self.extent(buffer), if self.states.contains(&buffer) { self.pass.sequences } else { 1 });
        Extent { fixed: extent.fixed / u64::from(parts), ..extent }
    }

    /// Blocks for `per_token` items of each token, `per_block` to a block.
    pub fn blocks(&self, per_token: u32, per_block: u32) -> Count {
        let count = Count { fixed: 0, per_token, divisor: per_block };
        if self.pass.prefill { count } else { Count::fixed(count.at(self.pass.capacity) as u32) }
    }

    /// The columns that a decode step's matmuls are compiled for.
    pub fn decode_tokens(&self) -> u32 {
        self.pass.capacity
    }

    /// Starts a kernel whose body is `kernels/cuda/sources/FILE.cuh`.
    pub fn kernel(&self, name: &'static str, file: &'static str, threads: u32) -> Kernel<'_> {
        Kernel::new(self, name, file, threads)
    }
}
