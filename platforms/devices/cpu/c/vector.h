// Vectors of float32 for AVX-512, AVX2 and NEON, and their loads and stores in each dtype.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

// PICK gives each lane one of the LANES / 4 floats at `p`.
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define EACH_QUAD(f) f(0), f(4), f(8), f(12)
#define EXTEND(p) _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(p)))
#define FROM_HALVES(p) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(p)))
#define TO_HALVES(p, v) _mm256_storeu_si256((void *)(p), _mm512_cvtps_ph(v, 0))
#define BYTES_TO_INTS(p) _mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)(p)))
#define BYTES_TO_SHORTS(p) _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(p)))
#define PICK(p, places) _mm512_permutexvar_ps((__m512i)(places), _mm512_castps128_ps512(_mm_loadu_ps(p)))
#define RELAX() _mm_pause()
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define EACH_QUAD(f) f(0), f(4)
#define EXTEND(p) _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(p)))
#define FROM_HALVES(p) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(p)))
#define TO_HALVES(p, v) _mm_storeu_si128((void *)(p), _mm256_cvtps_ph(v, 0))
#define BYTES_TO_INTS(p) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(p)))
#define BYTES_TO_SHORTS(p) _mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)(p)))
#define PICK(p, places) _mm256_permutevar_ps(_mm256_broadcast_ps((const void *)(p)), (__m256i)(places))
#define RELAX() _mm_pause()
#else
#include <arm_neon.h>
#define LANES 4
#define EACH_QUAD(f) f(0)
#define EXTEND(p) vmovl_u16(vld1_u16(p))
#define FROM_HALVES(p) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)))
#define TO_HALVES(p, v) vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)(v))))
#define BYTES_TO_INTS(p) vmovl_s16(BYTES_TO_SHORTS(p))
#define BYTES_TO_SHORTS(p) vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vld1_dup_u32((const void *)(p)))))
#define PICK(p, places) vld1q_dup_f32(p)
#define RELAX() __asm__ volatile("yield")
#endif

#ifdef __clang__
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, EACH_QUAD(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, (ints){EACH_QUAD(f)})
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words_anywhere __attribute__((vector_size(4 * LANES), aligned(1)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));
typedef float quad __attribute__((vector_size(16), aligned(4)));

enum { FLOAT32, BFLOAT16, FLOAT16 };

// What a kernel returns.
enum { DONE, BAD_INDEX };

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ints mask, vec yes, vec no) { return (vec)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE i64 item_size(i64 dtype) { return dtype == FLOAT32 ? 4 : 2; }

// Asks for a line of memory to be brought to the second-level cache.
INLINE void fetch(const void *base, i64 at, i64 dtype) {
    __builtin_prefetch((const char *)base + at * item_size(dtype), 0, 2);
}

INLINE vec load(const void *base, i64 at, i64 dtype) {
    if (dtype == FLOAT32) return *(const vec *)((const float *)base + at);
    const uint16_t *from = (const uint16_t *)base + at;
    return dtype == BFLOAT16 ? (vec)((bits)EXTEND(from) << 16) : (vec)FROM_HALVES(from);
}

// Rounds to the nearest value, and to the even one from halfway.
INLINE void store(void *base, i64 at, i64 dtype, vec v) {
    if (dtype == FLOAT32) {
        *(vec *)((float *)base + at) = v;
    } else if (dtype == BFLOAT16) {
        bits rounded = ((bits)v + 0x7FFF + ((bits)v >> 16 & 1)) >> 16;
        *(halves *)((uint16_t *)base + at) = __builtin_convertvector(rounded | (bits)(v != v), halves);
    } else {
        TO_HALVES((uint16_t *)base + at, v);
    }
}

// The next `left` values or a whole vector, whichever is less. The other lanes read as 0.
static vec load_some(const void *base, i64 at, i64 dtype, i64 left) {
    if (left >= LANES) return load(base, at, dtype);
    vec part = {0};
    memcpy(&part, (const char *)base + at * item_size(dtype), left * item_size(dtype));
    return load(&part, 0, dtype);
}

static void store_some(void *base, i64 at, i64 dtype, i64 left, vec v) {
    vec part;
    if (left >= LANES) {
        store(base, at, dtype, v);
    } else {
        store(&part, 0, dtype, v);
        memcpy((char *)base + at * item_size(dtype), &part, left * item_size(dtype));
    }
}

INLINE quad fold(vec v) {
    union { vec whole; quad parts[LANES / 4]; } u = {v};
    quad total = u.parts[0];
    UNROLLED(i, LANES / 4 - 1) total += u.parts[i + 1];
    return total;
}

INLINE float sum(vec v) {
    quad q = fold(v);
    return (q[0] + q[1]) + (q[2] + q[3]);
}

INLINE float largest(vec v) {
    float top = v[0];
    UNROLLED(i, LANES) top = MAX(v[i], top);
    return top;
}

#define LOW_PAIRS(i) i, LANES + i, i + 1, LANES + i + 1
#define HIGH_PAIRS(i) i + 2, LANES + i + 2, i + 3, LANES + i + 3
#define LOW_HALVES(i) i, i + 1, LANES + i, LANES + i + 1
#define HIGH_HALVES(i) i + 2, i + 3, LANES + i + 2, LANES + i + 3

// The sums of four vectors, each in the same order.
INLINE quad four_sums(const vec v[4]) {
    vec a = SHUFFLE(v[0], v[1], LOW_PAIRS) + SHUFFLE(v[0], v[1], HIGH_PAIRS);
    vec b = SHUFFLE(v[2], v[3], LOW_PAIRS) + SHUFFLE(v[2], v[3], HIGH_PAIRS);
    return fold(SHUFFLE(a, b, LOW_HALVES) + SHUFFLE(a, b, HIGH_HALVES));
}

// Adding this leaves the nearest whole number in a float's low bits.
#define ROUNDER 12582912.0f

// A Taylor series about the nearest multiple of ln 2. It is 0 below -87, and infinite above 88.
INLINE vec exponential(vec x) {
    vec shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f, series = splat(1);
    UNROLLED(i, 7) series = 1.0f + series * (r * (1.0f / (7 - i)));
    vec power = series * (vec)(((bits)shifted + 127) << 23);
    return choose(x < -87.0f, splat(0), choose(x > 88.0f, splat(INFINITY), power));
}

// A Taylor series about the nearest multiple of pi. The cap matters only where floats lie radians apart.
INLINE vec sine_squared(vec x) {
    vec n = x * 0.318309886f + ROUNDER - ROUNDER;
    vec r = x - n * 3.140625f - n * 9.67502594e-4f - n * 1.50995799e-7f;
    vec square = choose(r * r > 4.0f, splat(4), r * r), series = splat(1);
    UNROLLED(i, 6) series = 1.0f - series * (square * (1.0f / ((12 - 2 * i) * (13 - 2 * i))));
    return square * series * series;
}

// What RMSNorm multiplies `width` values by.
static float inverse_rms(const void *x, i64 at, i64 dtype, i64 width, float eps) {
    vec squares = {0};
    for (i64 i = 0; i < width; i += LANES) {
        vec v = load_some(x, at + i, dtype, width - i);
        squares += v * v;
    }
    return 1 / sqrtf(sum(squares) / width + eps);
}
