//! What several operations are made of.

use crate::{BufferId, WeightType};

/// A repacked matrix's type and size. It maps `columns` inputs, a multiple of 32, to `rows` outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub format: WeightType,
    pub rows: u32,
    pub columns: u32,
    /// An f32 that multiplies every value follows the matrix.
    pub scaled: bool,
    pub layout: WeightLayout,
}

/// How a repacked matrix's bits are arranged. Stored cubins and packs rely on it, so a released one never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightLayout {
    /// Tiles of 16 rows, as `docs/weight-layouts.md` gives them.
    Tiled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    pub buffer: BufferId,
    pub shape: Shape,
}

/// f32 `[T][streams][width]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Residual {
    pub buffer: BufferId,
    pub streams: u32,
    pub width: u32,
}

impl Residual {
    pub fn channels(self) -> u32 {
        self.streams * self.width
    }
}

/// How a block's result `y` joins the residual: `x[c] += scale * weights[c] * y`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Update {
    pub residual: Residual,
    /// f32 `[T][streams]`; all 1 if absent.
    pub weights: Option<BufferId>,
    pub scale: f32,
}

/// A matrix and the f32 `[T][rows]` buffer that gets what comes of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Projection {
    pub matrix: Matrix,
    pub output: BufferId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Sigmoid,
    Silu,
}

/// Rotates a head's first components in pairs, and multiplies those by `magnitude`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub pairs: Vec<RopePair>,
    /// Pairs are `(2 i, 2 i + 1)` and not `(i, i + width / 2)`.
    pub interleaved: bool,
    pub magnitude: f32,
    /// A weight that divides each pair's frequency.
    pub factors: Option<BufferId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopePair {
    /// Radians for each position.
    pub frequency: f64,
    /// Which of a row's three rope positions it follows: time, height or width.
    pub axis: u32,
}

impl RopePair {
    /// Drops the frequency's last bits, in which maths libraries differ, so that a plan is the same wherever it is built.
    pub fn new(frequency: f64, axis: u32) -> Self {
        Self { frequency: f64::from_bits((frequency.to_bits() + (1 << 11)) >> 12 << 12), axis }
    }
}

impl Rope {
    /// Pair `i` has the frequency `base^(-2 i / width)`, and follows time.
    pub fn new(width: u32, base: f32, interleaved: bool) -> Self {
        let pair = |i: u32| RopePair::new(f64::from(base).powf(-2.0 * f64::from(i) / f64::from(width)), 0);
        Self { pairs: (0..width / 2).map(pair).collect(), interleaved, magnitude: 1.0, factors: None }
    }

    /// The components that it rotates.
    pub fn width(&self) -> u32 {
        2 * self.pairs.len() as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvFormat {
    F16,
    /// Signed bytes, then for every 32 an f16 scale, their largest magnitude over 127.
    Int8,
    /// Nibbles, then for every 32 an f16 scale, their value of largest magnitude over -8. A value is the scale times
    /// its nibble less 8. Each 32-bit word holds eight: the even ones in its low half, and the odd ones in its high half.
    ///
    /// Keys and queries are first multiplied by the orthonormal Hadamard matrix, in runs of [`Self::hadamard_width`].
    /// That keeps their products, and spreads a key's few large components over all.
    Q4,
}

impl KvFormat {
    pub fn row_bytes(self, head_width: u32) -> u32 {
        match self {
            Self::F16 => 2 * head_width,
            Self::Int8 => (head_width + head_width / 16).next_multiple_of(16),
            Self::Q4 => (head_width / 2 + head_width / 16).next_multiple_of(4),
        }
    }

    /// The size of the Hadamard matrix for keys and queries, which is 1 if they are left alone.
    pub fn hadamard_width(self, head_width: u32) -> u32 {
        if self == Self::Q4 { head_width & head_width.wrapping_neg() } else { 1 }
    }
}
