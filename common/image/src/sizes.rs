//! The size to which an image is resized. All sizes are a width and a height.

/// In tokens of `side` pixels: about the image's own size, with from `least` to `most` of them.
pub(crate) fn by_area((width, height): (u32, u32), side: u32, least: u32, most: u32) -> (u32, u32) {
    let (width, height, side) = (f64::from(width), f64::from(height), f64::from(side));
    let both = |tokens: &dyn Fn(f64) -> f64| (tokens(width), tokens(height));
    let mut size = both(&|length| (length / side).round_ties_even());
    if size.0 * size.1 < least.into() {
        let scale = (side * side * f64::from(least) / (width * height)).sqrt();
        size = both(&|length| (length * scale / side).ceil());
    }
    if size.0 * size.1 > most.into() {
        let scale = (width * height / (side * side * f64::from(most))).sqrt();
        size = both(&|length| (length / scale / side).floor().max(1.0));
    }
    // A sliver is still a whole token wide, so its length has to give way.
    ((size.0 as u32).min(most), (size.1 as u32).min(most))
}

/// In pixels: the longer side is `longest`, and the other keeps the ratio, rounded down and then up to an even number.
pub(crate) fn by_longest((width, height): (u32, u32), longest: u32) -> (u32, u32) {
    let ratio = f64::from(width) / f64::from(height);
    let even = |length: f64| (length as u32).next_multiple_of(2).clamp(1, longest);
    if width >= height {
        (longest, even(f64::from(longest) / ratio))
    } else {
        (even(f64::from(longest) * ratio), longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_as_transformers_does() {
        for (size, most, tokens) in [
            ((384, 192), 1024, (12, 6)),
            ((208, 421), 1024, (6, 13)),
            ((100, 75), 1024, (10, 7)),
            ((1920, 1080), 1024, (42, 24)),
            ((8000, 6000), 1024, (36, 27)),
            ((1080, 30_000), 1024, (6, 168)),
        ] {
            assert_eq!(by_area(size, 32, 64, most), tokens, "{size:?}");
        }
        assert_eq!([(300, 100), (333, 1000)].map(|size| by_longest(size, 2048)), [(2048, 682), (682, 2048)]);
    }

    #[test]
    fn no_shape_gets_no_tokens_or_too_many() {
        let sides = [1, 2, 15, 16, 17, 47, 100, 257, 1000, 4097, 65_536];
        for size in sides.into_iter().flat_map(|width| sides.map(|height| (width, height))) {
            for most in [1, 7, 64, 65, 1024, 16_384] {
                let (columns, rows) = by_area(size, 32, most.min(64), most);
                assert!((1..=most).contains(&(columns * rows)), "{size:?} in {most}: {columns} by {rows}");
            }
        }
    }
}
