//! The operations of an image encoder.

use super::attention::rope_tables;
use super::flash::Flash;
use super::gemm;
use super::lowering::Lowering;
use super::{Calls, Lower, require_at_most, require_multiple};
use strata_plan::op::{Affine, Epilogue, LayerNorm, PatchAttention, PositionEmbedding, Rope, RopePair, padded};
use strata_plan::{Extent, Mode};
use strata_quant::layout::tiles;

/// For a block that takes one patch, four values to a thread.
fn threads(width: u32) -> u32 {
    let quads = width.div_ceil(4);
    quads.div_ceil(quads.div_ceil(320)).next_multiple_of(32)
}

impl Lower for LayerNorm {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        require_multiple("the encoder's width", self.width, 4)?;
        require_multiple("the stride of a patch", self.stride, 4)?;
        let call = lowering
            .kernel("layer_norm", "encoder/layer_norm", threads(self.width))
            .constant("WIDTH", self.width)
            .constant("STRIDE", self.stride)
            .float("EPSILON", self.epsilon)
            .shared("ROOM", threads(self.width) / 8)
            .read("INPUT", self.input)
            .read("WEIGHT", self.weight)
            .read("BIAS", self.bias)
            .write("OUTPUT", self.output)
            .launch(lowering.blocks(self.patches, 1), 1, 1)?;
        Ok(vec![call])
    }
}

impl Lower for Affine {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        let (shape, epilogue) = (self.matrix.shape, self.epilogue);
        require_multiple("the outputs of a layer of the encoder", shape.rows, 2)?;
        let config = lowering.tuning.dense_gemm(&[shape], tiles(shape).div_ceil(2));
        let call = gemm::in_order(gemm::kernel(lowering, "affine", "encoder/affine", config, false), self.patches)
            .matrix("Weights", "WEIGHTS", self.matrix)
            .flops(2 * u64::from(self.patches - 1) * u64::from(shape.rows) * u64::from(shape.columns))
            .line(format_args!("constexpr enum {{ Store, Add, Narrow, Gelu, GeluTanh }} EPILOGUE = {epilogue:?};"))
            .note(format_args!("{epilogue:?}"))
            .constant("STRIDE", self.stride())
            .read("INPUT", self.input)
            .read("BIAS", self.bias)
            .argument("OUTPUT", Some(self.output), if epilogue == Epilogue::Add { Mode::Update } else { Mode::Write })
            .launch(tiles(shape).div_ceil(2 * config.warps), lowering.blocks(self.patches, config.tokens), 1)?;
        Ok(vec![call])
    }
}

impl Lower for PositionEmbedding {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        require_multiple("the encoder's width", self.width, 4)?;
        let call = lowering
            .kernel("patch_positions", "encoder/positions", threads(self.width))
            .constant("MERGE", self.merge)
            .constant("SIDE", self.side)
            .constant("WIDTH", self.width)
            .read("TABLE", self.table)
            .update("RESIDUAL", self.residual)
            .launch(lowering.blocks(self.merge.pow(2), 1), 1, 1)?;
        Ok(vec![call])
    }
}

impl Lower for PatchAttention {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        let &Self { merge, heads, head_width: true_width, .. } = self;
        require_multiple("the width of the encoder's heads", true_width, 2)?;
        require_at_most("the width of the encoder's heads", true_width, 256)?;
        let (patches, head_width, pairs) =
            (merge * merge, true_width.next_multiple_of(8), self.rope.pairs.len() as u32);
        let ready = lowering.scratch("rotated heads", Extent::per_token(2 * patches * 3 * heads * head_width));
        let sizes = format!(
            "constexpr u32 MERGE = {merge}, HEADS = {heads}, TRUE_WIDTH = {true_width}, HEAD_WIDTH = {head_width};"
        );
        // C++ has no empty arrays.
        let listed = self.rope.pairs.iter().copied().chain((pairs == 0).then(|| RopePair::new(0.0, 0)));
        let rotate = lowering
            .kernel("patch_heads", "encoder/heads", 256)
            .line(&sizes)
            .constant("PAIRS", pairs)
            .line(rope_tables(&Rope { pairs: listed.collect(), ..self.rope.clone() }))
            .shared("ANGLES", 8 * pairs)
            .read("QKV", self.qkv)
            .write("READY", ready)
            .launch(lowering.blocks(patches, 1), 1, 1)?;

        let most_keys = patches * lowering.pass.capacity;
        let flash =
            Flash { head_width, key_heads: heads, rows_per_token: patches, most_keys, entry_bytes: 4 * head_width };
        let attend = flash
            .kernel(lowering, "attend_patches", "encoder/attend", 1.0 / (true_width as f32).sqrt())
            .line(&sizes)
            .constant("STRIDE", padded(heads * true_width))
            .read("READY", ready)
            .write("OUTPUT", self.output);
        Ok([vec![rotate], flash.launch(lowering, attend)?].concat())
    }
}
