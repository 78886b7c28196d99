/* Attention over a prefix tree, by online softmax. Each (token, head) pair has a lane of its own, so keys need no
   transposing, nothing is summed across lanes, and a group's heads share each key that is loaded. */
#include "vectors.h"

/* A tile of TILE x VECTORS sums must fit in the registers. */
enum { TILE = 4, VECTORS = REGISTERS == 32 ? 4 : 3, QUERY_BLOCK = LANES * VECTORS };
enum { KEY_BLOCK = 128, KEYS_AHEAD = 16 };
#ifndef TILE_UNROLL /* the tests lower it where vectors are emulated, which builds slowly */
#define TILE_UNROLL 8
#endif
/* A task's query blocks share each copy of a block of keys. They should stay in the second-level cache. */
enum { TASK_BYTES = 256 * 1024, SMALLEST_TASK = 2 };

static const float HIDDEN = -1e30f; /* finite, so that a block with no visible key gives no NaN */

typedef union { floats vector[VECTORS]; float lane[QUERY_BLOCK]; } per_query;

typedef struct {
    const stored *queries, *keys, *values;
    stored *output;
    int64_t key_stride, value_stride, heads, group, size, window;
} problem;

typedef struct {
    per_query position, highest, total, *queries, *output;
    int64_t offset[QUERY_BLOCK], pairs, first_key, key_end;
} query_block;

/* sums[t] += scalars[t * tile_stride] * vectors */
INLINE void add_step(
    floats sums[TILE][VECTORS], const float *scalars, int64_t tile_stride, const per_query *vectors, int used
) {
    floats loaded[VECTORS];
    UNROLLED for (int v = 0; v < used; v++) {
        loaded[v] = vectors->vector[v];
        KEEP_IN_REGISTER(loaded[v]);
    }
    UNROLLED for (int t = 0; t < TILE; t++) {
        const floats scalar = splat(scalars[t * tile_stride]);
        UNROLLED for (int v = 0; v < used; v++) ADD_PRODUCT(sums[t][v], scalar, loaded[v]);
    }
}

/* sums[t] = the sum over i of scalars[t * tile_stride + i * stride] * vectors[i] */
INLINE void multiply_tile(
    floats sums[TILE][VECTORS], const float *scalars, int64_t tile_stride, int64_t stride, const per_query *vectors,
    int64_t count, int used
) {
    UNROLLED for (int t = 0; t < TILE; t++)
        UNROLLED for (int v = 0; v < used; v++) sums[t][v] = splat(0);
    int64_t i = 0;
    /* Only whole blocks are unrolled, which keeps the build short. */
    for (; used == VECTORS && i + TILE_UNROLL <= count; i += TILE_UNROLL)
        UNROLLED for (int step = 0; step < TILE_UNROLL; step++)
            add_step(sums, scalars + (i + step) * stride, tile_stride, vectors + i + step, used);
    for (; i < count; i++) add_step(sums, scalars + i * stride, tile_stride, vectors + i, used);
}

/* Lanes past the span's last pair repeat it. */
INLINE void open_block(
    query_block *block, const problem *p, int size, const int64_t *span, int64_t kv_head, int64_t first
) {
    const int64_t tokens = span[1] - span[0], earlier_keys = span[3] - span[2] - tokens;
    per_query *restrict queries = block->queries;
    block->pairs = least(tokens * p->group - first, QUERY_BLOCK);
    for (int q = 0; q < QUERY_BLOCK; q++) {
        const int64_t pair = first + least(q, block->pairs - 1), token = pair / p->group;
        block->offset[q] = ((span[0] + token) * p->heads + kv_head * p->group + pair % p->group) * size;
        block->position.lane[q] = earlier_keys + token;
        block->highest.lane[q] = HIDDEN;
        block->total.lane[q] = 0;
        const stored *query = p->queries + block->offset[q];
        for (int d = 0; d < size / DEPTH; d++) queries[d].lane[q] = operand(query + d * DEPTH);
    }
    memset(block->output, 0, size * sizeof(per_query));
    const int64_t lowest = block->position.lane[0];
    block->first_key = p->window && lowest >= p->window ? lowest - p->window + 1 : 0;
    block->key_end = (int64_t)block->position.lane[QUERY_BLOCK - 1] + 1;
}

INLINE void take_keys_into(
    query_block *block, const problem *p, int size, const float *keys, const float *values, int64_t start, int used
) {
    const int64_t count = least(parts(block->key_end - start, TILE) * TILE, KEY_BLOCK);
    const int64_t window = p->window ? p->window : block->key_end;
    const float scale = 1.44269504089f / sqrtf(size);
    per_query weights[KEY_BLOCK];
    floats sums[TILE][VECTORS];

    for (int k = 0; k < count; k += TILE) {
        multiply_tile(sums, keys + k * size / DEPTH, size / DEPTH, 1, block->queries, size / DEPTH, used);
        UNROLLED for (int t = 0; t < TILE; t++)
            UNROLLED for (int v = 0; v < used; v++) weights[k + t].vector[v] = sums[t][v];
    }
    if (start + count - 1 > block->position.lane[0] || block->key_end - 1 - start >= window)
        for (int k = 0; k < count; k++)
            UNROLLED for (int v = 0; v < used; v++) {
                const floats distance = block->position.vector[v] - (float)(start + k);
                const integers hidden = (distance < 0.0f) | (distance >= (float)window);
                weights[k].vector[v] = choose(hidden, splat(-INFINITY), weights[k].vector[v]);
            }

    /* The weights are not scaled yet. Each query's highest is taken off before it becomes a power of two. */
    floats top[VECTORS], decay[VECTORS], sum[VECTORS] = {0};
    UNROLLED for (int v = 0; v < used; v++) top[v] = splat(-INFINITY);
    for (int k = 0; k < count; k += TILE)
        UNROLLED for (int t = 0; t < TILE; t++)
            UNROLLED for (int v = 0; v < used; v++) top[v] = larger(top[v], weights[k + t].vector[v]);
    UNROLLED for (int v = 0; v < used; v++) top[v] = larger(top[v] * scale, block->highest.vector[v]);
    UNROLLED for (int v = 0; v < used; v++)
        for (int k = 0; k < count; k += TILE) {
            floats powers[TILE];
            UNROLLED for (int t = 0; t < TILE; t++) powers[t] = weights[k + t].vector[v] * scale - top[v];
            raise_two(powers, TILE);
            UNROLLED for (int t = 0; t < TILE; t++) weights[k + t].vector[v] = powers[t];
            UNROLLED for (int t = 0; t < TILE; t += 2) sum[v] += powers[t] + powers[t + 1];
        }
    UNROLLED for (int v = 0; v < used; v++) {
        decay[v] = two_to_the(block->highest.vector[v] - top[v]);
        block->total.vector[v] = block->total.vector[v] * decay[v] + sum[v];
        block->highest.vector[v] = top[v];
    }

#ifdef PAIRED
    for (int k = 0; k < count; k += 2)
        UNROLLED for (int v = 0; v < used; v++)
            weights[k / 2].vector[v] = pair_up(weights[k].vector[v], weights[k + 1].vector[v]);
#endif
    per_query *output = block->output;
    for (int d = 0; d < size; d += TILE) {
        multiply_tile(sums, values + d, 1, size, weights, count / DEPTH, used);
        UNROLLED for (int t = 0; t < TILE; t++)
            UNROLLED for (int v = 0; v < used; v++)
                output[d + t].vector[v] = output[d + t].vector[v] * decay[v] + sums[t][v];
    }
}

/* A span's last block may fill only some of its vectors. */
INLINE void take_keys(
    query_block *block, const problem *p, int size, const float *keys, const float *values, int64_t start
) {
    UNROLLED for (int used = 1; used <= VECTORS; used++)
        if (used == parts(block->pairs, LANES)) take_keys_into(block, p, size, keys, values, start, used);
}

INLINE void close_block(query_block *block, const problem *p, int size) {
    per_query *restrict output = block->output;
    for (int v = 0; v < parts(block->pairs, LANES); v++) {
        const floats share = 1 / block->total.vector[v];
        for (int d = 0; d < size; d++) output[d].vector[v] *= share;
    }
    for (int q = 0; q < block->pairs; q++) {
        stored *row = p->output + block->offset[q];
        for (int d = 0; d < size; d++) row[d] = narrow(output[d].lane[q]);
    }
}

INLINE void copy_head(float *to, const stored *from, int size) {
    int d = 0;
    for (; d + LANES <= size / DEPTH; d += LANES) *(unaligned *)(to + d) = operands(from + d * DEPTH);
    for (; d < size / DEPTH; d++) to[d] = operand(from + d * DEPTH);
}

/* Values are summed over keys, so an operand holds one number from each of DEPTH keys. */
INLINE void copy_values(float *to, const stored *const from[DEPTH], int size) {
#ifdef PAIRED
    for (int d = 0; d < size; d++) {
        const uint32_t pair = from[0][d] | (uint32_t)from[1][d] << 16;
        memcpy(to + d, &pair, sizeof pair);
    }
#else
    copy_head(to, from[0], size);
#endif
}

/* Places past the `end` repeat the last row. */
INLINE void copy_keys(
    float *keys, float *values, const problem *p, int size, const int64_t *rows, int64_t start, int64_t end,
    int64_t head
) {
    const stored *all_keys = p->keys + head * size, *all_values = p->values + head * size;
    for (int k = 0; k < least(parts(end - start, TILE) * TILE, KEY_BLOCK); k += DEPTH) {
        const stored *value_rows[DEPTH];
        for (int i = 0; i < DEPTH; i++) {
            const int64_t place = start + k + i;
            const int64_t row = rows[least(place, end - 1)], later = rows[least(place + KEYS_AHEAD, end - 1)];
            prefetch_row(all_keys + later * p->key_stride, size);
            prefetch_row(all_values + later * p->value_stride, size);
            copy_head(keys + (k + i) * size / DEPTH, all_keys + row * p->key_stride, size);
            value_rows[i] = all_values + row * p->value_stride;
        }
        copy_values(values + k / DEPTH * size, value_rows, size);
    }
}

/* Consecutive query blocks of a span under one KV head. */
INLINE void run_task(
    const problem *p, int size, const int64_t *span, const int64_t *key_rows, int64_t kv_head, int64_t first, int count
) {
    query_block blocks[count];
    per_query queries[count][size], outputs[count][size];
    float keys[KEY_BLOCK * size] __attribute__((aligned(64))), values[KEY_BLOCK * size] __attribute__((aligned(64)));
    for (int b = 0; b < count; b++) {
        blocks[b].queries = queries[b], blocks[b].output = outputs[b];
        open_block(blocks + b, p, size, span, kv_head, (first + b) * QUERY_BLOCK);
    }

    const int64_t end = blocks[count - 1].key_end, *rows = key_rows + span[2];
    /* Blocks of keys start at the same places in any task, so that sums do not depend on the threads. */
    for (int64_t start = blocks[0].first_key / KEY_BLOCK * KEY_BLOCK; start < end; start += KEY_BLOCK) {
        copy_keys(keys, values, p, size, rows, start, end, kv_head);
        for (int b = 0; b < count; b++)
            if (start < blocks[b].key_end && start + KEY_BLOCK > blocks[b].first_key)
                take_keys(blocks + b, p, size, keys, values, start);
    }
    for (int b = 0; b < count; b++) close_block(blocks + b, p, size);
}

static int64_t blocks_in(const problem *p, const int64_t *span) {
    return parts((span[1] - span[0]) * p->group, QUERY_BLOCK);
}

/* A span is four numbers: its queries' first row and end, and its first place and end in key_rows. The head size is a
   multiple of TILE. A window of 0 is none. */
void attend(
    stored *output, const stored *queries, const stored *keys, int64_t key_stride, const stored *values,
    int64_t value_stride, int64_t heads, int64_t kv_heads, int64_t size, const int64_t *spans, int64_t span_count,
    const int64_t *key_rows, int64_t window, int64_t threads
) {
    const problem p = {queries, keys, values, output, key_stride, value_stride, heads, heads / kv_heads, size, window};
    const int64_t largest_task = parts(TASK_BYTES, 2 * size * sizeof(per_query) + sizeof(query_block));
    int64_t blocks_left = 0, next_task = 0;
    for (int64_t s = 0; s < span_count; s++) blocks_left += kv_heads * blocks_in(&p, spans + 4 * s);

    /* Every thread walks the same list of tasks, and runs those that it claims. Tasks shrink towards the end of the
       list, so that the threads finish together. */
#pragma omp parallel num_threads(threads) firstprivate(blocks_left)
    {
        int64_t task = 0, claimed = __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED);
        for (const int64_t *span = spans; span < spans + 4 * span_count; span += 4)
            for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++)
                for (int64_t end = blocks_in(&p, span); end > 0; task++) { /* a span's last queries take longest */
                    const int64_t count = least(least(end, largest_task), SMALLEST_TASK + blocks_left / (2 * threads));
                    end -= count;
                    blocks_left -= count;
                    if (task != claimed) continue;
                    run_task(&p, size, span, key_rows, kv_head, end, count);
                    claimed = __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED);
                }
    }
}
