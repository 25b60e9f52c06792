//! Vectors as values, with operators and checked loads.

use super::Simd;
use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr};

#[derive(Clone, Copy)]
pub(crate) struct Words<S: Simd>(pub S::W);

#[derive(Clone, Copy)]
pub(crate) struct Floats<S: Simd>(pub S::F);

/// Words that are all below `N`, and so safe for a table of that size.
#[derive(Clone, Copy)]
pub(crate) struct Indices<S: Simd, const N: usize>(S::W);

impl<S: Simd, const N: usize> Indices<S, N> {
    #[inline(always)]
    pub fn new(words: Words<S>) -> Self {
        Self((words & (N as u32 - 1)).0)
    }

    #[inline(always)]
    pub fn gather(&self, table: &[u32; N]) -> Words<S> {
        // SAFETY: see the type.
        Words(unsafe { S::gather(table.as_ptr(), &self.0) })
    }
}

impl<S: Simd> Words<S> {
    #[inline(always)]
    pub fn splat(word: u32) -> Self {
        Self(S::splat(word))
    }

    /// `count` bits, starting at bit `first`.
    #[inline(always)]
    pub fn field(self, first: u32, count: u32) -> Self {
        (self >> first) & ((1 << count) - 1)
    }

    #[inline(always)]
    pub fn repeat_byte(self, byte: u32) -> Self {
        Self(S::repeat_byte(self.0, byte))
    }

    /// Replaces every byte, which must be below 128, by the entry of its low four bits.
    #[inline(always)]
    pub fn look_up(self, table: &[u8; 16]) -> Self {
        Self(S::look_up(table, self.0))
    }

    /// Indices wrap around the table.
    #[inline(always)]
    pub fn gather<const N: usize>(self, table: &[u32; N]) -> Self {
        Indices::new(self).gather(table)
    }

    /// Reads each word as a signed integer.
    #[inline(always)]
    pub fn to_floats(self) -> Floats<S> {
        Floats(S::from_integers(self.0))
    }

    #[inline(always)]
    pub fn float_bits(self) -> Floats<S> {
        Floats(S::from_bits(self.0))
    }

    #[inline(always)]
    pub fn halves(self) -> [Floats<S>; 2] {
        let [low, high] = S::from_halves(self.0);
        [Floats(low), Floats(high)]
    }
}

impl<S: Simd> Floats<S> {
    #[inline(always)]
    pub fn splat(value: f32) -> Self {
        Words::splat(value.to_bits()).float_bits()
    }

    #[inline(always)]
    pub fn load(from: &[f32]) -> Self {
        // SAFETY: the slice has a value for each lane.
        Words(unsafe { S::load_u32(from[..S::LANES].as_ptr().cast()) }).float_bits()
    }

    #[inline(always)]
    pub fn load_halves(from: &[u16]) -> Self {
        // SAFETY: the slice has a value for each lane.
        Self(unsafe { S::load_f16(from[..S::LANES].as_ptr().cast()) })
    }

    #[inline(always)]
    pub fn store(self, to: &mut [f32]) {
        // SAFETY: the slice has room for each lane.
        unsafe { S::store_f32(to[..S::LANES].as_mut_ptr(), self.0) }
    }

    #[inline(always)]
    pub fn store_halves(self, to: &mut [u16]) {
        // SAFETY: the slice has room for each lane.
        unsafe { S::store_f16(to[..S::LANES].as_mut_ptr(), self.0) }
    }

    #[inline(always)]
    pub fn store_low_bytes(self, to: &mut [u8]) {
        // SAFETY: the slice has room for each lane.
        unsafe { S::store_low_bytes(to[..S::LANES].as_mut_ptr(), self.0) }
    }

    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(S::mul_add(self.0, factor.0, addend.0))
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(S::max(self.0, other.0))
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        S::sum(self.0)
    }
}

macro_rules! operators {
    ($($vector:ident: $trait:ident::$method:ident($other:ident: $type:ty) = $primitive:ident($operand:expr);)*) => {$(
        impl<S: Simd> $trait<$type> for $vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, $other: $type) -> Self {
                Self(S::$primitive(self.0, $operand))
            }
        }
    )*};
}

operators! {
    Words: BitAnd::bitand(mask: u32) = and(S::splat(mask));
    Words: BitOr::bitor(other: Self) = or(other.0);
    Words: BitOr::bitor(bits: u32) = or(S::splat(bits));
    Words: BitXor::bitxor(other: Self) = xor(other.0);
    Words: BitXor::bitxor(bits: u32) = xor(S::splat(bits));
    Words: Shl::shl(bits: u32) = shift_left(bits);
    Words: Shr::shr(bits: u32) = shift_right(S::splat(bits));
    Words: Shr::shr(bits: Self) = shift_right(bits.0);
    Floats: Add::add(other: Self) = add(other.0);
    Floats: Add::add(value: f32) = add(Self::splat(value).0);
    Floats: Mul::mul(other: Self) = mul(other.0);
    Floats: Mul::mul(value: f32) = mul(Self::splat(value).0);
}

/// The array of the expression's values for each listed index, without a closure that might stay out of line.
macro_rules! each {
    ($name:ident in [$($index:literal)*] => $value:expr) => {
        [$({
            let $name: u32 = $index;
            $value
        }),*]
    };
}
pub(crate) use each;

/// Implements methods of [`Simd`] whose bodies are calls of intrinsics.
macro_rules! intrinsics {
    () => {};
    (
        unsafe fn $name:ident $(<const $N:ident: usize>)? ($($parameters:tt)*) $(-> $result:ty)? $body:block
        $($rest:tt)*
    ) => {
        #[inline(always)]
        unsafe fn $name $(<const $N: usize>)? ($($parameters)*) $(-> $result)? {
            // SAFETY: the CPU has the instructions (see `Simd`), and the caller vouches for the memory.
            unsafe { $body }
        }
        intrinsics!($($rest)*);
    };
    (fn $name:ident $(<const $N:ident: usize>)? ($($parameters:tt)*) $(-> $result:ty)? $body:block $($rest:tt)*) => {
        #[inline(always)]
        fn $name $(<const $N: usize>)? ($($parameters)*) $(-> $result)? {
            // SAFETY: the CPU has the instructions (see `Simd`), and memory is read only through references.
            unsafe { $body }
        }
        intrinsics!($($rest)*);
    };
}
pub(super) use intrinsics;
