//! An image in memory, and the few things that are done to one.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

/// Red, green and blue of 8 bits, row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pixels {
    pub width: u32,
    pub height: u32,
    pub rgb: Vec<u8>,
}

impl Pixels {
    /// From grey or RGB, with or without alpha, which is blended onto white.
    pub(crate) fn from_samples(width: u32, height: u32, mut samples: Vec<u8>) -> Self {
        let count = width as usize * height as usize;
        let blend = |value: u8, alpha: u8| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8;
        let rgb = match samples.len() / count {
            1 => samples.iter().map(|&grey| [grey; 3]).collect::<Vec<_>>().into_flattened(),
            2 => {
                samples.chunks_exact(2).map(|pixel| [blend(pixel[0], pixel[1]); 3]).collect::<Vec<_>>().into_flattened()
            }
            3 => samples,
            _ => {
                for index in 0..count {
                    let [red, green, blue, alpha] = samples.as_chunks().0[index];
                    samples.as_chunks_mut().0[index] = [blend(red, alpha), blend(green, alpha), blend(blue, alpha)];
                }
                samples.truncate(3 * count);
                samples.shrink_to_fit();
                samples
            }
        };
        Self { width, height, rgb }
    }

    /// Of one row, from column `left` on.
    pub fn row(&self, top: u32, left: u32, width: u32) -> &[u8] {
        &self.rgb[3 * (top as usize * self.width as usize + left as usize)..][..3 * width as usize]
    }

    pub(crate) fn on_white(self, (width, height): (u32, u32), left: u32, top: u32) -> Self {
        if (width, height) == (self.width, self.height) {
            return self;
        }
        let mut rgb = vec![255; 3 * width as usize * height as usize];
        for (y, row) in (0..self.height).zip(rgb.chunks_mut(3 * width as usize).skip(top as usize)) {
            row[3 * left as usize..][..3 * self.width as usize].copy_from_slice(self.row(y, 0, self.width));
        }
        Self { width, height, rgb }
    }

    pub(crate) fn square(&self, left: u32, top: u32, side: u32) -> Self {
        let rows: Vec<_> = (top..top + side).map(|y| self.row(y, left, side)).collect();
        Self { width: side, height: side, rgb: rows.concat() }
    }

    /// As Pillow would the image turned upright by its EXIF orientation: the width first, then the height. The turn
    /// itself comes last, when the image is small.
    pub(crate) fn resized(&self, orientation: u32, (width, height): (u32, u32), filter: FilterType) -> Self {
        let resized = match orientation {
            ..=4 => self.convolved(width, self.height, filter).convolved(width, height, filter),
            _ => self.convolved(self.width, width, filter).convolved(height, width, filter),
        };
        resized.upright(orientation)
    }

    fn convolved(&self, width: u32, height: u32, filter: FilterType) -> Self {
        let mut rgb = vec![0; 3 * width as usize * height as usize];
        let from = TypedImageRef::<U8x3>::from_buffer(self.width, self.height, &self.rgb).expect("it has its pixels");
        let mut to = TypedImage::<U8x3>::from_buffer(width, height, &mut rgb).expect("it has its pixels");
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        Resizer::new().resize_typed(&from, &mut to, &options).expect("nothing is cropped");
        Self { width, height, rgb }
    }

    fn upright(self, orientation: u32) -> Self {
        if orientation == 1 {
            return self;
        }
        let (transposed, from_right, from_bottom) =
            (orientation > 4, matches!(orientation, 2 | 3 | 7 | 8), matches!(orientation, 3 | 4 | 6 | 7));
        let (width, height) = if transposed { (self.height, self.width) } else { (self.width, self.height) };
        let mut rgb = Vec::with_capacity(self.rgb.len());
        for (x, y) in (0..height).flat_map(|y| (0..width).map(move |x| if transposed { (y, x) } else { (x, y) })) {
            let left = if from_right { self.width - 1 - x } else { x };
            rgb.extend_from_slice(self.row(if from_bottom { self.height - 1 - y } else { y }, left, 1));
        }
        Self { width, height, rgb }
    }
}
