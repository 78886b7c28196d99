/* Prefix-tree attention, RMS norm, rotation and SwiGLU for CPUs. Built on first use by cpu_kernels.py, once for
   float32 and once with -DBFLOAT16. Arithmetic is float32 in both. */
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

/* A tile of TILE x VECTORS sums must fit in the registers. */
#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 3 };
#else
enum { LANES = 4, VECTORS = 3 };
#endif
enum { TILE = 4, QUERY_BLOCK = LANES * VECTORS, KEY_BLOCK = 64 };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef union { floats vector[VECTORS]; float lane[QUERY_BLOCK]; } per_query;

#ifdef BFLOAT16
typedef uint16_t stored;
static inline float widen(stored value) {
    union { uint32_t bits; float value; } wide = {(uint32_t)value << 16};
    return wide.value;
}
static inline stored narrow(float value) {
    union { float value; uint32_t bits; } wide = {value};
    return value != value ? 0x7fc0 : (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;
}
#else
typedef float stored;
static inline float widen(stored value) { return value; }
static inline stored narrow(float value) { return value; }
#endif

static const float HIDDEN = -1e30f; /* finite, so that a block with no visible key gives no NaN */

static inline floats splat(float value) { return value - (floats){0}; }
static inline floats choose(integers where, floats yes, floats no) {
    return (floats)((where & (integers)yes) | (~where & (integers)no));
}

/* For powers <= 0. Exactly 0 below 2^-100, which keeps slow denormal numbers out of the sums. */
static inline floats two_to_the(floats power) {
    const floats rounding = splat(12582912.0f); /* 1.5 x 2^23: adding it leaves the nearest integer in the low bits */
    floats shifted = power + rounding, fraction = power - (shifted - rounding);
    floats series = splat(1.5403530e-4f); /* Taylor's, within 2e-7 */
    series = series * fraction + 1.3333558e-3f;
    series = series * fraction + 9.6181291e-3f;
    series = series * fraction + 5.5504109e-2f;
    series = series * fraction + 2.4022651e-1f;
    series = series * fraction + 6.9314718e-1f;
    series = series * fraction + 1.0f;
    floats whole = (floats)(((integers)shifted + 127) << 23);
    return choose(power < -100.0f, splat(0), series * whole);
}

/* sums[t] += the sum over i of scalars[t * tile_stride + i * stride] * vectors[i] */
static inline __attribute__((always_inline)) void multiply_tile(
    floats sums[TILE][VECTORS], const float *scalars, int tile_stride, int stride, const per_query *vectors, int count
) {
    for (int i = 0; i < count; i++) {
        floats loaded[VECTORS];
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) {
            loaded[v] = vectors[i].vector[v];
#ifdef __x86_64__
            __asm__("" : "+v"(loaded[v])); /* or GCC loads it again for each product, which halves the rate */
#endif
        }
#pragma GCC unroll 4
        for (int t = 0; t < TILE; t++) {
            floats scalar = splat(scalars[t * tile_stride + i * stride]);
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) sums[t][v] += scalar * loaded[v];
        }
    }
}

typedef struct {
    const stored *queries, *keys, *values;
    stored *output;
    int64_t key_stride, value_stride, heads, group, size, window;
} problem;

/* One block of a span's (token, head) pairs under one KV head, by online softmax. Each pair has a lane of its own, so
   keys need no transposing, nothing is summed across lanes, and a group's heads share each key that is loaded. */
static void attend_block(const problem *p, const int64_t *span, const int64_t *key_rows, int64_t kv_head, int64_t first) {
    const int size = p->size;
    const int64_t tokens = span[1] - span[0], earlier_keys = span[3] - span[2] - tokens;
    const int64_t left = tokens * p->group - first, pairs = left < QUERY_BLOCK ? left : QUERY_BLOCK;
    const float scale = 1.44269504089f / sqrtf(size);
    per_query queries[size], output[size], weights[KEY_BLOCK], position, highest, total, decay;
    float keys[KEY_BLOCK * size], values[KEY_BLOCK * size];
    int64_t offset[QUERY_BLOCK];

    for (int q = 0; q < QUERY_BLOCK; q++) {
        int64_t pair = first + (q < pairs ? q : pairs - 1), token = pair / p->group;
        offset[q] = ((span[0] + token) * p->heads + kv_head * p->group + pair % p->group) * size;
        position.lane[q] = earlier_keys + token;
        highest.lane[q] = HIDDEN;
        total.lane[q] = 0;
        for (int d = 0; d < size; d++) queries[d].lane[q] = widen(p->queries[offset[q] + d]) * scale;
    }
    memset(output, 0, sizeof output);

    const int64_t lowest = position.lane[0], end = (int64_t)position.lane[QUERY_BLOCK - 1] + 1;
    const int64_t window = p->window ? p->window : end;
    for (int64_t start = lowest >= window ? lowest - window + 1 : 0; start < end; start += KEY_BLOCK) {
        const int count = end - start < KEY_BLOCK ? (end - start + TILE - 1) / TILE * TILE : KEY_BLOCK;
        for (int k = 0; k < count; k++) {
            int64_t row = key_rows[span[2] + (start + k < end ? start + k : end - 1)];
            const stored *key = p->keys + row * p->key_stride + kv_head * size;
            const stored *value = p->values + row * p->value_stride + kv_head * size;
#pragma omp simd
            for (int d = 0; d < size; d++) keys[k * size + d] = widen(key[d]), values[k * size + d] = widen(value[d]);
        }

        for (int k = 0; k < count; k += TILE) {
            floats sums[TILE][VECTORS] = {0};
            multiply_tile(sums, keys + k * size, size, 1, queries, size);
            for (int t = 0; t < TILE; t++)
                for (int v = 0; v < VECTORS; v++) weights[k + t].vector[v] = sums[t][v];
        }
        if (start + count - 1 > lowest || end - 1 - start >= window)
            for (int k = 0; k < count; k++)
                for (int v = 0; v < VECTORS; v++) {
                    floats distance = position.vector[v] - (float)(start + k);
                    integers hidden = (distance < 0.0f) | (distance >= (float)window);
                    weights[k].vector[v] = choose(hidden, splat(2 * HIDDEN), weights[k].vector[v]);
                }

        per_query top = highest;
        for (int k = 0; k < count; k++)
            for (int v = 0; v < VECTORS; v++)
                top.vector[v] = choose(weights[k].vector[v] > top.vector[v], weights[k].vector[v], top.vector[v]);
        for (int v = 0; v < VECTORS; v++) {
            decay.vector[v] = two_to_the(highest.vector[v] - top.vector[v]);
            floats sum = {0};
            for (int k = 0; k < count; k++) sum += weights[k].vector[v] = two_to_the(weights[k].vector[v] - top.vector[v]);
            total.vector[v] = total.vector[v] * decay.vector[v] + sum;
        }
        highest = top;

        for (int d = 0; d < size; d += TILE) {
            floats sums[TILE][VECTORS] = {0};
            multiply_tile(sums, values + d, 1, size, weights, count);
            for (int t = 0; t < TILE; t++)
                for (int v = 0; v < VECTORS; v++)
                    output[d + t].vector[v] = output[d + t].vector[v] * decay.vector[v] + sums[t][v];
        }
    }

    for (int q = 0; q < pairs; q++) {
        const float share = 1 / total.lane[q];
        for (int d = 0; d < size; d++) p->output[offset[q] + d] = narrow(output[d].lane[q] * share);
    }
}

/* A span is four numbers: its queries' first row and end, and its first place and end in key_rows. The head size is a
   multiple of TILE. A window of 0 is none. */
void attend(
    stored *output, const stored *queries, const stored *keys, int64_t key_stride, const stored *values,
    int64_t value_stride, int64_t heads, int64_t kv_heads, int64_t size, const int64_t *spans, int64_t span_count,
    const int64_t *key_rows, int64_t window, int64_t threads
) {
    const problem p = {queries, keys, values, output, key_stride, value_stride, heads, heads / kv_heads, size, window};
#pragma omp parallel num_threads(threads)
    for (int64_t s = 0; s < span_count; s++) {
        const int64_t *span = spans + 4 * s, blocks = ((span[1] - span[0]) * p.group + QUERY_BLOCK - 1) / QUERY_BLOCK;
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < kv_heads * blocks; task++) /* the longest of a head's blocks first */
            attend_block(&p, span, key_rows, task / blocks, (blocks - 1 - task % blocks) * QUERY_BLOCK);
    }
}

void rms_norm(
    stored *output, const stored *states, const stored *weight, int64_t rows, int64_t size, double epsilon, int64_t threads
) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const stored *input = states + row * size;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < size; i++) squares += widen(input[i]) * widen(input[i]);
        const float scale = 1 / sqrtf(squares / size + (float)epsilon);
#pragma omp simd
        for (int64_t i = 0; i < size; i++) output[row * size + i] = narrow(widen(input[i]) * scale * widen(weight[i]));
    }
}

void rotate(
    stored *output, const stored *states, int64_t stride, const float *cosines, const float *sines, int64_t tokens,
    int64_t heads, int64_t size, int64_t threads
) {
    const int64_t half = size / 2;
#pragma omp parallel for num_threads(threads)
    for (int64_t token = 0; token < tokens; token++)
        for (int64_t head = 0; head < heads; head++) {
            const stored *input = states + token * stride + head * size;
            stored *turned = output + (token * heads + head) * size;
#pragma omp simd
            for (int64_t i = 0; i < half; i++) {
                const float first = widen(input[i]), second = widen(input[half + i]);
                const float cosine = cosines[token * size + i], sine = sines[token * size + i];
                turned[i] = narrow(first * cosine - second * sine);
                turned[half + i] = narrow(second * cosine + first * sine);
            }
        }
}

static inline __attribute__((always_inline)) void swiglu_lanes(
    stored *restrict output, const stored *gate, const stored *up, int count
) {
    union { floats vector; float lane[LANES]; } x = {0};
#pragma omp simd
    for (int i = 0; i < count; i++) x.lane[i] = widen(gate[i]);
    const integers negative = x.vector < 0.0f;
    const floats small = two_to_the(choose(negative, x.vector, -x.vector) * 1.44269504089f); /* e^-|x| */
    x.vector *= choose(negative, small, splat(1)) / (1.0f + small);
#pragma omp simd
    for (int i = 0; i < count; i++) output[i] = narrow(x.lane[i] * widen(up[i]));
}

void swiglu(stored *restrict output, const stored *restrict gate_and_up, int64_t rows, int64_t size, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const stored *gate = gate_and_up + 2 * row * size;
        int64_t i = 0;
        for (; i + LANES <= size; i += LANES) swiglu_lanes(output + row * size + i, gate + i, gate + size + i, LANES);
        if (i < size) swiglu_lanes(output + row * size + i, gate + i, gate + size + i, size - i);
    }
}

void release_threads(void) {
#if __GNUC__ >= 9
    omp_pause_resource(omp_pause_soft, omp_get_initial_device());
#endif
}
