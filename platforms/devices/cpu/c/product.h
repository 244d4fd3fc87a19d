// What the matrix products share: their unit of work, and all that follows the sums.
#pragma once
#include "vector.h"

// A unit is COLUMNS outputs of BLOCK tokens.
enum { COLUMNS = 16, BLOCK = 48 };

struct result {
    const void *bias, *residual;
    void *out;
    i64 dtype, tokens, outputs, gated;
};

struct unit {
    i64 token, tokens, first, count;
};

INLINE struct unit unit_at(const struct result *r, i64 index) {
    i64 across = (r->outputs + COLUMNS - 1) / COLUMNS;
    i64 token = index / across * BLOCK, first = index % across * COLUMNS;
    return (struct unit){token, MIN(BLOCK, r->tokens - token), first, MIN(COLUMNS, r->outputs - first)};
}

// Applies the bias, the gate and the residual. `ups` are the sums of a gated weight's second half.
INLINE void finish(const struct result *r, struct unit u, float (*sums)[COLUMNS], float (*ups)[COLUMNS]) {
    for (i64 t = 0; t < u.tokens; t++) {
        for (int i = 0; i < u.count; i += LANES) {
            i64 column = u.first + i, at = (u.token + t) * r->outputs + column, left = u.count - i;
            vec y = load(sums[t], i, FLOAT32);
            if (r->bias) y += load_some(r->bias, column, r->dtype, left);
            if (r->gated) {
                vec up = load(ups[t], i, FLOAT32);
                if (r->bias) up += load_some(r->bias, r->outputs + column, r->dtype, left);
                y = y / (1.0f + exponential(-y)) * up;
            }
            if (r->residual) y += load_some(r->residual, at, r->dtype, left);
            store_some(r->out, at, r->dtype, left, y);
        }
    }
}
