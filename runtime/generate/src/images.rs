//! Images in a prompt: from the template's one token for each to the rows that the model reads.

use crate::Error;
use std::sync::Arc;
use strata_image::{Image, MAX_IMAGES};
use strata_text::{Rendered, Tokenizer};

/// Gives each image's tiles one `token` apiece, in place of the one that the template wrote for the image.
pub(crate) fn mark_tiles(
    rendered: &mut Rendered,
    tokenizer: &Tokenizer,
    token: u32,
    images: &[Arc<Image>],
) -> Result<(), Error> {
    if images.len() > MAX_IMAGES {
        return Err(Error::Usage(format!(
            "the conversation has {} images, and the most is {MAX_IMAGES}",
            images.len()
        )));
    }
    let spelling = String::from_utf8_lossy(tokenizer.bytes(token));
    let markups: Vec<_> = images.iter().map(|image| image.markup(&spelling)).collect();
    rendered.replace_markup(&spelling, &markups).map_err(|found| {
        Error::Usage(format!(
            "the conversation has {} images, and this model's chat template writes {spelling} {found} times; \
             it may not show images in such messages",
            images.len()
        ))
    })
}

/// Puts each tile's rows in the place of its `token`.
pub(crate) fn with_rows(tokens: Vec<u32>, token: u32, images: &[Arc<Image>]) -> Vec<u32> {
    let (mut tiles, mut prompt) = (images.iter().flat_map(|image| &image.tiles), Vec::new());
    for own in tokens {
        match (own == token).then(|| tiles.next()).flatten() {
            Some(tile) => prompt.extend(tile.tokens()),
            None => prompt.push(own),
        }
    }
    prompt
}
