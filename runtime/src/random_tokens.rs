//! The fixed stream of tokens that benchmarks and checks read, the same as in `tools/bench/peer.py`.

use std::ops::Range;

/// The stream leaves out the special tokens at the end of a large vocabulary.
const ORDINARY_TOKENS: u32 = 248_044;

pub fn tokens(indices: Range<u32>, vocabulary: u32) -> Vec<u32> {
    indices.map(|index| (splitmix64(index.into()) % u64::from(vocabulary.min(ORDINARY_TOKENS))) as u32).collect()
}

fn splitmix64(index: u64) -> u64 {
    let z = (index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ z >> 31
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_stream_is_splitmix64_from_seed_zero() {
        let first: [u64; 2] = [0xE220_A839_7B1D_CDAF, 0x6E78_9E6A_A1B9_65F4];
        assert_eq!(super::tokens(0..2, 248_320), first.map(|z| (z % 248_044) as u32));
        assert_eq!(super::tokens(1..2, 256), [0xF4]);
    }
}
