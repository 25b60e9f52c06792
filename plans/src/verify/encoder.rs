//! The image encoder: its operations' rules, and its agreement with the plan's [`Vision`].

use super::needs::{Extent, HALF, Needs, WORD, bytes};
use super::operations::Rules;
use super::shapes::{positive, takes};
use super::{Verdict, buffer, place};
use crate::op::{Affine, Epilogue, LayerNorm, PatchAttention, PositionEmbedding};
use crate::{MAX_IMAGE_SIDE, MAX_IMAGE_TOKENS, Mode, Place, Plan, ProgramKind, Resizing, Role, Vision};

const MOST_MERGED: u32 = 16;
const LARGEST_PATCH: u32 = 64;
const MOST_TILES_A_SIDE: u32 = 16;

/// Needs every buffer to be in an arena that exists.
pub(super) fn check(plan: &Plan) -> Verdict {
    let (encoders, others): (Vec<_>, Vec<_>) = plan.programs.iter().partition(|each| each.kind == ProgramKind::Encode);
    let expected = usize::from(plan.vision.is_some());
    require!(encoders.len() == expected, Structure, "it has {} image encoders, and needs {expected}", encoders.len());
    let Some(vision @ Vision { token, patch, merge, width, ports, .. }) = &plan.vision else { return Ok(()) };
    let known = plan.text.vocabulary.tokens.is_empty() || (*token as usize) < plan.text.vocabulary.tokens.len();
    require!(known && *token < plan.model.vocabulary, Structure, "its image token {token} is past the vocabulary");
    require!(
        (1..=LARGEST_PATCH).contains(patch) && (1..=MOST_MERGED).contains(merge) && *width > 0,
        Structure,
        "its image tokens are {merge} patches of {patch} pixels a side, with {width} values"
    );
    let sound = match vision.resizing {
        Resizing::Area { least, most } => (1..=most).contains(&least) && most <= MAX_IMAGE_TOKENS,
        Resizing::Tiles { side, longest } => {
            (1..=MAX_IMAGE_SIDE / MOST_TILES_A_SIDE).contains(&side)
                && side.is_multiple_of(vision.token_side())
                && (1..=MOST_TILES_A_SIDE * side).contains(&longest)
        }
    };
    require!(sound, Structure, "it cannot resize images by {:?}", vision.resizing);
    let (tokens, capacity) = (vision.tile_tokens(), encoders[0].capacity);
    require!(tokens == capacity, Structure, "its images have up to {tokens} tokens, and its encoder takes {capacity}");

    let most_rows = others.iter().map(|program| program.capacity).max().unwrap_or(0);
    for (name, id, needed) in [
        ("pixels", ports.pixels, bytes!(HALF, tokens, merge * merge, vision.patch_values())),
        ("encoded image", ports.encoded, bytes!(HALF, tokens, *width)),
        ("image embeddings", ports.embeddings, bytes!(HALF, most_rows, *width)),
    ] {
        let port = buffer(plan, id).map_err(|error| error.within(format!("the port for {name}")))?;
        require!(port.bytes >= needed, Bounds, "the port for {name} has {} bytes, and needs {needed}", port.bytes);
        require!(port.role == Role::Exchange, Role, "the port for {name}, {}, has the wrong role", port.name);
        require!(matches!(place(plan, port), Place::Host | Place::Pinned), Owner, "{} is not on the host", port.name);
    }
    Ok(())
}

fn padded(values: u64) -> u64 {
    values.div_ceil(32).saturating_mul(32)
}

impl Rules for LayerNorm {
    fn check_shapes(&self) -> Verdict {
        let &Self { width, stride, .. } = self;
        require!(width <= stride, Operation, "it stores {width} values in {stride}");
        positive(&[("count of patches", self.patches), ("width", width)])
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.input(self.input, bytes!(WORD, self.patches, self.width));
        needs.weights([self.weight, self.bias], bytes!(WORD, self.width));
        needs.output(self.output, bytes!(HALF, self.patches, self.stride));
    }
}

impl Rules for Affine {
    fn check_shapes(&self) -> Verdict {
        positive(&[("count of patches", self.patches)])?;
        takes("the matrix", self.matrix.shape, self.matrix.shape.columns.into())
    }

    fn add_needs(&self, needs: &mut Needs) {
        let (patches, shape) = (self.patches, self.matrix.shape);
        needs.input(self.input, bytes!(HALF, patches, shape.columns));
        needs.matrices([self.matrix]);
        needs.weights(self.bias, bytes!(WORD, shape.rows));
        match self.epilogue {
            Epilogue::Store => needs.output(self.output, bytes!(WORD, patches, shape.rows)),
            Epilogue::Add => needs.add(self.output, Mode::Update, Extent::PerRow(bytes!(WORD, patches, shape.rows))),
            Epilogue::Narrow | Epilogue::Gelu | Epilogue::GeluTanh => {
                needs.output(self.output, bytes!(HALF, patches, padded(shape.rows.into())))
            }
        }
    }
}

impl Rules for PositionEmbedding {
    fn check_shapes(&self) -> Verdict {
        let values = bytes!(self.side, self.side, self.width);
        require!(values <= 1 << 30, Wrap, "its table has {values} values");
        positive(&[("side of a token", self.merge), ("width", self.width), ("table's side", self.side)])
    }

    fn add_needs(&self, needs: &mut Needs) {
        needs.weights([self.table], bytes!(WORD, self.side, self.side, self.width));
        needs.add(self.residual, Mode::Update, Extent::PerRow(bytes!(WORD, self.merge, self.merge, self.width)));
    }
}

impl Rules for PatchAttention {
    fn check_shapes(&self) -> Verdict {
        let (rope, width) = (&self.rope, self.head_width);
        require!(rope.pairs.len() <= width as usize / 2, Operation, "it rotates more than a head's {width} values");
        let plain = rope.factors.is_none() && !rope.interleaved && rope.magnitude == 1.0;
        let in_plane = rope.pairs.iter().all(|pair| matches!(pair.axis, 1 | 2) && pair.frequency.is_finite());
        require!(plain && in_plane, Operation, "its rope is not a plain one of height and width");
        positive(&[("side of a token", self.merge), ("count of heads", self.heads), ("head width", width)])
    }

    fn add_needs(&self, needs: &mut Needs) {
        let width = bytes!(self.heads, self.head_width);
        needs.input(self.qkv, bytes!(WORD, self.merge, self.merge, 3u32, width));
        needs.output(self.output, bytes!(HALF, self.merge, self.merge, padded(width)));
    }
}
