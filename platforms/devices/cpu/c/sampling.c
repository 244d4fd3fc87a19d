// Sampling with no sort. A unit is one row, and `scratch` has two rows of `padded` floats for each.
#include "vector.h"

struct sample {
    const void *logits;
    const float *temperature, *top_p, *factor;
    const i64 *top_k, *seed, *step, *slots;
    const uint8_t *allowed;
    uint8_t *seen;
    i64 *faults, *out;
    float *scratch;
    i64 dtype, vocabulary, padded, slot_count;
    i64 mix_first, mix_second, index_step, token_step, codebook_offset;
};

static uint32_t mix(const struct sample *s, uint32_t x) {
    x = (x ^ x >> 16) * (uint32_t)s->mix_first;
    x = (x ^ x >> 15) * (uint32_t)s->mix_second;
    return x ^ x >> 15;
}

// Fills `scores` with the penalised and masked logits, and returns the largest.
static float adjust(const struct sample *s, i64 row, const uint8_t *seen, float *scores) {
    i64 size = s->vocabulary;
    ints broken = {0};
    for (i64 i = 0; i < size; i += LANES) {
        vec logits = load_some(s->logits, row * size + i, s->dtype, size - i);
        ints bad = ((ints)logits & 0x7F800000) == 0x7F800000;
        broken -= bad;
        store(scores, i, FLOAT32, choose(bad, splat(0), logits));
    }
    UNROLLED(i, LANES) s->faults[row] += broken[i];
    for (i64 i = 0; seen && s->factor[row] != 1 && i < size; i++)
        if (seen[i]) scores[i] = scores[i] > 0 ? scores[i] / s->factor[row] : scores[i] * s->factor[row];
    for (i64 i = 0; s->allowed && i < size; i++)
        if (!s->allowed[row * size + i]) scores[i] = -INFINITY;
    for (i64 i = size; i < s->padded; i++) scores[i] = -INFINITY;
    vec tops = splat(-INFINITY);
    for (i64 i = 0; i < size; i += LANES) tops = larger(load(scores, i, FLOAT32), tops);
    return largest(tops);
}

// The total weight of the scores that reach `bar`. With no weights, their count.
static double reaching(const float *scores, const float *weights, i64 size, float bar) {
    double total = 0;
    for (i64 start = 0; start < size; start += 64 * LANES) {  // Short runs keep float32's error small.
        vec run = {0};
        for (i64 i = start; i < MIN(size, start + 64 * LANES); i += LANES) {
            vec weight = weights ? load(weights, i, FLOAT32) : splat(1);
            run += choose(load(scores, i, FLOAT32) >= bar, weight, splat(0));
        }
        total += sum(run);
    }
    return total;
}

// The highest bar that `wanted` weight reaches. No score is above 0, so their order is that of their bits.
static float highest_bar(const float *scores, const float *weights, i64 size, double wanted) {
    union { float depth; uint32_t bits; } middle, low = {0}, high = {INFINITY};
    while (low.bits < high.bits) {
        middle.bits = (low.bits + high.bits) / 2;
        if (reaching(scores, weights, size, -middle.depth) >= wanted) high = middle;
        else low.bits = middle.bits + 1;
    }
    return -low.depth;
}

static i64 sample_row(const struct sample *s, i64 row, float *scores, float *weights, float top) {
    i64 size = s->vocabulary, top_k = s->top_k[row], token = 0;
    for (i64 i = 0; i < size; i += LANES) {
        vec scaled = (load(scores, i, FLOAT32) - top) / s->temperature[row];
        store(scores, i, FLOAT32, scaled);
        store(weights, i, FLOAT32, exponential(scaled));
    }
    float bar = top_k > 0 && top_k < size ? highest_bar(scores, 0, size, top_k) : -INFINITY;
    if (s->top_p[row] < 1)
        bar = highest_bar(scores, weights, size, s->top_p[row] * reaching(scores, weights, size, bar));
    uint32_t key = mix(s, s->seed[row] + s->step[row] * s->index_step + s->codebook_offset);
    float best = -INFINITY, reach = INFINITY;
    for (i64 i = 0; i < size; i++) {
        if (scores[i] < bar) continue;
        float uniform = ((mix(s, key + i * s->token_step) >> 9) + 0.5f) * 0x1p-23f;
        // The noise is below -log(1 - uniform), which rules most tokens out with no logarithm.
        if (1 - uniform > weights[i] * reach) continue;
        float noisy = scores[i] + log1pf(-1 / log1pf(uniform - 1) - 1);
        if (noisy > best) best = noisy, reach = 1.01f * expf(-best), token = i;
    }
    return token;
}

int sample(const struct sample *s, i64 begin, i64 end) {
    for (i64 row = begin; row < end; row++) {
        if (s->seen && (s->slots[row] < 0 || s->slots[row] >= s->slot_count)) return BAD_INDEX;
        uint8_t *seen = s->seen ? s->seen + s->slots[row] * s->vocabulary : 0;
        float *scores = s->scratch + 2 * row * s->padded, top = adjust(s, row, seen, scores);
        i64 token = 0;
        if (s->temperature[row] != 0) token = sample_row(s, row, scores, scores + s->padded, top);
        else while (scores[token] < top) token++;
        s->out[row] = token;
        if (seen) seen[token] = 1;
    }
    return DONE;
}
