// The rotation and cache write, and attention over pages. A head is whole vectors.
#include "vector.h"

enum { WIDEST_HEAD = 512, QUERIES = 4, KEYS = 64 };

// A unit is one head of one token.
struct rope_store {
    const void *qkv, *query_norm, *key_norm;
    const float *cos, *sin;
    const i64 *write_at;
    void *q, *keys, *values;
    i64 dtype, norm_dtype, heads, kv_heads, dim, places, parts;
    double eps;
    i64 slices[];
};

int rope_store(const struct rope_store *r, i64 begin, i64 end) {
    i64 all = r->heads + 2 * r->kv_heads, dim = r->dim, piece = dim / r->parts;
    float x[WIDEST_HEAD];
    for (i64 unit = begin; unit < end; unit++) {
        i64 token = unit / all, head = unit % all, place = r->write_at[token];
        int is_query = head < r->heads, turns = head < r->heads + r->kv_heads;
        const void *norm = !turns ? 0 : is_query ? r->query_norm : r->key_norm;
        if (place < 0 || place >= r->places) return BAD_INDEX;
        for (i64 i = 0; i < dim; i += LANES) store(x, i, FLOAT32, load(r->qkv, unit * dim + i, r->dtype));
        for (i64 start = 0; norm && start < dim; start += piece) {
            float scale = inverse_rms(x, start, FLOAT32, piece, r->eps);
            for (i64 i = start; i < start + piece; i += LANES) {
                i64 left = start + piece - i;
                vec scaled = load_some(x, i, FLOAT32, left) * scale;
                store_some(x, i, FLOAT32, left, scaled * load_some(norm, i, r->norm_dtype, left));
            }
        }
        for (i64 slice = 0, start = 0; turns && start < dim; start += r->slices[slice++]) {
            for (i64 i = 0, half = r->slices[slice] / 2; i < half; i += LANES) {
                i64 left = half - i, pair = (token * dim + start) / 2 + i;
                vec cos = load_some(r->cos, pair, FLOAT32, left);
                vec sin = load_some(r->sin, pair, FLOAT32, left);
                vec a = load_some(x, start + i, FLOAT32, left);
                vec b = load_some(x, start + half + i, FLOAT32, left);
                store_some(x, start + i, FLOAT32, left, a * cos - b * sin);
                store_some(x, start + half + i, FLOAT32, left, b * cos + a * sin);
            }
        }
        void *to = is_query ? r->q : turns ? r->keys : r->values;
        i64 at = is_query ? token * r->heads + head : place * r->kv_heads + (head - r->heads) % r->kv_heads;
        for (i64 i = 0; i < dim; i += LANES) store(to, at * dim + i, r->dtype, load(x, i, FLOAT32));
    }
    return DONE;
}

// `attend` takes up to QUERIES heads that share their keys, over one of `splits` spans of them. For each it
// leaves a part: the weighted values, the largest score and the total weight. `merge` joins a head's parts.
struct attention {
    const void *q, *keys, *values;
    const int32_t *table, *lengths, *visible;
    float *parts;
    void *out;
    i64 dtype, rows, heads, kv_heads, dim, pages, page_size, width, window, splits;
};

struct queries {
    float q[QUERIES][WIDEST_HEAD], weighted[QUERIES][WIDEST_HEAD], top[QUERIES], total[QUERIES];
    i64 first[QUERIES], end[QUERIES];  // The keys that each sees.
};

INLINE void score(const struct attention *a, int dtype, struct queries *s, const i64 *places, i64 count,
                  float scores[QUERIES][KEYS]) {
    for (i64 key = 0; key < count; key += 4) {
        vec totals[QUERIES][4] = {0};
        for (i64 i = 0; i < a->dim; i += LANES) {
            UNROLLED(r, 4) {
                vec k = load(a->keys, places[key + r] + i, dtype);
                fetch(a->values, places[key + r] + i, dtype);
                UNROLLED(n, QUERIES) totals[n][r] += k * load(s->q[n], i, FLOAT32);
            }
        }
        UNROLLED(n, QUERIES) *(quad *)&scores[n][key] = four_sums(totals[n]);
    }
}

INLINE void gather(const struct attention *a, int dtype, int vectors, struct queries *s, i64 i,
                   const i64 *places, const i64 *next, i64 count, float weights[QUERIES][KEYS],
                   const float kept[QUERIES]) {
    vec totals[QUERIES][4] = {0};
    for (i64 key = 0; key < count; key++) {
        UNROLLED(j, vectors) {
            vec v = load(a->values, places[key] + i + j * LANES, dtype);
            fetch(a->keys, next[key] + i + j * LANES, dtype);
            UNROLLED(n, QUERIES) totals[n][j] += v * weights[n][key];
        }
    }
    UNROLLED(n, QUERIES) UNROLLED(j, vectors) {
        vec *weighted = (vec *)&s->weighted[n][i + j * LANES];
        *weighted = *weighted * kept[n] + totals[n][j];
    }
}

// Turns one query's scores into weights, and returns what its earlier weights shrink by.
static float weigh(struct queries *s, int n, float scores[KEYS], i64 start, i64 count) {
    for (i64 key = 0; key < MIN(s->first[n] - start, KEYS); key++) scores[key] = -INFINITY;
    for (i64 key = MAX(MIN(s->end[n] - start, count), 0); key < KEYS; key++) scores[key] = -INFINITY;
    vec tops = splat(s->top[n]), total = {0};
    UNROLLED(i, KEYS / LANES) tops = larger(load(scores, i * LANES, FLOAT32), tops);
    float top = largest(tops), kept = top > s->top[n] ? expf(s->top[n] - top) : 1;
    for (i64 key = 0; key < count; key += LANES) {
        vec weights = exponential(load(scores, key, FLOAT32) - top);
        store(scores, key, FLOAT32, weights);
        total += weights;
    }
    s->top[n] = top, s->total[n] = s->total[n] * kept + sum(total);
    return kept;
}

// Scoring a block of keys fetches its values, and gathering those fetches the `next` keys.
INLINE void take_in(const struct attention *a, int dtype, struct queries *s, const i64 *places,
                    const i64 *next, i64 start, i64 count) {
    enum { VECTORS = LANES == 8 ? 2 : 4 };
    float scores[QUERIES][KEYS], kept[QUERIES];
    score(a, dtype, s, places, count, scores);
    for (int n = 0; n < QUERIES; n++) kept[n] = weigh(s, n, scores[n], start, count);
    i64 i = 0;
    for (; i + VECTORS * LANES <= a->dim; i += VECTORS * LANES)
        gather(a, dtype, VECTORS, s, i, places, next, count, scores, kept);
    for (; i < a->dim; i += LANES) gather(a, dtype, 1, s, i, places, next, count, scores, kept);
}

// Where a block of keys lies. The one before `end` repeats to fill the block.
static int locate(const struct attention *a, i64 sequence, i64 kv_head, i64 start, i64 end, i64 *places) {
    i64 count = MIN(KEYS, end - start);
    const int32_t *page = a->table + sequence * a->width + start / a->page_size;
    for (i64 key = 0, offset = start % a->page_size; key < count; key++, offset++) {
        if (offset == a->page_size) offset = 0, page++;
        if (*page < 0 || *page >= a->pages) return BAD_INDEX;
        places[key] = ((*page * a->page_size + offset) * a->kv_heads + kv_head) * a->dim;
    }
    for (i64 key = count; key < KEYS; key++) places[key] = places[count - 1];
    return DONE;
}

int attend(const struct attention *a, i64 begin, i64 end) {
    i64 group = a->heads / a->kv_heads, tiles = (a->rows * group + QUERIES - 1) / QUERIES, dim = a->dim;
    struct queries s;
    for (i64 unit = begin; unit < end; unit++) {
        i64 split = unit % a->splits, tile = unit / a->splits % tiles, owner = unit / a->splits / tiles;
        i64 sequence = owner / a->kv_heads, kv_head = owner % a->kv_heads, length = a->lengths[sequence];
        i64 heads[QUERIES], first = length, last = 0, blocks[2][KEYS];
        if (length > a->width * a->page_size) return BAD_INDEX;
        for (int n = 0; n < QUERIES; n++) {  // The last query repeats to fill the tile.
            i64 query = MIN(tile * QUERIES + n, a->rows * group - 1), row = query / group;
            i64 token = sequence * a->rows + row;
            heads[n] = token * a->heads + kv_head * group + query % group;
            s.end[n] = MIN(a->visible ? a->visible[token] : MAX(length + row + 1 - a->rows, 1), length);
            s.first[n] = a->window ? MAX(s.end[n] - a->window, 0) : 0;
            first = MIN(first, s.first[n]), last = MAX(last, s.end[n]);
            s.top[n] = -__FLT_MAX__, s.total[n] = 0;
            for (i64 i = 0; i < dim; i += LANES) {
                store(s.q[n], i, FLOAT32, load(a->q, heads[n] * dim + i, a->dtype) * (1 / sqrtf(dim)));
                store(s.weighted[n], i, FLOAT32, splat(0));
            }
        }
        i64 span = ((last - first - 1) / (a->splits * KEYS) + 1) * KEYS;
        first += split * span, last = MIN(last, first + span);
        if (first < last && locate(a, sequence, kv_head, first, last, blocks[0])) return BAD_INDEX;
        for (i64 key = 0; key < MIN(KEYS, last - first); key++)
            for (i64 i = 0; i < dim; i += 16) fetch(a->keys, blocks[0][key] + i, a->dtype);
        for (i64 start = first, turn = 0; start < last; start += KEYS, turn ^= 1) {
            i64 count = MIN(KEYS, last - start), more = start + KEYS < last;
            i64 *places = blocks[turn], *next = blocks[turn ^ more];
            if (more && locate(a, sequence, kv_head, start + KEYS, last, next)) return BAD_INDEX;
            if (a->dtype == FLOAT32) take_in(a, FLOAT32, &s, places, next, start, count);
            else take_in(a, a->dtype, &s, places, next, start, count);
        }
        for (int n = 0; n < QUERIES; n++) {
            float *part = a->parts + (heads[n] * a->splits + split) * (dim + 2);
            memcpy(part, s.weighted[n], dim * sizeof(float));
            part[dim] = s.top[n], part[dim + 1] = s.total[n];
        }
    }
    return DONE;
}

int merge(const struct attention *a, i64 begin, i64 end) {
    i64 dim = a->dim, size = dim + 2;
    for (i64 head = begin; head < end; head++) {
        const float *parts = a->parts + head * a->splits * size;
        float top = -__FLT_MAX__, total = 0, shares[a->splits];
        for (i64 n = 0; n < a->splits; n++) top = MAX(parts[n * size + dim], top);
        for (i64 n = 0; n < a->splits; n++) {
            shares[n] = parts[n * size + dim + 1] ? expf(parts[n * size + dim] - top) : 0;
            total += shares[n] * parts[n * size + dim + 1];
        }
        for (i64 i = 0; i < dim; i += LANES) {
            vec weighted = {0};
            for (i64 n = 0; n < a->splits; n++) weighted += load(parts, n * size + i, FLOAT32) * shares[n];
            store(a->out, head * dim + i, a->dtype, weighted / total);
        }
    }
    return DONE;
}
