//! What the launches of one operation share: the pass, the tuning, and the extent of each buffer.

use super::kernel::Kernel;
use super::tuning::Tuning;
use super::{NewScratch, Pass};
use strata_plan::{Access, BufferId, Count, Extent};

pub struct Lowering<'a> {
    pub pass: &'a Pass<'a>,
    pub tuning: Tuning,
    extents: Vec<(BufferId, Extent)>,
    new_scratch: Box<dyn FnMut(&str) -> BufferId + 'a>,
}

impl<'a> Lowering<'a> {
    pub fn new(pass: &'a Pass<'a>, declared: Vec<Access>, new_scratch: NewScratch<'a>) -> Self {
        let extents = declared.iter().map(|access| (access.buffer, access.extent)).collect();
        Self { pass, tuning: Tuning::of(pass.device), extents, new_scratch: Box::new(new_scratch) }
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
        if self.pass.chunk {
            return extent;
        }
        let fixed = extent.fixed + u64::from(extent.per_token) * u64::from(self.pass.capacity);
        Extent { fixed, per_token: 0, ..extent }
    }

    /// Blocks for `per_token` items of each token, `per_block` to a block.
    pub fn blocks(&self, per_token: u32, per_block: u32) -> Count {
        let count = Count { fixed: 0, per_token, divisor: per_block };
        if self.pass.chunk { count } else { Count::fixed(count.at(self.pass.capacity) as u32) }
    }

    /// The columns that a window's products are compiled for.
    pub fn window_tokens(&self) -> u32 {
        self.pass.capacity
    }

    /// Starts a kernel whose body is `kernels/cuda/FILE.cuh`.
    pub fn kernel(&self, name: &'static str, file: &'static str, threads: u32) -> Kernel<'_> {
        Kernel::new(self, name, file, threads)
    }
}
