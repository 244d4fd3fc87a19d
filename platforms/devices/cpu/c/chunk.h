// The runs of inputs in which a quantised product works, and their products with one weight row.
//
// A token's inputs are arranged once, to meet the weights in the order that is cheapest to unpack. With
// AVX-512 VNNI and integer weights, each lane's inputs become 24-bit integers with a shared scale, which is
// float32's own precision. Their three bytes are multiplied in turn, in half as many instructions.
#pragma once
#include "vector.h"

enum { FP8, INT8, INT4 };
enum { STEPS = 8, CHUNK = STEPS * LANES };

struct chunk {
    union {
        vec steps[STEPS];
        // From the highest byte to the lowest, for each of the weights' two vectors of bytes.
        struct { ints digits[3][2]; vec unit; };
    };
    // What the zero point adds to each lane's sum. Where the weight has its own, this is for one of 1.
    vec offset;
    // The group of each lane's inputs.
    ints groups;
};

#ifdef __AVX512F__
INLINE int in_bytes(i64 layout) { return layout != FP8 && __builtin_cpu_supports("avx512vnni"); }

// Adds each lane's four products of an unsigned and a signed byte. In assembly, one build serves
// processors with and without it.
INLINE ints add_products(ints sums, bits weights, ints inputs) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}
#define NEAREST(v) (bits) _mm512_cvtps_epi32(v)
#else
#define in_bytes(layout) 0
#define add_products(sums, weights, inputs) (sums)
#define NEAREST(v) (bits)(v)
#endif

// The last chunk is moved back to end with the row, so that no load passes the weight's end.
INLINE i64 chunk_start(i64 nominal, i64 inputs) { return MIN(nominal, inputs - CHUNK); }

INLINE vec to_floats(ints v) { return __builtin_convertvector(v, vec); }

// A step's weights, divided by their `worth`. In int4, a lane holds a word and a step is a nibble of it.
INLINE vec unpack(const char *row, int layout, int step) {
    if (layout == INT8) return to_floats((ints)BYTES_TO_INTS(row + step * LANES));
    if (layout == FP8) {  // One place further from the sign, the other seven bits are a float16's.
        halves shifted = (halves)BYTES_TO_SHORTS(row + step * LANES) << 7 & 0xBF80;
        return load(&shifted, 0, FLOAT16);
    }
    bits words = *(const words_anywhere *)row;
    return to_floats((ints)(step == 7 ? words >> 28 : words & 15u << 4 * step));
}

INLINE float worth(int layout, int step) {
    return layout == FP8 ? 256 : layout == INT8 || step == 7 ? 1 : 1.0f / (1 << 4 * step);
}

// One of a chunk's two vectors of weights, as unsigned bytes: int8 is raised by 128.
INLINE bits unpack_bytes(const char *row, int layout, int half) {
    const words_anywhere *words = (const void *)row;
    return layout == INT8 ? words[half] ^ 0x80808080 : words[0] >> 4 * half & 0x0F0F0F0F;
}

// Adds a chunk's products to each lane, for `tokens` by four weight rows.
INLINE void multiply(vec (*parts)[4], int tokens, const struct chunk *const *x, const char *const rows[4],
                     int layout, int bytes) {
    if (!bytes) {
        UNROLLED(step, STEPS) UNROLLED(r, 4) {
            vec weights = unpack(rows[r], layout, step);
            UNROLLED(t, tokens) parts[t][r] += weights * x[t]->steps[step];
        }
        return;
    }
    bits weights[4][2];
    UNROLLED(r, 4) UNROLLED(half, 2) weights[r][half] = unpack_bytes(rows[r], layout, half);
    UNROLLED(t, tokens) {
        ints sums[4] = {0};
        UNROLLED(digit, 3) {
            if (digit == 2 && layout == INT8) {  // The whole sum would pass 32 bits.
                UNROLLED(r, 4) parts[t][r] += to_floats(sums[r]) * (x[t]->unit * 256), sums[r] = (ints){0};
            }
            UNROLLED(r, 4) sums[r] = (ints)((bits)sums[r] << 8);
            UNROLLED(half, 2) UNROLLED(r, 4) {
                sums[r] = add_products(sums[r], weights[r][half], x[t]->digits[digit][half]);
            }
        }
        UNROLLED(r, 4) parts[t][r] += to_floats(sums[r]) * x[t]->unit;
    }
}

#define EVENS(i) 2 * i, 2 * i + 2, 2 * i + 4, 2 * i + 6
#define ODDS(i) 2 * i + 1, 2 * i + 3, 2 * i + 5, 2 * i + 7

// Puts the even values before the odd ones. Three rounds give each lane eight neighbours, one in each vector.
INLINE void deal(vec v[STEPS]) {
    vec dealt[STEPS];
    UNROLLED(i, STEPS / 2) {
        dealt[i] = SHUFFLE(v[2 * i], v[2 * i + 1], EVENS);
        dealt[STEPS / 2 + i] = SHUFFLE(v[2 * i], v[2 * i + 1], ODDS);
    }
    UNROLLED(i, STEPS) v[i] = dealt[i];
}

// Fills a chunk from its inputs in their natural order. A NaN among them reaches the result by `offset`.
INLINE void fill(struct chunk *chunk, vec v[STEPS], int layout, float zero) {
    int bytes = in_bytes(layout);
    for (int round = 0; round < (layout == INT4 ? 3 : bytes ? 2 : 0); round++) deal(v);
    vec total = {0}, top = splat(1e-30f);
    UNROLLED(step, STEPS) total += v[step];
    chunk->offset = total * -zero;
    if (!bytes) {
        UNROLLED(step, STEPS) chunk->steps[step] = v[step] * worth(layout, step);
        return;
    }
    UNROLLED(step, STEPS) top = larger(top, (vec)((bits)v[step] & 0x7FFFFFFF));
    chunk->unit = top * (1.0f / (127 << 16));
    vec per_unit = 1.0f / chunk->unit;
    bits digits[3][2] = {0};
    UNROLLED(step, STEPS) {
        bits whole = (NEAREST(v[step] * per_unit) + 0x8080) ^ 0x8080;  // Each of its bytes is now signed.
        UNROLLED(digit, 3) digits[digit][step % 2] |= (whole >> 8 * (2 - digit) & 255) << 8 * (step / 2);
    }
    memcpy(chunk->digits, digits, sizeof digits);
}
