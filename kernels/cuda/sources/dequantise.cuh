// Dequantises repacked weights to f16 pairs, for every type. matrix.cuh describes M, and docs/weight-layouts.md the
// bits.
//
// A warp takes a tile 128 columns at a time. Operand lane 4 g + t holds rows 2 g and 2 g + 1 of the t-th group of 32
// columns, so that it applies each scale by itself. A tensor core does not mind the order of the columns, as long as
// the activations follow it, and so the dequantised pairs are its A fragments as they stand.
//
// A group is four pieces of 8 columns, or eight quads of 4.
#pragma once
#include "tensor_cores.cuh"

namespace unpack {
// Masks for each half, byte or nibble of a word.
constexpr u32 HALF_SIGNS = 0x80008000, BYTE_SIGNS = 0x80808080;
constexpr u32 LOW_NIBBLES = 0x0f0f0f0f, NIBBLE_SIGNS = 0x88888888;
constexpr u32 F16_1024 = 0x6400;

// The magnitudes of the 16 values that a 4-bit index stands for, a byte each. Those of FP4 (E2M1) are doubled.
#define IQ4_MAGNITUDES {0x4153687f, 0x0a162331, 0x26190d01, 0x71594535}
#define FP4_MAGNITUDES {0x03020100, 0x0c080604, 0x03020100, 0x0c080604}

constexpr u32 both(u32 half) { return half * 0x10001; }
// The f16 whose mantissa bit `bit` is worth 1. Or-ing a code in at that bit adds it, with no conversion.
constexpr u32 carrier(u32 bit) { return both(F16_1024 - (bit << 10)); }
constexpr u32 shift_by(u32 word, int left) { return left >= 0 ? word << left : word >> -left; }
constexpr u32 field(u32 word, u32 first, u32 count) { return (word >> first) & ((1u << count) - 1); }

// A byte of the word, times a factor below 256, plus `sum`.
DEVICE u32 byte_times(u32 word, u32 byte, u32 factor, u32 sum = 0) {
    return dot_bytes(word, factor << (8 * byte), sum);
}

// Leaves the codes less `zero`.
DEVICE u32 remove_carrier(u32 pair, u32 bit, u32 zero) {
    return pair_add(pair, (carrier(bit) + both(zero << bit)) | HALF_SIGNS);
}
DEVICE u32 broadcast_half(u32 pair, u32 half) { return permute_bytes(pair, 0, half ? 0x3232 : 0x1010); }
DEVICE float half_of(u32 pair, u32 half) { return half ? high_of(pair) : low_of(pair); }
DEVICE u32 twice(float value) { return pack_half2_in_range(value, value); }
// Bytes `first` and `first + apart`, as the low bytes of `fill`.
DEVICE u32 widen(u32 bytes, u32 first, u32 apart, u32 fill) {
    return permute_bytes(bytes, fill ? in_register(fill) : 0, 0x5050 + (apart << 8) + first * 0x0101);
}
DEVICE u32 widen_adjacent(u32 bytes, u32 first) { return widen(bytes, first, 1, carrier(0)); }

// Four indices into a table whose one half is negative, as entries plus 128. A permute gives 0 for an index with its
// top bit set, as long as the entries are below 128, so each half is looked up as magnitudes and the two are
// subtracted.
DEVICE u32 look_up(u32 word, u32 quad, const u32 (&magnitudes)[4], bool negative_first) {
    const u32 indices = quad ? high_half(word) : word;
    const u32 first = permute_bytes(in_register(magnitudes[0]), magnitudes[1], indices);
    const u32 second = permute_bytes(in_register(magnitudes[2]), magnitudes[3], indices ^ NIBBLE_SIGNS);
    return negative_first ? BYTE_SIGNS - first + second : BYTE_SIGNS + first - second;
}

// An unsigned FP8 scale, whose NaN counts as 0. Its exponent bias is 8 less than that of f16.
DEVICE float from_e4m3(u32 byte) { return byte == 127 ? 0 : low_of((byte & 127) << 7) * 256; }
// 2 code + 1. The constant is the f32 2^23 + 1, whose last bit is worth 1.
DEVICE float odd(u32 code) { return as_float(0x4b000001 + 2 * code) - 0x1p23f; }
template <class... Others> constexpr bool is(Format format, Others... others) { return ((format == others) || ...); }

// The code that stands for 0. Signed bytes and table entries become codes by adding 128.
constexpr u32 zero_of(Format format) {
    if (format == Q2_0) return 1;
    if (format == Q3_K) return 4;
    if (format == Q4_0) return 8;
    if (format == Q5_0) return 16;
    if (format == Q6_K) return 32;
    return is(format, Q8_0, IQ4_NL, IQ4_XS, MXFP4, NVFP4) ? 128 : 0;
}
}  // namespace unpack

// A weight is scale * (code - ZERO) + offset.
struct Factors {
    float scale, offset;
};

// One lane's two rows of one group, as stored. `s` is always the group's place in a block of 256.
template <class M> struct PackedFragment {
    using Eight = Vector<u32, 2>;
    static constexpr Format F = M::FORMAT;
    static constexpr bool IS_FLOAT = F <= BF16;
    static constexpr bool HAS_OFFSET = M::SCALE == 4;
    static constexpr bool HAS_CODES = !IS_FLOAT && F != IQ1_S && F != IQ1_M;
    static constexpr u32 REGISTERS = 4 * M::CODE_LINES + (M::EXTRA + M::BLOCK_EXTRA + M::SCALE) / 2 + (M::SUB > 0);
    // A group has factors for each of its parts.
    static constexpr u32 PARTS = unpack::is(F, Q2_K, Q3_K, Q6_K, NVFP4, IQ2_XS, IQ2_S) ? 2 : 1;
    static constexpr u32 ZERO = unpack::zero_of(F);

    u32 codes[max_u32(M::CODE_LINES, 1)][4], extra[2], sub[1], block_extra[2], scale[max_u32(M::SCALE / 2, 1)];

    // Of the group that is `steps` later. Those become a constant in each address, where a sum of groups would not.
    template <class Tile> DEVICE void load(const Tile& tile, u32 group, u32 steps = 0, u32 pair = OPERAND_GROUP) {
        constexpr u32 BLOCK_GROUPS = M::BLOCK_VALUES / 32;
        const u32 groups = 4 * steps, block = (group + groups % BLOCK_GROUPS) / BLOCK_GROUPS,
                  blocks = groups / BLOCK_GROUPS;
        const auto at = [&](u32 line, u32 element) { return (16 * line + 2 * pair) * element; };
        load_lines(tile, group, 0, M::CODE_LINES, steps, pair);
        if constexpr (M::EXTRA > 0) tile.load(extra, at(group, 4), M::EXTRA_AT + 64 * groups);
        if constexpr (M::SUB == 1) sub[0] = tile.two_bytes(at(group, 1), M::SUB_AT + 16 * groups);
        if constexpr (M::SUB == 2) tile.load(sub, at(group, 2), M::SUB_AT + 32 * groups);
        if constexpr (M::BLOCK_EXTRA > 0) tile.load(block_extra, at(block, 4), M::BLOCK_EXTRA_AT + 64 * blocks);
        if constexpr (M::SCALE > 0) tile.load(scale, at(block, M::SCALE), M::SCALE_AT + 16 * M::SCALE * blocks);
    }

    template <class Tile>
    DEVICE void load_lines(const Tile& tile, u32 group, u32 first, u32 count, u32 steps = 0, u32 pair = OPERAND_GROUP) {
        const u32 start = group * M::CODE_LINES * 128 + 16 * Tile::swizzle(pair, group);
        UNROLL for (u32 line = first; line < first + count; ++line) {
            tile.load(codes[line], start, 128 * (4 * steps * M::CODE_LINES + line));
        }
    }

    // The tensor-core fragments of the group's columns 8 piece to 8 piece + 7.
    DEVICE void fragments(u32 (&a)[2][4], u32 group, u32 piece) const {
        UNROLL for (u32 row = 0; row < 2; ++row) {
            u32 pairs[4];
            dequantise(pairs, row, group % 8, piece);
            UNROLL for (u32 i = 0; i < 4; ++i) a[i / 2][i % 2 * 2 + row] = pairs[i];
        }
    }

    // The same for a type that HAS_CODES, with the bare codes in place of the weights. They are subnormal halves, which
    // takes no arithmetic: code * 2^(bit_of(quad) - 24).
    DEVICE void code_fragments(u32 (&a)[2][4], u32 piece) const {
        UNROLL for (u32 row = 0; row < 2; ++row) {
            u32 pairs[4];
            if constexpr (M::CODEBOOK_BYTES > 0) {
                signed_entries(pairs, row, piece);
            } else {
                UNROLL for (u32 i = 0; i < 2; ++i) place_codes(pairs + 2 * i, row, 2 * piece + i, 0);
            }
            UNROLL for (u32 i = 0; i < 4; ++i) a[i / 2][i % 2 * 2 + row] = pairs[i];
        }
    }

    // Small codes are shifted to fill a signed byte, so that the rounding of an int8 GEMM's float sums is lost in them.
    static constexpr u32 BYTE_SHIFT = F == Q2_0 ? 5 : F == Q3_K ? 4 : unpack::is(F, Q4_0, Q4_1, Q4_K) ? 3 : 0;

    // For a type that HAS_CODES: code - ZERO for a row's columns 8 piece to 8 piece + 7, in order, as signed bytes.
    DEVICE void signed_bytes(u32 (&quads)[2], u32 row, u32 piece) const {
        using namespace unpack;
        if constexpr (M::CODEBOOK_BYTES > 0) {
            const Eight bytes = magnitudes(row, piece);
            UNROLL for (u32 i = 0; i < 2; ++i) {
                // No magnitude is 0, so adding 1 to its complement never carries.
                const u32 negative = permute_bytes(sign_tops(row, piece, i), 0, 0xba98);
                quads[i] = (bytes[i] ^ negative) + (negative & 0x01010101);
            }
        } else {
            UNROLL for (u32 i = 0; i < 2; ++i) {
                const u32 codes = shifted_codes(row, 2 * piece + i);
                const u32 bytes = ZERO ? (codes + (128 - (ZERO << BYTE_SHIFT)) * 0x01010101) ^ BYTE_SIGNS : codes;
                quads[i] = is(F, IQ4_NL, IQ4_XS, MXFP4, NVFP4) ? bytes : permute_bytes(bytes, 0, 0x3120);
            }
        }
    }

    // Codes stay where they are in their bytes, as far as they can.
    static constexpr u32 bit_of(u32 quad) {
        if (F == Q2_0 || F == Q2_K) return quad % 4 * 2;
        if (F == Q3_K) return quad % 4 * 2 % 6;
        return unpack::is(F, Q4_0, Q4_1, Q4_K) ? quad % 2 * 4 : 0;
    }

    DEVICE Factors factors(u32 row, u32 s, u32 part) const {
        if constexpr (M::CODEBOOK_BYTES > 0) {
            return {entry_scale(row, s, part), 0};
        } else if constexpr (HAS_OFFSET) {
            return {low_of(integer_factors(row, s, part)), high_of(integer_factors(row, s, part))};
        } else {
            return {unpack::half_of(integer_factors(row, s, part), half_of_factor(row, part)), 0};
        }
    }

  private:
    DEVICE u32 word(u32 row, u32 index) const { return codes[index / 2][2 * row + index % 2]; }
    DEVICE u32 sub_of(u32 row) const { return unpack::field(sub[0], 8 * M::SUB * row, 8 * M::SUB); }

    DEVICE void dequantise(u32 (&pairs)[4], u32 row, u32 s, u32 piece) const {
        if constexpr (IS_FLOAT) {
            dequantise_floats(pairs, row, piece);
        } else if constexpr (!HAS_CODES) {
            dequantise_ternary(pairs, row, s, piece);
        } else if constexpr (M::CODEBOOK_BYTES > 0) {
            dequantise_entries(pairs, row, s, piece);
        } else {
            dequantise_integers(pairs, row, s, piece);
        }
    }

    DEVICE void dequantise_floats(u32 (&pairs)[4], u32 row, u32 piece) const {
        UNROLL for (u32 i = 0; i < 4; ++i) {
            if constexpr (M::FORMAT == F32) {
                pairs[i] = pack_half2_in_range(as_float(word(row, 8 * piece + 2 * i)),
                                               as_float(word(row, 8 * piece + 2 * i + 1)));
            } else {
                static_assert(F == F16 || F == BF16, "this float type has no dequantiser");
                const u32 pair = word(row, 4 * piece + i);
                pairs[i] =
                    M::FORMAT == F16 ? pair : pack_half2_in_range(as_float(pair << 16), as_float(pair & 0xffff0000));
            }
        }
    }

    DEVICE void dequantise_integers(u32 (&pairs)[4], u32 row, u32 s, u32 piece) const {
        using namespace unpack;
        const u32 factors = integer_factors(row, s, piece / 2);
        const u32 factor = broadcast_half(factors, HAS_OFFSET ? 0 : half_of_factor(row, piece / 2));
        UNROLL for (u32 i = 0; i < 2; ++i) {
            place_codes(pairs + 2 * i, row, 2 * piece + i, carrier(bit_of(2 * piece + i)));
        }
        UNROLL for (u32 i = 0; i < 4; ++i) {
            const u32 centred = remove_carrier(pairs[i], bit_of(2 * piece + i / 2), ZERO);
            pairs[i] = HAS_OFFSET ? pair_multiply_add(centred, factor, broadcast_half(factors, 1))
                                  : pair_multiply(centred, factor);
        }
    }

    // A quad's codes as two pairs, at bit_of(quad) of `fill`.
    DEVICE void place_codes(u32* pairs, u32 row, u32 quad, u32 fill) const {
        using namespace unpack;
        UNROLL for (u32 i = 0; i < 2; ++i) {
            if constexpr (is(F, Q2_0, Q2_K)) {
                pairs[i] = lop3_and_or(word(row, quad / 4) >> (8 * i), both(3 << bit_of(quad)), fill);
            } else if constexpr (is(F, Q4_0, Q4_1, Q4_K)) {
                pairs[i] = lop3_and_or(word(row, quad / 2) >> (8 * i), both(15 << bit_of(quad)), fill);
            } else if constexpr (is(F, IQ4_NL, IQ4_XS, MXFP4, NVFP4)) {
                pairs[i] = widen(code_bytes(row, quad), 2 * i, 1, fill);
            } else {
                pairs[i] = widen(code_bytes(row, quad), i, 2, fill);
            }
        }
    }

    // A quad's codes, at BYTE_SHIFT in each byte.
    DEVICE u32 shifted_codes(u32 row, u32 quad) const {
        using namespace unpack;
        const int left = int(BYTE_SHIFT) - int(bit_of(quad));
        if constexpr (is(F, Q2_0, Q2_K)) {
            return shift_by(word(row, quad / 4), left) & (0x03030303 << BYTE_SHIFT);
        } else if constexpr (is(F, Q4_0, Q4_1, Q4_K)) {
            return shift_by(word(row, quad / 2), left) & (LOW_NIBBLES << BYTE_SHIFT);
        } else {
            return shift_by(code_bytes(row, quad), left);
        }
    }

    // A quad's codes, where they have to be put together or looked up.
    DEVICE u32 code_bytes(u32 row, u32 index) const {
        using namespace unpack;
        const int quad = index, crumb = quad % 4 * 2, bit = bit_of(quad);
        if constexpr (F == IQ4_NL || F == IQ4_XS) {
            return look_up(word(row, quad / 2), quad % 2, IQ4_MAGNITUDES, true);
        } else if constexpr (F == MXFP4 || F == NVFP4) {
            return look_up(word(row, quad / 2), quad % 2, FP4_MAGNITUDES, false);
        } else if constexpr (F == Q8_0) {
            return word(row, quad) ^ BYTE_SIGNS;
        } else if constexpr (F == Q3_K) {
            // Two bits from the crumbs, and the third from `extra`.
            return lop3_and_or(shift_by(extra[row], bit + 2 - quad), 0x04040404 << bit,
                               (word(row, quad / 4) >> (crumb - bit)) & (0x03030303 << bit));
        } else {
            static_assert(is(F, Q5_0, Q5_1, Q5_K, Q6_K), "this type's codes have no dequantiser");
            // A nibble, below two more bits or one.
            const u32 low = (word(row, quad / 2) >> (quad % 2 * 4)) & LOW_NIBBLES;
            if constexpr (F == Q6_K) {
                return lop3_and_or(shift_by(word(row, 4 + quad / 4), 4 - crumb), 0x30303030, low);
            } else {
                return lop3_and_or(shift_by(extra[row], 4 - quad), 0x10101010, low);
            }
        }
    }

    // A pair: scale and offset for a type that has both, else the scales of both halves or of both rows.
    DEVICE u32 integer_factors(u32 row, u32 s, u32 half) const {
        using namespace unpack;
        if constexpr (F == Q4_1 || F == Q5_1) {
            return scale[row];
        } else if constexpr (F == Q2_K || F == Q4_K || F == Q5_K) {
            // Times 0x1001, a byte has one nibble at the bottom of each half. The offset is minus the minimum.
            const u32 carried = F == Q2_K
                                    ? lop3_and_or(field(sub_of(row), 8 * half, 8) * 0x1001, 0x000f000f, carrier(0))
                                    : widen_adjacent(sub[0], 2 * row);
            return pair_multiply(remove_carrier(carried, 0, 0), scale[row] ^ SIGN_BIT);
        } else if constexpr (F == Q3_K) {
            // Each half's two top bits go to bits 4 and 5 of that half.
            const u32 high = field(block_extra[row], 4 * s, 4) * 0x40010;
            const u32 carried =
                lop3_and_or(high, 0x00300030, lop3_and_or(sub_of(row) * 0x1001, 0x000f000f, carrier(0)));
            return pair_multiply(remove_carrier(carried, 0, 32), broadcast_half(scale[0], row));
        } else if constexpr (F == Q6_K) {
            return pair_multiply(remove_carrier(widen_adjacent(sub[0] ^ BYTE_SIGNS, 2 * row), 0, 128),
                                 broadcast_half(scale[0], row));
        } else if constexpr (F == IQ4_XS) {
            return pair_multiply(remove_carrier(widen_adjacent(sub[0] ^ 0x8080, 0), 0, 128), scale[0]);
        } else if constexpr (F == MXFP4) {
            return pack_half2_in_range(as_float(sub_of(0) << 23) / 2, as_float(sub_of(1) << 23) / 2);
        } else if constexpr (F == NVFP4) {
            return pack_half2_in_range(from_e4m3(sub_of(row) & 255) / 2, from_e4m3(sub_of(row) >> 8) / 2);
        } else {
            static_assert(is(F, Q2_0, Q4_0, Q5_0, Q8_0, IQ4_NL), "this type's scales have no dequantiser");
            return scale[0];
        }
    }

    static constexpr u32 half_of_factor(u32 row, u32 half) { return PARTS == 2 ? half : row; }

    // Of eight signs, these types store seven; the last makes their number even.
    static constexpr bool SIGN_BY_PARITY = unpack::is(F, IQ2_XXS, IQ2_XS, IQ3_XXS);

    // The codebook's entry whose index is a byte of `lows`, below HIGH_BITS bits of the row's sub from `first_high` on.
    template <class Entry, u32 HIGH_BITS = 0>
    DEVICE Entry entry(u32 lows, u32 byte, u32 row = 0, u32 first_high = 0) const {
        constexpr int HIGH_AT = sizeof(Entry) == 8 ? 11 : 10;
        const u32 high = HIGH_BITS ? unpack::shift_by(sub[0], HIGH_AT - int(8 * M::SUB * row + first_high)) : 0;
        const u32 offset = unpack::byte_times(lows, byte, sizeof(Entry), high & (((1 << HIGH_BITS) - 1) << HIGH_AT));
        return *(const Entry*)(shared_at<u8>(M::CODEBOOK_AT) + offset);
    }

    DEVICE Eight magnitudes(u32 row, u32 piece) const {
        if constexpr (F == IQ2_XXS) {
            return entry<Eight>(word(row, 0), piece);
        } else if constexpr (F == IQ2_XS) {
            return shared_at<Eight>(M::CODEBOOK_AT)[unpack::field(word(row, piece / 2), piece % 2 * 16, 9)];
        } else if constexpr (F == IQ2_S) {
            return entry<Eight, 2>(word(row, 0), piece, row, 2 * piece);
        } else {
            static_assert(unpack::is(F, IQ3_XXS, IQ3_S), "this type's codebook indices have no dequantiser");
            Eight bytes;
            UNROLL for (u32 i = 0; i < 2; ++i) {
                bytes[i] = entry<u32, F == IQ3_S>(word(row, piece / 2), piece % 2 * 2 + i, row, 2 * piece + i);
            }
            return bytes;
        }
    }

    DEVICE u32 sign_word(u32 row) const { return unpack::is(F, IQ3_XXS, IQ3_S) ? extra[row] : word(row, 1); }

    // A bit for each of the magnitudes, as stored.
    DEVICE u32 signs(u32 row, u32 piece) const {
        using namespace unpack;
        if (F == IQ2_XS) return field(word(row, piece / 2), piece % 2 * 16 + 9, 7);
        return SIGN_BY_PARITY ? field(sign_word(row), 7 * piece, 7) : byte_times(sign_word(row), piece, 1);
    }

    DEVICE float entry_scale(u32 row, u32 s, u32 half) const {
        using namespace unpack;
        const float d = half_of(scale[0], row);
        if constexpr (F == IQ2_XXS) {
            return d / 8 * odd(word(row, 1) >> 28);
        } else if constexpr (F == IQ2_XS) {
            return d / 8 * odd(field(sub_of(row), 4 * half, 4));
        } else if constexpr (F == IQ2_S) {
            return d / 8 * odd(field(sub_of(row), 8 + 4 * half, 4));
        } else if constexpr (F == IQ3_XXS) {
            return d / 4 * odd(extra[row] >> 28);
        } else {
            static_assert(F == IQ3_S, "this type's scales have no dequantiser");
            return d * odd(field(block_extra[row], 4 * s, 4));
        }
    }

    DEVICE void dequantise_entries(u32 (&pairs)[4], u32 row, u32 s, u32 piece) const {
        using namespace unpack;
        const Eight bytes = magnitudes(row, piece);
        const u32 stored = signs(row, piece);
        const u32 factor = twice(entry_scale(row, s, piece / 2));
        const u32 offset = pair_multiply(factor, carrier(0) | HALF_SIGNS);
        // Two copies, 15 bits apart, so that one shift brings signs 2 i and 2 i + 1 to the tops of the halves.
        const u32 apart = (SIGN_BY_PARITY ? stored | ((count_ones(stored) & 1) << 7) : stored) * 0x8001;
        UNROLL for (u32 i = 0; i < 4; ++i) {
            pairs[i] = pair_multiply_add(widen_adjacent(bytes[i / 2], i % 2 * 2), factor, offset) ^
                       ((apart << (15 - 2 * i)) & HALF_SIGNS);
        }
    }

    // A product takes a quad's signs to the top bits of four bytes, without a carry as long as it has at most seven.
    DEVICE u32 sign_tops(u32 row, u32 piece, u32 quad) const {
        using namespace unpack;
        const u32 spread = quad ? 0x01020408 : 0x10204080;
        if (!SIGN_BY_PARITY) return byte_times(sign_word(row) & (LOW_NIBBLES << (4 * quad)), piece, 1) * spread;
        return signs(row, piece) * spread + (quad ? count_ones(signs(row, piece)) << 31 : 0);
    }

    DEVICE void signed_entries(u32 (&pairs)[4], u32 row, u32 piece) const {
        const Eight bytes = magnitudes(row, piece);
        UNROLL for (u32 quad = 0; quad < 2; ++quad) {
            const u32 tops = sign_tops(row, piece, quad) & unpack::BYTE_SIGNS;
            pairs[2 * quad] = permute_bytes(bytes[quad], tops, 0x5140);
            pairs[2 * quad + 1] = permute_bytes(bytes[quad], tops, 0x7362);
        }
    }

    DEVICE void dequantise_ternary(u32 (&pairs)[4], u32 row, u32 s, u32 piece) const {
        using namespace unpack;
        static_assert(is(F, IQ1_S, IQ1_M), "this ternary type has no dequantiser");
        const u32 high = F == IQ1_S ? field(sub_of(row), 3 * piece, 3) : field(sub_of(row), 4 * piece, 3);
        const bool below = field(sub_of(row), F == IQ1_S ? 15 : 4 * piece + 3, 1);
        float factor = half_of(scale[0], row) * odd(field(sub_of(row), 12, 3));
        if constexpr (F == IQ1_M) {
            const u32 first = scale[2 * row], second = scale[2 * row + 1];
            // The f16 scale is the top nibbles of the block's four 16-bit words.
            const u32 half =
                field(first, 12, 4) | ((first >> 28) << 4) | (field(second, 12, 4) << 8) | ((second >> 28) << 12);
            factor = low_of(half) * odd(field(s < 4 ? first : second, s / 2 % 2 * 16 + s % 2 * 6 + piece / 2 * 3, 3));
        }
        const auto bytes = shared_at<Vector<u32, 2>>(M::CODEBOOK_AT)[field(extra[row], 8 * piece, 8) + 256 * high];
        UNROLL for (u32 i = 0; i < 4; ++i) {
            pairs[i] = pair_multiply_add(remove_carrier(widen_adjacent(bytes[i / 2] ^ BYTE_SIGNS, i % 2 * 2), 0, 128),
                                         twice(factor), twice(below ? -factor / 8 : factor / 8));
        }
    }
};

// All four pieces of a PackedFragment, dequantised at once.
struct DequantisedFragment {
    u32 pieces[4][2][4];

    template <class M> DEVICE void dequantise(const PackedFragment<M>& fragment, u32 group) {
        UNROLL for (u32 piece = 0; piece < 4; ++piece) fragment.fragments(pieces[piece], group, piece);
        u32 all = 0;
        UNROLL for (u32 i = 0; i < 32; ++i) all ^= pieces[i / 8][i / 4 % 2][i % 4];
        use_now(all);
    }

    DEVICE void fragments(u32 (&a)[2][4], u32, u32 piece) const {
        UNROLL for (u32 i = 0; i < 8; ++i) a[i / 4][i % 4] = pieces[piece][i / 4][i % 4];
    }
};
