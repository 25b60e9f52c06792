//! A run's rows together with the ring of those before it.

use super::vector::row;
use super::{Fault, Run};
use std::ops::Range;
use strata_plan::BufferId;

pub(super) struct Ring<'a> {
    ring: &'a mut [f32],
    length: usize,
    width: usize,
    fresh: &'a [f32],
    position: usize,
}

impl<'a> Ring<'a> {
    /// `fresh` has a row for each of the run's tokens.
    pub fn new(ring: BufferId, length: u32, width: usize, fresh: &'a [f32], run: &Run<'a>) -> Result<Self, Fault> {
        let length = length as usize;
        Ok(Self { ring: run.buffers.write(ring, length * width)?, length, width, fresh, position: run.position })
    }

    pub fn at(&self, position: usize) -> &[f32] {
        match position.checked_sub(self.position) {
            Some(token) => row(self.fresh, self.width, token),
            None => row(self.ring, self.width, position % self.length),
        }
    }

    /// Convolves some channels over time, up to one of the run's tokens. `weights` is `[channels][taps]`.
    pub fn convolve(&self, weights: &[f32], dilation: usize, token: usize, channels: Range<usize>, out: &mut [f32]) {
        let taps = weights.len() / self.width;
        out.fill(0.0);
        for tap in 0..taps {
            let Some(position) = (self.position + token).checked_sub((taps - 1 - tap) * dilation) else { continue };
            let weights = weights[channels.start * taps..].chunks_exact(taps);
            for ((out, value), weights) in out.iter_mut().zip(&self.at(position)[channels.clone()]).zip(weights) {
                *out += weights[tap] * value;
            }
        }
    }

    /// Keeps the run's last rows.
    pub fn store(self) {
        for (token, row) in self.fresh.chunks(self.width).enumerate().rev().take(self.length) {
            self.ring[(self.position + token) % self.length * self.width..][..self.width].copy_from_slice(row);
        }
    }
}
