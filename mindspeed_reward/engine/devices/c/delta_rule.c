/* The gated delta rule over a prefix tree, a chunk of tokens at a time, in float32.

   For each token, a head's state S decays, and then moves towards giving the token's value for its key:
       S = decay S;   u = strength (value - key S);   S += key' u;   output = query S.
   In a chunk, every key and query first reads the state at the chunk's start, in one product. What the chunk's earlier
   tokens add follows from the small tables of key . key and query . key. The state is then written once. */
#include "vectors.h"

/* A tile of TILE x VECTORS sums must fit in the registers. A state's rows are padded to whole tiles. */
enum { CHUNK = 16, CHUNK_VECTORS = CHUNK / LANES, TILE = 4, VECTORS = REGISTERS / 8, NO_STATE = -1 };

typedef struct {
    stored *output;
    const stored *queries, *keys, *values;
    int64_t query_stride, key_stride, value_stride;
    const float *log_decays, *strengths;
    float *states;
    int64_t key_heads, key_size, value_heads, value_size;
} problem;

typedef union { floats vector[CHUNK_VECTORS]; float lane[CHUNK]; } per_token;

/* Smaller factors change no sum, and their products would be denormal numbers, which are slow. */
static const float NEGLIGIBLE = 1e-15f;

/* sums[t][v] += the sum over i < count of left[t * left_stride + i] * right[i * right_stride + v] */
INLINE void add_products(
    floats sums[TILE][VECTORS], const float *left, int64_t left_stride, const floats *right, int64_t right_stride,
    int64_t count
) {
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++) {
        floats loaded[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            loaded[v] = right[i * right_stride + v];
            KEEP_IN_REGISTER(loaded[v]);
        }
        UNROLLED for (int t = 0; t < TILE; t++) {
            const floats scalar = splat(left[t * left_stride + i]);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[t][v] += scalar * loaded[v];
        }
    }
}

#define FOR_TILE UNROLLED for (int t = 0; t < TILE; t++) UNROLLED for (int v = 0; v < VECTORS; v++)

/* Writes whole vectors. */
INLINE void scale_to_length(floats *to, const stored *head, int64_t size, float length) {
    floats squares = {0};
    FOR_VECTORS(size, i, count, { squares += load(head + i, count) * load(head + i, count); });
    const float scale = length / sqrtf(sum_of(squares) + 1e-6f);
    FOR_VECTORS(size, i, count, { to[i / LANES] = load(head + i, count) * scale; });
}

/* Each of 2 x CHUNK rows with each key. */
INLINE void dot_with_keys(per_token *dots, const float *rows, int64_t stride, const per_token *keys, int64_t size) {
    enum { AT_ONCE = 8 / CHUNK_VECTORS };
    for (int first = 0; first < 2 * CHUNK; first += AT_ONCE) {
        floats sums[AT_ONCE][CHUNK_VECTORS] = {0};
        for (int64_t d = 0; d < size; d++)
            UNROLLED for (int t = 0; t < AT_ONCE; t++)
                UNROLLED for (int v = 0; v < CHUNK_VECTORS; v++)
                    sums[t][v] += rows[(first + t) * stride + d] * keys[d].vector[v];
        UNROLLED for (int t = 0; t < AT_ONCE; t++)
            UNROLLED for (int v = 0; v < CHUNK_VECTORS; v++) dots[first + t].vector[v] = sums[t][v];
    }
}

INLINE void prefetch_token(const problem *p, int64_t token, int64_t key_head, int64_t head) {
    prefetch_row(p->keys + token * p->key_stride + key_head * p->key_size, p->key_size);
    prefetch_row(p->queries + token * p->query_stride + key_head * p->key_size, p->key_size);
    prefetch_row(p->values + token * p->value_stride + head * p->value_size, p->value_size);
    prefetch_row(p->output + (token * p->value_heads + head) * p->value_size, p->value_size);
}

/* The state is [blocks][depth][VECTORS]: each block of a head's values is independent of the others. */
static void run_chunk(
    const problem *p, floats *state, int64_t blocks, int64_t depth, int64_t head, int64_t start, int tokens,
    int upcoming, int writes_state
) {
    const int64_t key_head = head / (p->value_heads / p->key_heads), key_vectors = depth / LANES;
    floats both[2 * CHUNK][key_vectors]; /* the keys, and then the queries */
    per_token keys[depth], dots[2 * CHUNK];
    if (tokens < CHUNK) memset(both, 0, sizeof both);
    for (int t = 0; t < tokens; t++) {
        const int64_t token = start + t, at = key_head * p->key_size;
        scale_to_length(both[t], p->keys + token * p->key_stride + at, p->key_size, 1);
        scale_to_length(both[CHUNK + t], p->queries + token * p->query_stride + at, p->key_size, 1 / sqrtf(p->key_size));
    }
    const float *rows = (const float *)both;
    for (int t = 0; t < CHUNK; t++)
        for (int64_t d = 0; d < depth; d++) keys[d].lane[t] = rows[t * depth + d];
    dot_with_keys(dots, rows, depth, keys, depth);

    /* At token t, left.lane[i] is what is left of token i's write, and kept[t] what is left of the first state. */
    per_token left = {0};
    float kept[CHUNK], strengths[CHUNK], total = 1;
    for (int t = 0; t < CHUNK; t++) {
        const int64_t at = (start + t) * p->value_heads + head;
        float decay = t < tokens ? expf(p->log_decays[at]) : 1;
        if (decay < NEGLIGIBLE) decay = 0;
        total *= decay;
        kept[t] = total = total < NEGLIGIBLE ? 0 : total;
        strengths[t] = t < tokens ? p->strengths[at] : 0;
        for (int v = 0; v < CHUNK_VECTORS; v++) {
            const floats decayed = left.vector[v] * decay;
            left.vector[v] = choose(decayed < NEGLIGIBLE, splat(0), decayed);
        }
        left.lane[t] = 1;
        for (int v = 0; v < CHUNK_VECTORS; v++) {
            dots[t].vector[v] *= left.vector[v] * strengths[t];
            dots[CHUNK + t].vector[v] *= left.vector[v];
        }
    }

    const int padded = parts(tokens, TILE) * TILE;
    for (int64_t block = 0; block < blocks; block++, state += depth * VECTORS) {
        const int64_t column = head * p->value_size + block * VECTORS * LANES;
        const int64_t columns = p->value_size - block * VECTORS * LANES;
        floats writes[CHUNK][VECTORS], sums[TILE][VECTORS];
        /* Between them, the blocks fetch the next chunk. */
        for (int t = block; t < upcoming; t += blocks) prefetch_token(p, start + CHUNK + t, key_head, head);
        for (int first = 0; first < padded; first += TILE) {
            FOR_TILE sums[t][v] = splat(0);
            add_products(sums, rows + first * depth, depth, state, VECTORS, depth);
            FOR_TILE writes[first + t][v] = sums[t][v];
        }
        for (int t = 0; t < tokens; t++) {
            const stored *value = p->values + (start + t) * p->value_stride + column;
            floats write[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++)
                write[v] = (load(value + v * LANES, columns - v * LANES) - kept[t] * writes[t][v]) * strengths[t];
            for (int i = 0; i < t; i++)
                UNROLLED for (int v = 0; v < VECTORS; v++) write[v] -= dots[t].lane[i] * writes[i][v];
            UNROLLED for (int v = 0; v < VECTORS; v++) writes[t][v] = write[v];
        }
        for (int first = 0; first < padded; first += TILE) {
            FOR_TILE sums[t][v] = splat(0);
            add_products(sums, rows + (CHUNK + first) * depth, depth, state, VECTORS, depth);
            FOR_TILE sums[t][v] *= kept[first + t];
            add_products(sums, dots[CHUNK + first].lane, CHUNK, writes[0], VECTORS, first + TILE);
            stored *output = p->output + (start + first) * p->value_heads * p->value_size + column;
            FOR_TILE if (first + t < tokens)
                store(output + t * p->value_heads * p->value_size + v * LANES, sums[t][v], columns - v * LANES);
        }
        if (!writes_state) continue;
        for (int t = 0; t < tokens; t++)
            UNROLLED for (int v = 0; v < VECTORS; v++) writes[t][v] *= left.lane[t];
        for (int64_t d = 0; d < depth; d += TILE) {
            FOR_TILE sums[t][v] = state[(d + t) * VECTORS + v] * total;
            add_products(sums, keys[d].lane, CHUNK, writes[0], VECTORS, tokens);
            FOR_TILE state[(d + t) * VECTORS + v] = sums[t][v];
        }
    }
}

static void run_segment(const problem *p, const int64_t *segment, int64_t head) {
    enum { WIDTH = VECTORS * LANES };
    const int64_t start = segment[0], end = segment[1], source = segment[2], target = segment[3];
    const int64_t blocks = parts(p->value_size, WIDTH), depth = parts(p->key_size, LANES) * LANES;
    const int64_t state_size = p->key_size * p->value_size;
    floats state[blocks][depth][VECTORS];
    memset(state, 0, sizeof state);

    for (int64_t d = 0; source != NO_STATE && d < p->key_size; d++)
        for (int64_t block = 0; block < blocks; block++) {
            const float *row = p->states + (source * p->value_heads + head) * state_size + d * p->value_size;
            memcpy(state[block][d], row + block * WIDTH, least(WIDTH, p->value_size - block * WIDTH) * sizeof(float));
        }
    for (int64_t first = start; first < end; first += CHUNK) {
        const int writes_state = first + CHUNK < end || target != NO_STATE;
        const int tokens = least(CHUNK, end - first), upcoming = least(CHUNK, end - first - tokens);
        run_chunk(p, state[0][0], blocks, depth, head, first, tokens, upcoming, writes_state);
    }
    for (int64_t d = 0; target != NO_STATE && d < p->key_size; d++)
        for (int64_t block = 0; block < blocks; block++) {
            float *row = p->states + (target * p->value_heads + head) * state_size + d * p->value_size;
            memcpy(row + block * WIDTH, state[block][d], least(WIDTH, p->value_size - block * WIDTH) * sizeof(float));
        }
}

/* A segment is four numbers: its first row and end, and the states that it reads and writes. They come level by
   level, and `counts` says how many each level has. */
void delta_rule(
    stored *output, const stored *queries, int64_t query_stride, const stored *keys, int64_t key_stride,
    const stored *values, int64_t value_stride, const float *log_decays, const float *strengths, float *states,
    int64_t key_heads, int64_t key_size, int64_t value_heads, int64_t value_size, const int64_t *segments,
    const int64_t *counts, int64_t levels, int64_t threads
) {
    const problem p = {
        output, queries, keys, values, query_stride, key_stride, value_stride, log_decays, strengths, states,
        key_heads, key_size, value_heads, value_size
    };
#pragma omp parallel num_threads(threads) firstprivate(segments)
    for (int64_t level = 0; level < levels; segments += 4 * counts[level++]) {
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < counts[level] * value_heads; task++)
            run_segment(&p, segments + 4 * (task / value_heads), task % value_heads);
    }
}
