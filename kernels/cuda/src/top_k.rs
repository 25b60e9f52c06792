//! The device's part of sampling: the best logits of each row.

use super::lowering::Lowering;
use super::{Calls, Lower};
use strata_plan::Extent;
use strata_plan::abi::{self, TOP_K};
use strata_plan::op::TopK;

const SEGMENT: u32 = 64;

impl Lower for TopK {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        let segments = self.vocabulary.div_ceil(SEGMENT);
        let stride = segments.next_multiple_of(4);
        let candidates = TOP_K as u32 * SEGMENT;
        let maxima = lowering.scratch("segment maxima", Extent::per_token(4 * stride));
        let sums = lowering.scratch("segment sums", Extent::per_token(4 * stride));
        let kernel = |name, file, threads| {
            lowering
                .kernel(name, file, threads)
                .constant("VOCABULARY", self.vocabulary)
                .constant("SEGMENT", SEGMENT)
                .constant("SEGMENT_STRIDE", stride)
                .read("LOGITS", self.logits)
        };
        let summarise = kernel("shortlist_segments", "top_k_segments", 256)
            .write("MAXIMA", maxima)
            .write("SUMS", sums)
            .launch(stride.div_ceil(32), lowering.blocks(1, 1), 1)?;
        let choose = kernel("shortlist", "top_k", 1024)
            .read("MAXIMA", maxima)
            .read("SUMS", sums)
            .write("OUTPUT", self.output)
            .selection_room(segments.max(candidates))
            .shared("LISTS", 8 * TOP_K as u32)
            .shared("KEYS", 4 * candidates)
            .shared("RESULT", size_of::<abi::TopK>() as u32)
            .launch(lowering.blocks(1, 1), 1, 1)?;
        Ok(vec![summarise, choose])
    }
}
