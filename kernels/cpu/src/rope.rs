//! Rotary positions. Angles are taken in f64, since f32 is off by a hundredth of a radian at position 262,143.

use super::scratch::Scratch;
use super::{Fault, Run};
use strata_plan::op::Rope;

pub(super) struct Frequencies<'a> {
    rope: &'a Rope,
    factors: Option<&'a [f32]>,
}

impl<'a> Frequencies<'a> {
    pub fn new<'run: 'a>(rope: &'a Rope, run: &Run<'run>) -> Result<Self, Fault> {
        Ok(Self { rope, factors: run.buffers.read_if(rope.factors, rope.pairs.len())? })
    }
}

/// The angle of each pair for one token.
pub(super) struct Rotation<'a> {
    frequencies: &'a Frequencies<'a>,
    sines_and_cosines: &'a mut [[f32; 2]],
}

impl<'a> Rotation<'a> {
    pub fn new<'local: 'a>(frequencies: &'a Frequencies, local: &mut Scratch<'local>) -> Self {
        Self { frequencies, sines_and_cosines: local.take(frequencies.rope.pairs.len()) }
    }

    pub fn go_to(&mut self, positions: [u32; 3]) {
        let Frequencies { rope, factors } = self.frequencies;
        for (i, (out, pair)) in self.sines_and_cosines.iter_mut().zip(&rope.pairs).enumerate() {
            let frequency = pair.frequency / factors.map_or(1.0, |factors| f64::from(factors[i]));
            let (sine, cosine) = (f64::from(positions[pair.axis as usize]) * frequency).sin_cos();
            *out = [rope.magnitude * sine as f32, rope.magnitude * cosine as f32];
        }
    }

    pub fn rotate(&self, head: &mut [f32]) {
        let (stride, distance) =
            if self.frequencies.rope.interleaved { (2, 1) } else { (1, self.sines_and_cosines.len()) };
        for (i, [sine, cosine]) in self.sines_and_cosines.iter().enumerate() {
            let (a, b) = (head[i * stride], head[i * stride + distance]);
            (head[i * stride], head[i * stride + distance]) = (a * cosine - b * sine, a * sine + b * cosine);
        }
    }
}
