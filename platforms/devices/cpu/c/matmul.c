// Products of float32 rows with weights of any dtype. A result's bits depend on neither the other rows
// nor the threads, nor on the dtype that holds the same weights.
#include "product.h"

// Four weight rows by TILE tokens fill the vector registers. Weights are fetched AHEAD bytes early.
enum { TILE = LANES == 8 ? 3 : 6, AHEAD = 3072 };

// A weight row is `taps` runs of `inputs`, and each tap meets the row of x that lies `dilation` further on.
// Each `time` tokens have (taps - 1) x dilation more rows of x before them.
struct matmul {
    struct result result;
    const float *x;
    const char *weight;
    i64 weight_dtype, inputs, taps, dilation, time;
};

INLINE void tile(const struct matmul *m, int dtype, int tokens, const char *const rows[4],
                 const float *const *x, float (*sums)[COLUMNS], int column, int streams) {
    vec totals[TILE][4] = {0};
    i64 whole = m->inputs / LANES * LANES;
    // The rows lie side by side, so one pointer that runs four times as fast fetches the ones to come.
    const char *ahead = rows[3] + m->taps * m->inputs * item_size(dtype) + AHEAD;
    for (i64 tap = 0; tap < m->taps; tap++) {
        i64 in_row = tap * m->inputs, in_x = in_row * m->dilation;
        for (i64 k = 0; k < whole; k += LANES) {
            vec inputs[TILE];
            UNROLLED(t, tokens) inputs[t] = load(x[t], in_x + k, FLOAT32);
            UNROLLED(r, 4) {
                vec weights = load(rows[r], in_row + k, dtype);
                UNROLLED(t, tokens) totals[t][r] += weights * inputs[t];
            }
            if (streams) {
                UNROLLED(line, (4 * LANES * item_size(dtype) + 63) / 64) fetch(ahead, 16 * line, FLOAT32);
                ahead += 4 * LANES * item_size(dtype);
            }
        }
    }
    UNROLLED(t, tokens) *(quad *)&sums[t][column] = four_sums(totals[t]);
}

INLINE void tiles(const struct matmul *m, int dtype, i64 tokens, const char *const rows[4],
                  const float *const *x, float (*sums)[COLUMNS], int column) {
    i64 t = 0;
    for (; t + TILE <= tokens; t += TILE) tile(m, dtype, TILE, rows, x + t, sums + t, column, t == 0);
    if (TILE > 4 && t + 4 <= tokens) tile(m, dtype, 4, rows, x + t, sums + t, column, t == 0), t += 4;
    if (t + 2 <= tokens) tile(m, dtype, 2, rows, x + t, sums + t, column, t == 0), t += 2;
    if (t < tokens) tile(m, dtype, 1, rows, x + t, sums + t, column, t == 0);
}

// Adds the products of the inputs past the last whole vector.
static void remainders(const struct matmul *m, i64 tokens, const char *const rows[4], const float *const *x,
                       float (*sums)[COLUMNS], int column) {
    i64 left = m->inputs % LANES;
    for (i64 tap = 0; tap < m->taps; tap++) {
        i64 in_row = tap * m->inputs, in_x = in_row * m->dilation, k = m->inputs - left;
        vec weights[4];
        UNROLLED(r, 4) weights[r] = load_some(rows[r], in_row + k, m->weight_dtype, left);
        for (i64 t = 0; t < tokens; t++) {
            vec inputs = load_some(x[t], in_x + k, FLOAT32, left), products[4];
            UNROLLED(r, 4) products[r] = weights[r] * inputs;
            *(quad *)&sums[t][column] += four_sums(products);
        }
    }
}

// The sums of `count` weight rows from `first` on.
static __attribute__((noinline)) void products(const struct matmul *m, i64 first, i64 count, i64 tokens,
                                               const float *const *x, float (*sums)[COLUMNS]) {
    i64 row_bytes = m->taps * m->inputs * item_size(m->weight_dtype);
    if (count < COLUMNS) memset(sums, 0, tokens * sizeof *sums);
    for (int column = 0; column < count; column += 4) {
        const char *rows[4];
        UNROLLED(r, 4) rows[r] = m->weight + (first + MIN(column + r, count - 1)) * row_bytes;
        if (m->weight_dtype == FLOAT32) tiles(m, FLOAT32, tokens, rows, x, sums, column);
        else if (m->weight_dtype == BFLOAT16) tiles(m, BFLOAT16, tokens, rows, x, sums, column);
        else tiles(m, FLOAT16, tokens, rows, x, sums, column);
        if (m->inputs % LANES) remainders(m, tokens, rows, x, sums, column);
    }
}

int matmul(const struct matmul *m, i64 begin, i64 end) {
    i64 past = (m->taps - 1) * m->dilation;
    const float *x[BLOCK];
    float sums[BLOCK][COLUMNS], ups[BLOCK][COLUMNS];
    for (i64 index = begin; index < end; index++) {
        struct unit u = unit_at(&m->result, index);
        for (i64 t = 0; t < u.tokens && (index == begin || u.first == 0); t++)
            x[t] = m->x + (u.token + t + (u.token + t) / m->time * past) * m->inputs;
        products(m, u.first, u.count, u.tokens, x, sums);
        if (m->result.gated) products(m, m->result.outputs + u.first, u.count, u.tokens, x, ups);
        finish(&m->result, u, sums, ups);
    }
    return DONE;
}
