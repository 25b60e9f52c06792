use crate::decode_row;
use crate::simd::{InstructionSet, Supported};
use crate::tile::{Line, Repacked};
use std::collections::HashMap;
use strata_plan::WeightType;
use strata_plan::op::{Shape, WeightLayout};
use strata_quant::layout::{Layout, factor_offset, matrix_bytes};
use strata_quant::{codebook, decode_gguf, repack};

const COLUMNS: u32 = 512;
const FIXTURE: &[u8] = include_bytes!("../../../../tests/fixtures/quant/blocks.gguf");

/// Each tensor's name, and the file from its first byte on.
fn tensors() -> HashMap<String, &'static [u8]> {
    fn take(rest: &mut &'static [u8], bytes: usize) -> &'static [u8] {
        rest.split_off(..bytes).unwrap()
    }
    fn number(rest: &mut &'static [u8], bytes: usize) -> usize {
        take(rest, bytes).iter().rfold(0, |value, &byte| value << 8 | usize::from(byte))
    }
    fn string(rest: &mut &'static [u8]) -> String {
        let length = number(rest, 8);
        String::from_utf8(take(rest, length).to_vec()).unwrap()
    }
    let rest = &mut &FIXTURE[8..];
    let (tensors, keys) = (number(rest, 8), number(rest, 8));
    for _ in 0..keys {
        string(rest);
        assert_eq!(number(rest, 4), 8, "the fixture's values are strings");
        string(rest);
    }
    let mut offsets = Vec::new();
    for _ in 0..tensors {
        let (name, dimensions) = (string(rest), number(rest, 4));
        take(rest, 8 * dimensions + 4);
        offsets.push((name, number(rest, 8)));
    }
    let data = &FIXTURE[(FIXTURE.len() - rest.len()).next_multiple_of(32)..];
    offsets.into_iter().map(|(name, offset)| (name, &data[offset..])).collect()
}

/// The fixture's four rows, and ggml's decoding of them.
fn fixture(format: WeightType) -> (&'static [u8], Vec<f32>) {
    let tensors = tensors();
    let [stored, decoded] = match format {
        WeightType::F32 => ["Q4_K.f32"; 2].map(String::from),
        _ => [format!("{format:?}"), format!("{format:?}.f32")],
    };
    let values = tensors[&decoded].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    (&tensors[&stored][..4 * format.row_bytes(COLUMNS) as usize], values.take(4 * 512).collect())
}

fn repacked(format: WeightType, rows: u32, scaled: bool) -> (Shape, Vec<u8>) {
    let shape = Shape { format, rows, columns: COLUMNS, scaled, layout: WeightLayout::Tiled };
    let mut matrix = vec![0xa5; matrix_bytes(shape) as usize];
    repack(format, COLUMNS, &fixture(format).0.repeat(rows as usize / 4), &mut matrix);
    (shape, matrix)
}

#[test]
fn gguf_blocks_decode_exactly() {
    for format in WeightType::ALL {
        let (blocks, expected) = fixture(format);
        let mut values = vec![f32::NAN; expected.len()];
        decode_gguf(format, blocks, &mut values);
        assert!(values == expected, "{format:?}");
    }
}

#[test]
fn repacked_tiles_decode_exactly_on_every_instruction_set() {
    for format in WeightType::ALL {
        let ((shape, matrix), expected) = (repacked(format, 20, false), fixture(format).1);
        for set in InstructionSet::ALL.into_iter().filter_map(Supported::new) {
            for row in 0..32 {
                let mut lines = vec![Line::ZERO; 512];
                Repacked::new(shape, &matrix).tile(row / 16).expand(set, 0, &mut lines);
                let values: Vec<f32> = lines.iter().map(|line| line.0[row % 16]).collect();
                let expected = if row < 20 { &expected[row % 4 * 512..][..512] } else { &[0.0; 512] };
                assert!(values == expected, "{format:?}, row {row}, {set:?}");
            }
        }
    }
}

/// The fixture has too few indices to reach all of a codebook.
#[test]
fn random_codebook_entries_decode_exactly_on_every_instruction_set() {
    use WeightType::*;
    for format in [IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S] {
        let (shape, matrix, rows) = super::Bench::default().weights(format, 512, COLUMNS);
        for set in InstructionSet::ALL.into_iter().filter_map(Supported::new) {
            for (row, expected) in rows.iter().enumerate() {
                let mut values = vec![f32::NAN; expected.len()];
                Repacked::new(shape, &matrix).decode_row(set, row, &mut values);
                assert!(values == *expected, "{format:?}, row {row}, {set:?}");
            }
        }
    }
}

/// Stored packs and cubins rely on these bytes. Another arrangement must be another [`WeightLayout`].
#[test]
fn the_released_layout_never_changes() {
    let bytes = WeightType::ALL[..25].iter().flat_map(|&format| repacked(format, 20, false).1);
    assert_eq!(blake3::hash(&bytes.collect::<Vec<_>>()).to_hex()[..16], *"65bdac50bef77794");
}

#[test]
fn a_row_includes_the_factor() {
    let (shape, mut matrix) = repacked(WeightType::NVFP4, 20, true);
    matrix[factor_offset(shape) as usize..][..4].copy_from_slice(&0.5f32.to_le_bytes());
    let mut row = [0.0; 512];
    decode_row(shape, &matrix, 17, &mut row);
    assert!(row.iter().zip(&fixture(shape.format).1[512..]).all(|(value, plain)| *value == plain * 0.5));
}

#[test]
fn repacking_adds_at_most_three_percent() {
    for format in WeightType::ALL {
        let tile_bytes = Layout::of(format).planes(COLUMNS).tile_bytes as u64;
        assert!(100 * tile_bytes <= 103 * 16 * format.row_bytes(COLUMNS), "{format:?}");
    }
}

#[test]
fn codebooks_are_the_published_ones() {
    use WeightType::*;
    let published: serde_json::Value =
        serde_json::from_str(include_str!("../../../../tests/fixtures/quant/codebooks.json")).unwrap();
    let names = ["iq1", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4", "fp4"];
    for (name, format) in names.into_iter().zip([IQ1_S, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, MXFP4]) {
        let entries = published[name].as_array().unwrap().iter();
        let values = entries.flat_map(|entry| entry.as_array().map_or(std::slice::from_ref(entry), Vec::as_slice));
        assert!(values.map(|value| value.as_i64().unwrap() as u8).eq(codebook(format).iter().copied()), "{name}");
    }
}
