// Routing, and what turns any product kernel into one for a stack of experts.
#include "product.h"

// A unit is a token.
struct route {
    const void *logits;
    i64 *ids;
    float *shares;
    i64 dtype, experts, chosen, renormalise;
};

int route(const struct route *r, i64 begin, i64 end) {
    float logits[r->experts + LANES];
    char taken[r->experts];
    for (i64 token = begin; token < end; token++) {
        i64 *ids = r->ids + token * r->chosen;
        for (i64 i = 0; i < r->experts; i += LANES)
            *(vec *)&logits[i] = load_some(r->logits, token * r->experts + i, r->dtype, r->experts - i);
        memset(taken, 0, sizeof taken);
        for (i64 place = 0; place < r->chosen; place++) {
            i64 best = -1;
            for (i64 id = 0; id < r->experts; id++)
                if (!taken[id] && (best < 0 || logits[id] > logits[best])) best = id;
            ids[place] = best, taken[best] = 1;
        }
        float top = logits[ids[0]], total = 0;
        for (i64 id = 0; id < r->experts; id++)
            if (taken[id] || !r->renormalise) total += logits[id] = expf(logits[id] - top);
        for (i64 place = 0; place < r->chosen; place++)
            r->shares[token * r->chosen + place] = logits[ids[place]] / total;
    }
    return DONE;
}

// Up to BLOCK neighbouring rows that one expert takes.
struct block {
    i64 expert, first, rows;
};

// Gives each pair of a token and an expert a row, in the experts' order. It is one unit. A pair whose id
// names no expert has the row -1, and a row with no pair has the token -1.
struct sort_by_expert {
    const i64 *ids;
    i64 *rows, *tokens;
    struct block *blocks;
    i64 pairs, chosen, experts, most_blocks;
};

int sort_by_expert(const struct sort_by_expert *s, i64 begin, i64 end) {
    i64 next[s->experts], row = 0;
    memset(next, 0, sizeof next);
    memset(s->blocks, 0, s->most_blocks * sizeof *s->blocks);
    for (i64 pair = 0; pair < s->pairs; pair++) {
        s->rows[pair] = s->tokens[pair] = -1;
        if ((uint64_t)s->ids[pair] < (uint64_t)s->experts) next[s->ids[pair]]++;
    }
    struct block *block = s->blocks;
    for (i64 expert = 0; expert < s->experts; expert++) {
        i64 count = next[expert];
        for (i64 i = 0; i < count; i += BLOCK) *block++ = (struct block){expert, row + i, MIN(BLOCK, count - i)};
        next[expert] = row, row += count;
    }
    for (i64 pair = 0; pair < s->pairs; pair++) {
        if ((uint64_t)s->ids[pair] >= (uint64_t)s->experts) continue;
        s->rows[pair] = next[s->ids[pair]]++;
        s->tokens[s->rows[pair]] = pair / s->chosen;
    }
    return DONE;
}

// Runs a product kernel on each block. `words` has that kernel's arguments, then what each of them advances
// by for a row, and then for an expert.
struct by_expert {
    int (*kernel)(const void *arguments, i64 begin, i64 end);
    const struct block *blocks;
    i64 across, count;
    i64 words[];
};

int by_expert(const struct by_expert *e, i64 begin, i64 end) {
    const i64 *by_row = e->words + e->count, *by_id = by_row + e->count;
    i64 own[e->count];
    for (i64 index = begin / e->across; index * e->across < end; index++) {
        struct block block = e->blocks[index];
        if (!block.rows) break;
        for (i64 i = 0; i < e->count; i++) own[i] = e->words[i] + block.first * by_row[i] + block.expert * by_id[i];
        ((struct result *)own)->tokens = block.rows;
        i64 start = index * e->across;
        int fault = e->kernel(own, MAX(begin - start, 0), MIN(end - start, e->across));
        if (fault) return fault;
    }
    return DONE;
}

// A unit is a token.
struct mix_experts {
    const float *results, *shares;
    const i64 *rows;
    const void *residual;
    void *out;
    i64 dtype, chosen, width;
};

int mix_experts(const struct mix_experts *m, i64 begin, i64 end) {
    for (i64 token = begin; token < end; token++) {
        for (i64 i = 0; i < m->width; i += LANES) {
            i64 at = token * m->width + i, left = m->width - i;
            vec total = {0};
            for (i64 pair = token * m->chosen; pair < (token + 1) * m->chosen; pair++)
                if (m->rows[pair] >= 0)
                    total += m->shares[pair] * load_some(m->results, m->rows[pair] * m->width + i, FLOAT32, left);
            if (m->residual) total += load_some(m->residual, at, m->dtype, left);
            store_some(m->out, at, m->dtype, left, total);
        }
    }
    return DONE;
}
