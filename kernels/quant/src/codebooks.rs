//! The constant tables of the weight types, which are ggml's (MIT licence).

use super::codebook_entries as entries;
use super::layout::lane;
use strata_plan::WeightType;

pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the E2M1 values.
pub const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
pub const IQ1_LEVELS: [i8; 3] = [-1, 0, 1];
pub const IQ2_LEVELS: [i8; 3] = [8, 25, 43];
pub const IQ3_XXS_LEVELS: [i8; 8] = [4, 12, 20, 28, 36, 44, 52, 62];
pub const IQ3_S_LEVELS: [i8; 8] = [1, 3, 5, 7, 9, 11, 13, 15];

pub static IQ1: Codebook<2048, 8> = Codebook::parse(entries::IQ1, &IQ1_LEVELS);
pub static IQ2_XXS: Codebook<256, 8> = Codebook::parse(entries::IQ2_XXS, &IQ2_LEVELS);
pub static IQ2_XS: Codebook<512, 8> = Codebook::parse(entries::IQ2_XS, &IQ2_LEVELS);
pub static IQ2_S: Codebook<1024, 8> = Codebook::parse(entries::IQ2_S, &IQ2_LEVELS);
pub static IQ3_XXS: Codebook<256, 4> = Codebook::parse(entries::IQ3_XXS, &IQ3_XXS_LEVELS);
pub static IQ3_S: Codebook<512, 4> = Codebook::parse(entries::IQ3_S, &IQ3_S_LEVELS);

pub struct Codebook<const ENTRIES: usize, const WIDTH: usize> {
    pub values: [[i8; WIDTH]; ENTRIES],
    /// Each entry's indices into the levels, as one word of the nibbles coding.
    pub nibbles: [u32; ENTRIES],
    /// The same indices in order, as fields of one size.
    pub fields: [u16; ENTRIES],
}

impl<const ENTRIES: usize, const WIDTH: usize> Codebook<ENTRIES, WIDTH> {
    const fn parse(digits: &str, levels: &[i8]) -> Self {
        let mut book = Self { values: [[0; WIDTH]; ENTRIES], nibbles: [0; ENTRIES], fields: [0; ENTRIES] };
        let bits = 16 / WIDTH;
        let (mut rest, mut entry) = (digits, 0);
        while entry < ENTRIES {
            let (first, others) = rest.split_at(4);
            let Ok(fields) = u32::from_str_radix(first, 16) else { panic!("an entry is not hexadecimal") };
            book.fields[entry] = fields as u16;
            let mut i = 0;
            while i < WIDTH {
                let level = (fields >> (bits * i)) & ((1 << bits) - 1);
                book.values[entry][i] = levels[level as usize];
                book.nibbles[entry] |= level << (8 * lane(i) + 4 * (i / 4));
                i += 1;
            }
            (rest, entry) = (others, entry + 1);
        }
        book
    }
}

/// A type's table as signed bytes, entry after entry. Empty for a type that has none.
pub fn codebook(format: WeightType) -> &'static [u8] {
    bytemuck::cast_slice(match format {
        WeightType::IQ4_NL | WeightType::IQ4_XS => &IQ4_LEVELS,
        WeightType::MXFP4 | WeightType::NVFP4 => &FP4_LEVELS,
        WeightType::IQ1_S | WeightType::IQ1_M => IQ1.values.as_flattened(),
        WeightType::IQ2_XXS => IQ2_XXS.values.as_flattened(),
        WeightType::IQ2_XS => IQ2_XS.values.as_flattened(),
        WeightType::IQ2_S => IQ2_S.values.as_flattened(),
        WeightType::IQ3_XXS => IQ3_XXS.values.as_flattened(),
        WeightType::IQ3_S => IQ3_S.values.as_flattened(),
        _ => &[],
    })
}
