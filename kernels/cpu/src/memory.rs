//! The buffers of one step, as checked slices.

use super::Fault;
use crate::tile::Repacked;
use bytemuck::Pod;
use std::cell::Cell;
use strata_plan::abi::{Control, Row};
use strata_plan::op::Matrix;
use strata_plan::{Access, BufferId, Mode, Operand, Size};
use strata_quant::layout::matrix_bytes;

/// A step's declared accesses, and where each one starts.
pub struct Memory<'a> {
    accesses: &'a [Access],
    addresses: &'a [*mut u8],
}

impl<'a> Memory<'a> {
    /// `addresses[i]` is the first byte of `accesses[i]`: arena, plus buffer offset, plus access offset.
    ///
    /// # Safety
    /// During each run that is given this, every access must be valid for its extent at that run's control
    /// record, and writable unless its mode is `Read`. Nothing else may write those bytes, or read the writable ones.
    pub unsafe fn new(accesses: &'a [Access], addresses: &'a [*mut u8]) -> Self {
        assert_eq!(accesses.len(), addresses.len());
        Self { accesses, addresses }
    }
}

/// A step's memory during one run. Lengths count elements.
pub(super) struct Buffers<'a> {
    memory: &'a Memory<'a>,
    control: Control,
    operands: &'a [Operand],
    /// Slices start at this row, in its sequence's state, and at that sequence's position 0.
    first: Row,
    /// A bit for each writable access that has been handed out.
    lent: Cell<u128>,
}

impl<'a> Buffers<'a> {
    pub fn new(memory: &'a Memory, control: Control, operands: &'a [Operand], first: Row) -> Self {
        Self { memory, control, operands, first, lent: Cell::new(0) }
    }

    fn declared_bytes(&self, access: usize) -> u64 {
        self.memory.accesses[access].extent.at(self.control.start, self.control.tokens)
    }

    fn offset(&self, buffer: BufferId) -> u64 {
        match self.operands.iter().find(|operand| operand.buffer == buffer).map(|operand| operand.size) {
            Some(Size::PerRow(bytes)) => u64::from(self.first.first) * u64::from(bytes),
            Some(Size::PerSequence(bytes)) => u64::from(self.first.sequence) * bytes,
            Some(Size::PerSpan { bytes, span }) => u64::from(self.first.base() / span) * u64::from(bytes),
            Some(Size::Fixed(_) | Size::Matrix(_) | Size::Experts { .. }) | None => 0,
        }
    }

    /// The access that covers `length` elements of `buffer`, and their address.
    fn find<T>(&self, buffer: BufferId, writable: bool, length: usize) -> Result<(usize, *mut T), Fault> {
        let accesses = self.memory.accesses.iter().enumerate().take(u128::BITS as usize);
        let fitting = accesses.filter(|(_, access)| access.buffer == buffer && (access.mode != Mode::Read) == writable);
        let widest = fitting.map(|(index, _)| (self.declared_bytes(index), index)).max();
        let offset = self.offset(buffer);
        let end = (length as u64).saturating_mul(size_of::<T>() as u64).saturating_add(offset);
        let Some((_, index)) = widest.filter(|&(declared, _)| end <= declared) else {
            return Err(Fault::Bounds { buffer, end, declared: widest.map_or(0, |(declared, _)| declared) });
        };
        match self.memory.addresses[index].wrapping_add(offset as usize).cast::<T>() {
            _ if length == 0 => Ok((index, std::ptr::dangling_mut())),
            address if address.is_aligned() => Ok((index, address)),
            _ => Err(Fault::Invalid(format!("buffer {} is not aligned to {} bytes", buffer.0, align_of::<T>()))),
        }
    }

    pub fn read<T: Pod>(&self, buffer: BufferId, length: usize) -> Result<&'a [T], Fault> {
        let (_, address) = self.find(buffer, false, length)?;
        // SAFETY: the elements lie within a declared access, and `write` lends nothing that overlaps another.
        Ok(unsafe { std::slice::from_raw_parts(address, length) })
    }

    pub fn read_if<T: Pod>(&self, buffer: Option<BufferId>, length: usize) -> Result<Option<&'a [T]>, Fault> {
        buffer.map(|buffer| self.read(buffer, length)).transpose()
    }

    pub fn write<T: Pod>(&self, buffer: BufferId, length: usize) -> Result<&'a mut [T], Fault> {
        let (index, address) = self.find(buffer, true, length)?;
        let bytes = |access: usize| {
            let start = self.memory.addresses[access].addr() as u64;
            start..start.saturating_add(self.declared_bytes(access))
        };
        let own = bytes(index);
        let mut others = (0..self.memory.accesses.len()).filter(|&other| other != index).map(bytes);
        let lent = self.lent.replace(self.lent.get() | (1 << index));
        if lent & (1 << index) != 0 || others.any(|other| other.start.max(own.start) < other.end.min(own.end)) {
            return Err(Fault::Invalid(format!("buffer {} is written, and overlaps another of its step", buffer.0)));
        }
        // SAFETY: the elements lie within a writable access that overlaps no other and is lent only this once.
        Ok(unsafe { std::slice::from_raw_parts_mut(address, length) })
    }

    pub fn matrix(&self, matrix: Matrix) -> Result<Repacked<'a>, Fault> {
        Ok(Repacked::new(matrix.shape, self.read(matrix.buffer, matrix_bytes(matrix.shape) as usize)?))
    }
}

/// Lets an index that came from data pass only if it is below its limit.
pub(super) fn guard(buffer: BufferId, index: impl Into<u64>, limit: impl Into<u64>) -> Result<(), Fault> {
    let (index, limit) = (index.into(), limit.into());
    if index < limit { Ok(()) } else { Err(Fault::Index { buffer, index, limit }) }
}
