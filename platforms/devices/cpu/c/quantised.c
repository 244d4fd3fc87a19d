// Products with quantised weights, which are unpacked in registers. The inputs keep float32's precision, and
// a result's bits depend on neither the other rows nor the threads.
#include "chunk.h"
#include "product.h"

// Four weight rows by TILE tokens fill the vector registers. Weights are fetched AHEAD bytes early.
enum { TILE = LANES == 8 ? 2 : 4, AHEAD = 8192 };

// What `multiply` reads a weight of 0 as, where there are no zero points.
INLINE float usual_zero(i64 layout) { return layout == INT4 ? 8 : in_bytes(layout) ? 128 : 0; }

// A unit is a token. `stride` counts the floats between two tokens' chunks.
struct arrange {
    const void *x, *norm;
    float *out;
    i64 dtype, norm_dtype, layout, has_zeros, inputs, group, stride;
    double eps;
};

#define COUNTING(i) i, i + 1, i + 2, i + 3

int arrange(const struct arrange *a, i64 begin, i64 end) {
    const ints lanes = {EACH_QUAD(COUNTING)};
    float zero = a->has_zeros ? 1 : usual_zero(a->layout);
    for (i64 token = begin; token < end; token++) {
        i64 row = token * a->inputs;
        float scale = a->norm ? inverse_rms(a->x, row, a->dtype, a->inputs, a->eps) : 1;
        struct chunk *chunk = (struct chunk *)(a->out + token * a->stride);
        for (i64 nominal = 0; nominal < a->inputs; nominal += CHUNK, chunk++) {
            int start = chunk_start(nominal, a->inputs), group = a->group;
            vec v[STEPS];
            UNROLLED(step, STEPS) {
                int at = start + step * LANES;
                v[step] = load(a->x, row + at, a->dtype);
                if (a->norm) v[step] = v[step] * scale * load(a->norm, at, a->norm_dtype);
                v[step] = choose(lanes + at >= (int)nominal, v[step], splat(0));  // The last chunk overlaps.
            }
            fill(chunk, v, a->layout, zero);
            vec middles = to_floats(lanes * STEPS + start) + STEPS / 2;
            chunk->groups = __builtin_convertvector(middles / (float)group, ints);
        }
    }
    return DONE;
}

struct quantised_matmul {
    struct result result;
    const float *x;
    const char *values;
    const void *scales;
    const int8_t *zeros;
    i64 layout, scale_dtype, inputs, groups, stride;
};

// A weight row, with its scales and zero points in float32.
struct row {
    const char *values;
    const float *scales, *zeros;
};

// Each lane's scale or zero point. At 8 bits a chunk lies in one group.
INLINE vec by_lane(const float *by_group, const struct chunk *chunk, int layout) {
    int first = chunk->groups[0];
    return layout == INT4 ? (vec)PICK(by_group + first, chunk->groups - first) : splat(by_group[first]);
}

// `bytes` is `in_bytes` of the layout, as a constant. The first tile of its rows `streams` them from memory.
INLINE void tile(const struct quantised_matmul *m, int layout, int bytes, int tokens,
                 const struct row rows[4], const float *x, float (*sums)[COLUMNS], int column, int streams) {
    vec totals[TILE][4] = {0};
    int per_byte = layout == INT4 ? 2 : 1;
    // The rows lie side by side, so one pointer that runs four times as fast fetches the ones to come.
    const char *ahead = rows[3].values + m->inputs / per_byte + AHEAD;
    for (i64 nominal = 0; nominal < m->inputs; nominal += CHUNK, x += sizeof(struct chunk) / sizeof *x) {
        size_t at = (size_t)chunk_start(nominal, m->inputs) / per_byte;
        const struct chunk *chunks[TILE];
        vec parts[TILE][4];
        UNROLLED(t, tokens) chunks[t] = (const struct chunk *)(x + t * m->stride);
        UNROLLED(r, 4) UNROLLED(t, tokens) parts[t][r] = chunks[t]->offset;
        if (m->zeros)
            UNROLLED(r, 4) UNROLLED(t, tokens) parts[t][r] *= by_lane(rows[r].zeros, chunks[0], layout);
        const char *values[4];
        UNROLLED(r, 4) values[r] = rows[r].values + at;
        multiply(parts, tokens, chunks, values, layout, bytes);
        UNROLLED(r, 4) UNROLLED(t, tokens) {
            totals[t][r] += parts[t][r] * by_lane(rows[r].scales, chunks[0], layout);
        }
        if (streams) {
            UNROLLED(line, 4 * CHUNK / per_byte / 64) fetch(ahead, 16 * line, FLOAT32);
            ahead += 4 * CHUNK / per_byte;
        }
    }
    UNROLLED(t, tokens) *(quad *)&sums[t][column] = four_sums(totals[t]);
}

INLINE void tiles(const struct quantised_matmul *m, int layout, int bytes, i64 tokens,
                  const struct row rows[4], const float *x, float (*sums)[COLUMNS], int column) {
    i64 t = 0;
    for (; t + TILE <= tokens; t += TILE)
        tile(m, layout, bytes, TILE, rows, x + t * m->stride, sums + t, column, t == 0);
    for (; t < tokens; t++) tile(m, layout, bytes, 1, rows, x + t * m->stride, sums + t, column, t == 0);
}

// The sums of a unit's tokens with as many weight rows as it has outputs, from `first` on.
static __attribute__((noinline)) void unit_sums(const struct quantised_matmul *m, struct unit u, i64 first,
                                                float (*sums)[COLUMNS]) {
    i64 row_bytes = m->layout == INT4 ? m->inputs / 2 : m->inputs, count = u.count * m->groups;
    int bytes = in_bytes(m->layout);
    float raised = m->layout == INT8 ? usual_zero(INT8) : 0;
    _Alignas(64) float scales[count + 2 * LANES], zeros[count + 2 * LANES];
    for (i64 i = 0; i < count; i += LANES) {
        i64 at = first * m->groups + i, dtype = m->scale_dtype;
        vec *to = (vec *)&scales[i];
        *to = i + LANES <= count ? load(m->scales, at, dtype) : load_some(m->scales, at, dtype, count - i);
        fetch(m->scales, at + 2 * count + 8 * LANES, dtype);
    }
    for (i64 i = 0; m->zeros && i < count; i += LANES) {
        const int8_t *from = m->zeros + first * m->groups + i;
        if (i + LANES <= count) *(vec *)&zeros[i] = unpack((const char *)from, INT8, 0) + raised;
        else for (i64 j = 0; i + j < count; j++) zeros[i + j] = from[j] + raised;
    }
    if (u.count < COLUMNS) memset(sums, 0, u.tokens * sizeof *sums);
    const float *x = m->x + u.token * m->stride;
    for (int column = 0; column < u.count; column += 4) {
        struct row rows[4];
        UNROLLED(r, 4) {
            i64 row = MIN(column + r, u.count - 1), group = row * m->groups;
            rows[r] = (struct row){m->values + (first + row) * row_bytes, scales + group, zeros + group};
        }
        if (bytes && m->layout == INT4) tiles(m, INT4, 1, u.tokens, rows, x, sums, column);
        else if (bytes) tiles(m, INT8, 1, u.tokens, rows, x, sums, column);
        else if (m->layout == INT4) tiles(m, INT4, 0, u.tokens, rows, x, sums, column);
        else if (m->layout == INT8) tiles(m, INT8, 0, u.tokens, rows, x, sums, column);
        else tiles(m, FP8, 0, u.tokens, rows, x, sums, column);
    }
}

int quantised_matmul(const struct quantised_matmul *m, i64 begin, i64 end) {
    float sums[BLOCK][COLUMNS], ups[BLOCK][COLUMNS];
    for (i64 index = begin; index < end; index++) {
        struct unit u = unit_at(&m->result, index);
        unit_sums(m, u, u.first, sums);
        if (m->result.gated) unit_sums(m, u, m->result.outputs + u.first, ups);
        finish(&m->result, u, sums, ups);
    }
    return DONE;
}
