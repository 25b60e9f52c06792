//! Rotary positions. Angles are taken in f64, since f32 is off by a hundredth of a radian at position 262,143.

use super::scratch::Scratch;
use super::{Fault, Run};
use strata_plan::op::Rope;

pub(super) struct Frequencies<'a> {
    radians: &'a [f64],
    neighbours: bool,
}

impl<'a> Frequencies<'a> {
    /// `radians` has room for each pair.
    pub fn new(rope: &Rope, radians: &'a mut [f64], run: &Run) -> Result<Self, Fault> {
        let factors = run.buffers.read_if::<f32>(rope.factors, radians.len())?;
        let (ratio, mut frequency) = (f64::from(rope.base).powf(-2.0 / f64::from(rope.width)), 1.0);
        for (i, radians) in radians.iter_mut().enumerate() {
            *radians = frequency / factors.map_or(1.0, |factors| f64::from(factors[i]));
            frequency *= ratio;
        }
        Ok(Self { radians, neighbours: rope.neighbours })
    }
}

/// The turn of each pair at one position.
pub(super) struct Rotation<'a> {
    frequencies: &'a Frequencies<'a>,
    sines_and_cosines: &'a mut [[f32; 2]],
}

impl<'a> Rotation<'a> {
    pub fn new<'local: 'a>(frequencies: &'a Frequencies, local: &mut Scratch<'local>) -> Self {
        Self { frequencies, sines_and_cosines: local.take(frequencies.radians.len()) }
    }

    pub fn go_to(&mut self, position: usize) {
        for (pair, radians) in self.sines_and_cosines.iter_mut().zip(self.frequencies.radians) {
            let (sine, cosine) = (position as f64 * radians).sin_cos();
            *pair = [sine as f32, cosine as f32];
        }
    }

    pub fn turn(&self, head: &mut [f32]) {
        let (stride, distance) = if self.frequencies.neighbours { (2, 1) } else { (1, self.sines_and_cosines.len()) };
        for (i, [sine, cosine]) in self.sines_and_cosines.iter().enumerate() {
            let (a, b) = (head[i * stride], head[i * stride + distance]);
            (head[i * stride], head[i * stride + distance]) = (a * cosine - b * sine, a * sine + b * cosine);
        }
    }
}
