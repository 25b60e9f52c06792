//! Temporary arrays, cut from memory that was allocated at start.

use super::Fault;
use crate::tile::Line;
use bytemuck::Pod;

/// The code that takes an operation's arrays also measures them, by taking them from a counting one.
pub(super) struct Scratch<'a> {
    free: Option<&'a mut [Line]>,
    taken_lines: usize,
}

impl<'a> Scratch<'a> {
    pub fn new(lines: &'a mut [Line]) -> Self {
        Self { free: Some(lines), taken_lines: 0 }
    }

    pub fn at_least(lines: &'a mut [Line], bytes: u64) -> Result<Self, Fault> {
        match size_of_val(lines) as u64 {
            held if held < bytes => Err(Fault::Invalid(format!("it needs {bytes} bytes of workspace and has {held}"))),
            _ => Ok(Self::new(lines)),
        }
    }

    /// Hands out only empty arrays.
    pub fn counting() -> Self {
        Self { free: None, taken_lines: 0 }
    }

    pub fn taken_bytes(&self) -> u64 {
        (self.taken_lines as u64).saturating_mul(size_of::<Line>() as u64)
    }

    /// An array that starts a cache line and holds whatever was there before.
    pub fn take<T: Pod>(&mut self, length: usize) -> &'a mut [T] {
        let bytes = length.saturating_mul(size_of::<T>());
        let lines = bytes.div_ceil(size_of::<Line>());
        self.taken_lines = self.taken_lines.saturating_add(lines);
        let Some(free) = &mut self.free else { return &mut [] };
        let lines = free.split_off_mut(..lines).expect("scratch space was measured beforehand");
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<Line, u8>(lines)[..bytes])
    }
}
