// Repacked weights to f16 pairs, for every type. docs/weight-layouts.md has the bits.
//
// A warp takes a tile 128 columns at a time. Operand lane 4 g + t holds rows 2 g and 2 g + 1 of the t-th group of 32 columns,
// so that it applies each scale by itself. A tensor core does not mind the order of the columns, as long as the
// activations follow it, and so the decoded pairs are its fragments as they stand.
#pragma once
#include "tensor_cores.cuh"

// The compiler defines a type M for each matrix, with FORMAT, ROWS, COLUMNS, the sizes of Layout and the offsets of
// Planes (layout.rs), FACTOR_AT (0 if not scaled), and CODEBOOK_BYTES, CODEBOOK_AT (in shared memory) and codebook().
template <class M> constexpr u32 TILES_OF = divide_up(M::ROWS, 16);
template <class M> constexpr u32 GROUPS_OF = M::COLUMNS / 32;
template <class M> constexpr u32 STEPS_OF = divide_up(M::COLUMNS, 128);

// Where a matrix starts: an argument, and for an expert an offset in it.
struct Place {
    u32 argument;
    u64 offset = 0;
};

template <class M> DEVICE float factor_of(Memory& memory, Place place) {
    return M::FACTOR_AT ? memory.load_as<float>(place.argument, place.offset + M::FACTOR_AT) : 1;
}

template <class M> DEVICE void copy_codebook() {
    if constexpr (M::CODEBOOK_BYTES > 0)
        for (u32 i = thread_index(); i < M::CODEBOOK_BYTES / 16; i += THREADS)
            start_copy(shared_at<Pairs>(M::CODEBOOK_AT) + i, (const Pairs*)M::codebook() + i, true);
}

// The whole block starts copying the types' codebooks. It waits for its copies and passes a barrier before it decodes.
template <class First, class Second = First> DEVICE void start_codebooks() {
    copy_codebook<First>();
    if (First::CODEBOOK_BYTES == 0 || First::CODEBOOK_AT != Second::CODEBOOK_AT) copy_codebook<Second>();
    if (First::CODEBOOK_BYTES + Second::CODEBOOK_BYTES > 0) close_copy_batch();
}

template <class... M> DEVICE void stage_codebooks() {
    start_codebooks<M...>();
    if ((M::CODEBOOK_BYTES + ...) == 0) return;
    wait_for_copies<0>();
    sync_block();
}

namespace decoding {
constexpr u32 both(u32 half) { return half * 0x10001; }
// The f16 whose mantissa bit `bit` is worth 1. Or-ing a code in at that bit adds it, with no conversion.
constexpr u32 carrier(u32 bit) { return both(0x6400 - (bit << 10)); }
constexpr u32 shift_by(u32 word, int left) { return left >= 0 ? word << left : word >> -left; }
constexpr u32 field(u32 word, u32 first, u32 count) { return word >> first & (1u << count) - 1; }

DEVICE u32 remove_carrier(u32 pair, u32 bit, u32 zero) { return pair_add(pair, carrier(bit) + both(zero << bit) | 0x80008000); }
DEVICE u32 spread(u32 pair, u32 half) { return permute_bytes(pair, 0, half ? 0x3232 : 0x1010); }
DEVICE u32 twice(float value) { return make_pair(value, value); }
// Bytes `first` and `first + 1` on their carrier.
DEVICE u32 neighbours(u32 bytes, u32 first) { return permute_bytes(bytes, in_register(carrier(0)), 0x5150 + first * 0x0101); }

// A quad of codes of `width` bits, at `bit` of each byte in lane order, less `zero`.
DEVICE void from_lanes(u32* pairs, u32 word, u32 bit, u32 width, u32 zero) {
    UNROLL for (u32 i = 0; i < 2; ++i)
        pairs[i] = remove_carrier(mask_and_fill(word >> 8 * i, both((1u << width) - 1 << bit), carrier(bit)), bit, zero);
}

// The same where the bytes hold nothing else, which saves the shift.
DEVICE void from_clean_lanes(u32* pairs, u32 word, u32 bit, u32 zero) {
    UNROLL for (u32 i = 0; i < 2; ++i)
        pairs[i] = remove_carrier(permute_bytes(word, in_register(carrier(bit)), 0x5250 + i * 0x0101), bit, zero);
}

// Eight indices into a table whose one half is negative. A permute gives 0 for an index with its top bit set, as long
// as the entries are below 128, so each half is looked up as magnitudes and the two are subtracted.
DEVICE void from_indices(u32 (&pairs)[4], u32 word, const u32 (&magnitudes)[4], bool negative_first) {
    UNROLL for (u32 i = 0; i < 2; ++i) {
        const u32 first = permute_bytes(in_register(magnitudes[0]), magnitudes[1], word >> 16 * i);
        const u32 second = permute_bytes(in_register(magnitudes[2]), magnitudes[3], (word ^ 0x88888888) >> 16 * i);
        const u32 bytes = negative_first ? 0x80808080 - first + second : 0x80808080 + first - second;
        UNROLL for (u32 j = 0; j < 2; ++j) pairs[2 * i + j] = remove_carrier(neighbours(bytes, 2 * j), 0, 128);
    }
}

DEVICE u32 with_parity(u32 seven_signs) { return seven_signs | (count_ones(seven_signs) & 1) << 7; }

// Eight magnitudes from a codebook, with a sign bit each.
DEVICE void from_codebook(u32 (&pairs)[4], Vector<u32, 2> bytes, u32 signs, float scale) {
    const u32 factor = twice(scale), offset = pair_multiply(factor, carrier(0) | 0x80008000), apart = signs * 0x8001;
    UNROLL for (u32 i = 0; i < 4; ++i)
        pairs[i] = pair_multiply_add(neighbours(bytes[i / 2], i % 2 * 2), factor, offset) ^ apart << 15 - 2 * i & 0x80008000;
}

DEVICE float from_e4m3(u32 byte) { return byte == 127 ? 0 : low_of((byte & 127) << 7) * 256; }
}  // namespace decoding

// One lane's two rows of one group, as stored.
template <class M> struct Slot {
    static constexpr bool IS_FLOAT = M::FORMAT <= BF16;
    static constexpr u32 REGISTERS = 4 * M::CODE_LINES + (M::EXTRA + M::BLOCK_EXTRA + M::SCALE) / 2 + (M::SUB > 0);

    u32 codes[larger(M::CODE_LINES, 1)][4], extra[2], sub[1], block_extra[2], scale[larger(M::SCALE / 2, 1)];

    template <class Tile> DEVICE void load(const Tile& tile, u32 group, u32 pair = operand_lane() / 4) {
        const u32 block = group / (M::BLOCK_VALUES / 32);
        const auto at = [&](u32 plane, u32 line, u32 element) { return plane + (16 * line + 2 * pair) * element; };
        load_lines(tile, group, 0, M::CODE_LINES, pair);
        if constexpr (M::EXTRA > 0) tile.load(extra, at(M::EXTRA_AT, group, 4));
        if constexpr (M::SUB == 1) sub[0] = tile.two_bytes(at(M::SUB_AT, group, 1));
        if constexpr (M::SUB == 2) tile.load(sub, at(M::SUB_AT, group, 2));
        if constexpr (M::BLOCK_EXTRA > 0) tile.load(block_extra, at(M::BLOCK_EXTRA_AT, block, 4));
        if constexpr (M::SCALE > 0) tile.load(scale, at(M::SCALE_AT, block, M::SCALE));
    }

    template <class Tile> DEVICE void load_lines(const Tile& tile, u32 group, u32 first, u32 count, u32 pair = operand_lane() / 4) {
        const u32 start = group * M::CODE_LINES * 128 + 16 * Tile::place_in_line(pair, group);
        UNROLL for (u32 line = first; line < first + count; ++line) tile.load(codes[line], start, 128 * line);
    }

    // The tensor-core fragments of the group's columns 8 piece to 8 piece + 7.
    DEVICE void fragments(u32 (&a)[2][4], u32 group, u32 piece) const {
        UNROLL for (u32 row = 0; row < 2; ++row) {
            u32 pairs[4];
            decode(pairs, row, group % 8, piece);
            UNROLL for (u32 i = 0; i < 4; ++i) a[i / 2][i % 2 * 2 + row] = pairs[i];
        }
    }

    // The same for crumbs, left where they are in their bytes: quad n's are the halves 4^(n % 4) code / 2^24.
    DEVICE void raw_fragments(u32 (&a)[2][4], u32 piece) const {
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 quad = 2 * piece + i / 4;
            a[i / 4][i % 4] = word(i % 2, quad / 4) >> i / 2 % 2 * 8 & 0x00030003 << quad % 4 * 2;
        }
    }

    // `s` is the group's place in a block of 256.
    DEVICE void decode(u32 (&pairs)[4], u32 row, u32 s, u32 piece) const {
        if constexpr (IS_FLOAT) {
            decode_floats(pairs, row, piece);
        } else if constexpr (M::CODEBOOK_BYTES > 0) {
            decode_codebook(pairs, row, s, piece);
        } else {
            constexpr bool OFFSET = M::SCALE == 4;
            decode_integers(pairs, row, piece);
            const u32 factors = integer_factors(row, s, piece / 2);
            const u32 factor = decoding::spread(factors, OFFSET ? 0 : half_of_factor(row, piece / 2));
            UNROLL for (u32 i = 0; i < 4; ++i)
                pairs[i] = OFFSET ? pair_multiply_add(pairs[i], factor, decoding::spread(factors, 1)) : pair_multiply(pairs[i], factor);
        }
    }

  private:
    DEVICE u32 word(u32 row, u32 index) const { return codes[index / 2][2 * row + index % 2]; }
    DEVICE u32 sub_of(u32 row) const { return decoding::field(sub[0], 8 * M::SUB * row, 8 * M::SUB); }

    DEVICE void decode_floats(u32 (&pairs)[4], u32 row, u32 piece) const {
        UNROLL for (u32 i = 0; i < 4; ++i) {
            if constexpr (M::FORMAT == F32) {
                pairs[i] = make_pair(as_float(word(row, 8 * piece + 2 * i)), as_float(word(row, 8 * piece + 2 * i + 1)));
            } else {
                const u32 pair = word(row, 4 * piece + i);
                pairs[i] = M::FORMAT == F16 ? pair : make_pair(as_float(pair << 16), as_float(pair & 0xffff0000));
            }
        }
    }

    DEVICE void decode_integers(u32 (&pairs)[4], u32 row, u32 piece) const {
        using namespace decoding;
        constexpr Format F = M::FORMAT;
        if constexpr (F == IQ4_NL || F == IQ4_XS) {
            from_indices(pairs, word(row, piece), {0x4153687f, 0x0a162331, 0x26190d01, 0x71594535}, true);
        } else if constexpr (F == MXFP4 || F == NVFP4) {
            from_indices(pairs, word(row, piece), {0x03020100, 0x0c080604, 0x03020100, 0x0c080604}, false);
        } else {
            UNROLL for (u32 i = 0; i < 2; ++i) {
                const int quad = 2 * piece + i, crumb = quad % 4 * 2;
                u32* out = pairs + 2 * i;
                if constexpr (F == Q8_0) {
                    from_clean_lanes(out, word(row, quad) ^ 0x80808080, 0, 128);
                } else if constexpr (F == Q2_0 || F == Q2_K) {
                    from_lanes(out, word(row, quad / 4), crumb, 2, F == Q2_0);
                } else if constexpr (F == Q3_K) {
                    const int bit = crumb % 6;  // three bits from bit 6 would leave the byte
                    const u32 low = word(row, quad / 4) >> crumb - bit & 0x03030303 << bit;
                    from_clean_lanes(out, mask_and_fill(shift_by(extra[row], bit + 2 - quad), 0x04040404 << bit, low), bit, 4);
                } else if constexpr (F == Q4_0 || F == Q4_1 || F == Q4_K) {
                    from_lanes(out, word(row, piece), 4 * i, 4, F == Q4_0 ? 8 : 0);
                } else {
                    const u32 low = word(row, piece) >> 4 * i & 0x0f0f0f0f;
                    if constexpr (F == Q6_K)
                        from_clean_lanes(out, mask_and_fill(shift_by(word(row, 4 + quad / 4), 4 - crumb), 0x30303030, low), 0, 32);
                    else
                        from_clean_lanes(out, mask_and_fill(shift_by(extra[row], 4 - quad), 0x10101010, low), 0, F == Q5_0 ? 16 : 0);
                }
            }
        }
    }

    // A pair: scale and offset for a type that has both, else the scales of both halves or of both rows.
    DEVICE u32 integer_factors(u32 row, u32 s, u32 half) const {
        using namespace decoding;
        constexpr Format F = M::FORMAT;
        if constexpr (F == Q4_1 || F == Q5_1) {
            return scale[row];
        } else if constexpr (F == Q2_K || F == Q4_K || F == Q5_K) {
            const u32 carried = F == Q2_K ? mask_and_fill(field(sub_of(row), 8 * half, 8) * 0x1001, 0x000f000f, carrier(0))
                                          : neighbours(sub[0], 2 * row);
            return pair_multiply(remove_carrier(carried, 0, 0), scale[row] ^ 0x80000000);
        } else if constexpr (F == Q3_K) {
            const u32 high = field(block_extra[row], 4 * s, 4) * 0x40010;
            const u32 carried = mask_and_fill(high, 0x00300030, mask_and_fill(sub_of(row) * 0x1001, 0x000f000f, carrier(0)));
            return pair_multiply(remove_carrier(carried, 0, 32), spread(scale[0], row));
        } else if constexpr (F == Q6_K) {
            return pair_multiply(remove_carrier(neighbours(sub[0] ^ 0x80808080, 2 * row), 0, 128), spread(scale[0], row));
        } else if constexpr (F == IQ4_XS) {
            return pair_multiply(remove_carrier(neighbours(sub[0] ^ 0x8080, 0), 0, 128), scale[0]);
        } else if constexpr (F == MXFP4) {
            return make_pair(as_float(sub_of(0) << 23) / 2, as_float(sub_of(1) << 23) / 2);
        } else if constexpr (F == NVFP4) {
            return make_pair(from_e4m3(sub_of(row) & 255) / 2, from_e4m3(sub_of(row) >> 8) / 2);
        } else {
            return scale[0];
        }
    }

    static constexpr u32 half_of_factor(u32 row, u32 half) {
        return M::FORMAT == Q3_K || M::FORMAT == Q6_K || M::FORMAT == NVFP4 ? half : row;
    }

    DEVICE void decode_codebook(u32 (&pairs)[4], u32 row, u32 s, u32 piece) const {
        using namespace decoding;
        constexpr Format F = M::FORMAT;
        const auto* eights = shared_at<Vector<u32, 2>>(M::CODEBOOK_AT);
        const u32* fours = shared_at<u32>(M::CODEBOOK_AT);
        const float d = row ? high_of(scale[0]) : low_of(scale[0]);
        const auto odd = [](u32 code) { return float(2 * code + 1); };
        if constexpr (F == IQ1_S || F == IQ1_M) {
            const u32 high = F == IQ1_S ? field(sub_of(row), 3 * piece, 3) : field(sub_of(row), 4 * piece, 3);
            const bool below = field(sub_of(row), F == IQ1_S ? 15 : 4 * piece + 3, 1);
            float factor = d * odd(field(sub_of(row), 12, 3));
            if constexpr (F == IQ1_M) {
                const u32 first = scale[2 * row], second = scale[2 * row + 1];
                const u32 half = field(first, 12, 4) | first >> 28 << 4 | field(second, 12, 4) << 8 | second >> 28 << 12;
                factor = low_of(half) * odd(field(s < 4 ? first : second, s / 2 % 2 * 16 + s % 2 * 6 + piece / 2 * 3, 3));
            }
            const auto bytes = eights[field(extra[row], 8 * piece, 8) + 256 * high];
            UNROLL for (u32 i = 0; i < 4; ++i)
                pairs[i] = pair_multiply_add(remove_carrier(neighbours(bytes[i / 2] ^ 0x80808080, i % 2 * 2), 0, 128),
                                             twice(factor), twice(below ? -factor / 8 : factor / 8));
        } else if constexpr (F == IQ2_XXS) {
            from_codebook(pairs, eights[field(word(row, 0), 8 * piece, 8)], with_parity(field(word(row, 1), 7 * piece, 7)),
                          d * odd(word(row, 1) >> 28) / 8);
        } else if constexpr (F == IQ2_XS) {
            const u32 code = field(word(row, piece / 2), piece % 2 * 16, 16);
            from_codebook(pairs, eights[code & 511], with_parity(code >> 9), d * odd(field(sub_of(row), piece / 2 * 4, 4)) / 8);
        } else if constexpr (F == IQ2_S) {
            from_codebook(pairs, eights[field(word(row, 0), 8 * piece, 8) + 256 * field(sub_of(row), 2 * piece, 2)],
                          field(word(row, 1), 8 * piece, 8), d * odd(field(sub_of(row), 8 + piece / 2 * 4, 4)) / 8);
        } else {
            Vector<u32, 2> bytes;
            UNROLL for (u32 i = 0; i < 2; ++i) {
                const u32 high = F == IQ3_S ? field(sub_of(row), 2 * piece + i, 1) : 0;
                bytes[i] = fours[field(word(row, piece / 2), piece % 2 * 16 + 8 * i, 8) + 256 * high];
            }
            if constexpr (F == IQ3_S)
                from_codebook(pairs, bytes, field(extra[row], 8 * piece, 8), d * odd(field(block_extra[row], 4 * s, 4)));
            else
                from_codebook(pairs, bytes, with_parity(field(extra[row], 7 * piece, 7)), d * odd(extra[row] >> 28) / 4);
        }
    }
};

// A tile where it lies in global memory.
struct StoredTile {
    Memory& memory;
    Place place;

    static constexpr u32 place_in_line(u32 pair, u32) { return pair; }
    template <u32 COUNT> DEVICE void load(u32 (&words)[COUNT], u32 offset, u32 further = 0) const {
        memory.load_weights(words, place.argument, place.offset + offset + further);
    }
    DEVICE u32 two_bytes(u32 offset) const { return memory.load_weight_bytes(place.argument, place.offset + offset); }
};

// A tile past the matrix's last reads the last, and its results go unused.
template <class M> DEVICE StoredTile tile_of(Memory& memory, Place matrix, u32 tile) {
    return {memory, {matrix.argument, matrix.offset + (u64)smaller(tile, TILES_OF<M> - 1) * M::TILE_BYTES}};
}

// Decodes one row into shared memory, as f32. The caller stages the codebook before, and passes a barrier after.
template <class M> DEVICE void decode_row(Memory& memory, Place matrix, u32 row, float* values) {
    const float factor = factor_of<M>(memory, matrix);
    for (u32 group = thread_index(); group < GROUPS_OF<M>; group += THREADS) {
        Slot<M> slot;
        slot.load(tile_of<M>(memory, matrix, row / 16), group, row % 16 / 2);
        UNROLL for (u32 piece = 0; piece < 4; ++piece) {
            u32 a[2][4];
            slot.fragments(a, group, piece);
            UNROLL for (u32 i = 0; i < 2; ++i)
                ((Floats*)values)[8 * group + 2 * piece + i] = (row % 2 ? to_floats(a[i][1], a[i][3]) : to_floats(a[i][0], a[i][2])) * factor;
        }
    }
}
