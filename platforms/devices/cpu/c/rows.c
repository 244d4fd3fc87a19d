// Kernels whose unit is one row.
#include "vector.h"

struct embed {
    const void *tables;
    const i64 *ids;
    void *out;
    i64 dtype, count, entries, width, row_stride, id_stride;
};

int embed(const struct embed *e, i64 begin, i64 end) {
    for (i64 row = begin; row < end; row++) {
        for (i64 i = 0; i < e->width; i += LANES) {
            vec total = {0};
            for (i64 table = 0; table < e->count; table++) {
                i64 id = e->ids[row * e->row_stride + table * e->id_stride];
                if (id >= e->entries) return BAD_INDEX;
                if (id < 0) continue;
                i64 at = (table * e->entries + id) * e->width + i;
                total += load_some(e->tables, at, e->dtype, e->width - i);
            }
            store_some(e->out, row * e->width + i, e->dtype, e->width - i, total);
        }
    }
    return DONE;
}

struct rms_norm {
    const void *x, *weight;
    void *out;
    i64 dtype, weight_dtype, out_dtype, width;
    double eps;
};

int rms_norm(const struct rms_norm *n, i64 begin, i64 end) {
    for (i64 at = begin * n->width; at < end * n->width; at += n->width) {
        float scale = inverse_rms(n->x, at, n->dtype, n->width, n->eps);
        for (i64 i = 0; i < n->width; i += LANES) {
            i64 left = n->width - i;
            vec y = load_some(n->x, at + i, n->dtype, left) * scale;
            y *= load_some(n->weight, i, n->weight_dtype, left);
            store_some(n->out, at + i, n->out_dtype, left, y);
        }
    }
    return DONE;
}

// Gives each stream's `past` rows of history and then its `time` new ones in float32, and the next history.
struct activate {
    const void *x, *before;
    const float *frequency, *scale;
    void *after;
    float *out;
    i64 dtype, time, past, width, before_stride, after_stride;
};

int activate(const struct activate *a, i64 begin, i64 end) {
    for (i64 row = begin; row < end; row++) {
        i64 stream = row / (a->past + a->time), step = row % (a->past + a->time), fresh = step >= a->past;
        const void *from = fresh ? a->x : a->before;
        i64 at = fresh ? (stream * a->time + step - a->past) * a->width
                       : stream * a->before_stride + step * a->width;
        i64 in_history = stream * a->after_stride + (step - a->time) * a->width;
        for (i64 i = 0; i < a->width; i += LANES) {
            i64 left = a->width - i;
            vec v = load_some(from, at + i, a->dtype, left);
            if (fresh && a->frequency) {
                vec wave = sine_squared(v * load_some(a->frequency, i, FLOAT32, left)), rounded;
                // Rounded as the history will be, so that chunks give what the whole does.
                store(&rounded, 0, a->dtype, v + load_some(a->scale, i, FLOAT32, left) * wave);
                v = load(&rounded, 0, a->dtype);
            }
            store_some(a->out, row * a->width + i, FLOAT32, left, v);
            if (step >= a->time) store_some(a->after, in_history + i, a->dtype, left, v);
        }
    }
    return DONE;
}

// Whether a 16-bit dtype holds every value exactly. With `out`, it also stores them there.
int narrow(const float *x, i64 count, i64 dtype, void *out) {
    for (i64 i = 0; i < count; i += LANES) {
        vec v = load_some(x, i, FLOAT32, count - i), rounded;
        store(&rounded, 0, dtype, v);
        rounded = load(&rounded, 0, dtype);
        if (memcmp(&rounded, &v, sizeof v)) return 0;
        if (out) store_some(out, i, dtype, count - i, v);
    }
    return 1;
}
