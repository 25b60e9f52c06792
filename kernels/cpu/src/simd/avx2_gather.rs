//! Table look-ups for AVX2, by plain loads.
//!
//! Those match the gather instruction where that is fast, and beat it elsewhere. They are written out because the
//! compiler would take all of a group's indices first, and spill them.
//!
//! # Safety
//! Each function needs AVX2, readable indices, and a table that every index lies within.

use super::operators::each;
use std::arch::asm;
use std::arch::x86_64::*;

/// The instruction that loads an entry into one lane of a register. The first lane's clears the others.
macro_rules! load_lane {
    ($to:literal, 0, $index:literal) => {
        concat!("vmovd ", $to, ", [{table} + 4 * ", $index, "]\n")
    };
    ($to:literal, $lane:literal, $index:literal) => {
        concat!("vpinsrd ", $to, ", ", $to, ", [{table} + 4 * ", $index, "], ", $lane, "\n")
    };
}

/// Gathers from `$table` by eight indices that lie `$stride` bytes apart, and that `$load` reads.
macro_rules! gather_by_loads {
    ($table:expr, $first:expr, $stride:literal, $load:literal $(, $mask:ident = $bits:expr)?) => {{
        let mut halves = [_mm_setzero_si128(); 2];
        for (half, entries) in halves.iter_mut().enumerate() {
            asm!(
                concat!($load, " [{at}]"), $(concat!("and {i:e}, {", stringify!($mask), "}"),)?
                load_lane!("{entries}", 0, "{i}"),
                concat!($load, " [{at} + {stride}]"), $(concat!("and {i:e}, {", stringify!($mask), "}"),)?
                load_lane!("{entries}", 1, "{i}"),
                concat!($load, " [{at} + 2 * {stride}]"), $(concat!("and {i:e}, {", stringify!($mask), "}"),)?
                load_lane!("{entries}", 2, "{i}"),
                concat!($load, " [{at} + 3 * {stride}]"), $(concat!("and {i:e}, {", stringify!($mask), "}"),)?
                load_lane!("{entries}", 3, "{i}"),
                at = in(reg) $first.wrapping_byte_add(4 * $stride * half),
                stride = const $stride,
                $($mask = const $bits,)?
                table = in(reg) $table,
                i = out(reg) _,
                entries = out(xmm_reg) *entries,
                options(readonly, nostack),
            );
        }
        _mm256_setr_m128i(halves[0], halves[1])
    }};
}

#[inline(always)]
pub(super) unsafe fn gather_by_words(table: *const u32, indices: &__m256i) -> __m256i {
    // SAFETY: see the module.
    unsafe { gather_by_loads!(table, (&raw const *indices), 4, "mov {i:e}, dword ptr") }
}

/// By one 16-bit index in each of eight 8-byte elements. Indices wrap around the table.
#[inline(always)]
pub(super) unsafe fn gather_by_halves<const N: usize>(table: &[u32; N], first: *const u8) -> __m256i {
    // SAFETY: see the module.
    unsafe { gather_by_loads!(table, first, 8, "movzx {i:e}, word ptr", mask = N - 1) }
}

/// The instructions that fill one lane of four registers, by four bytes of one element.
///
/// Many CPUs do two loads a cycle, which is then the bound, so three of the bytes share one. The third byte would cost
/// two instructions that way.
macro_rules! load_lane_of_four {
    ($lane:tt) => {
        concat!(
            concat!("mov {word:e}, [{at} + 8 * ", $lane, "]\n"),
            "movzx {i:e}, {word:l}\n",
            load_lane!("{a}", $lane, "{i:r}"),
            "movzx {i:e}, {word:h}\n",
            load_lane!("{b}", $lane, "{i:r}"),
            concat!("movzx {i:e}, byte ptr [{at} + 8 * ", $lane, " + 2]\n"),
            load_lane!("{c}", $lane, "{i:r}"),
            "shr {word:e}, 24\n",
            load_lane!("{d}", $lane, "{word:r}"),
        )
    };
}

/// By each of four neighbouring bytes in eight 8-byte elements.
#[inline(always)]
pub(super) unsafe fn gather_by_bytes(table: *const u32, first: *const u8) -> [__m256i; 4] {
    // SAFETY: see the module.
    unsafe {
        let [low, high] = each!(half in [0 1] => {
            let (a, b, c, d);
            asm!(
                load_lane_of_four!(0), load_lane_of_four!(1), load_lane_of_four!(2), load_lane_of_four!(3),
                at = in(reg) first.wrapping_add(32 * half as usize),
                table = in(reg) table,
                // An instruction that reads a register's second byte can name only these registers.
                word = out(reg_abcd) _,
                i = out(reg_abcd) _,
                a = out(xmm_reg) a,
                b = out(xmm_reg) b,
                c = out(xmm_reg) c,
                d = out(xmm_reg) d,
                options(readonly, nostack),
            );
            [a, b, c, d]
        });
        each!(k in [0 1 2 3] => _mm256_setr_m128i(low[k as usize], high[k as usize]))
    }
}
