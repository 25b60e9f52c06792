//! The device's part of sampling: the best logits of each row.

use super::Calls;
use super::lowering::Lowering;
use strata_plan::Extent;
use strata_plan::abi::{self, SHORTLIST_LENGTH};
use strata_plan::op::Shortlist;

const SEGMENT: u32 = 64;

pub fn lower(lowering: &mut Lowering, op: &Shortlist) -> Calls {
    let segments = op.vocabulary.div_ceil(SEGMENT);
    let stride = segments.next_multiple_of(4);
    let candidates = SHORTLIST_LENGTH as u32 * SEGMENT;
    let maxima = lowering.scratch("segment maxima", Extent::per_token(4 * stride));
    let sums = lowering.scratch("segment sums", Extent::per_token(4 * stride));
    let kernel = |name, threads| {
        lowering
            .kernel(name, name, threads)
            .constant("VOCABULARY", op.vocabulary)
            .constant("SEGMENT", SEGMENT)
            .constant("SEGMENT_STRIDE", stride)
            .read("LOGITS", op.logits)
    };
    let summarise = kernel("shortlist_segments", 256).write("MAXIMA", maxima).write("SUMS", sums).launch(
        stride.div_ceil(32),
        lowering.blocks(1, 1),
        1,
    )?;
    let choose = kernel("shortlist", 1024)
        .read("MAXIMA", maxima)
        .read("SUMS", sums)
        .write("OUTPUT", op.output)
        .selection_room(segments.max(candidates))
        .shared("LISTS_AT", 8 * SHORTLIST_LENGTH as u32)
        .shared("KEYS_AT", 4 * candidates)
        .shared("RESULT_AT", size_of::<abi::Shortlist>() as u32)
        .launch(lowering.blocks(1, 1), 1, 1)?;
    Ok(vec![summarise, choose])
}
