/* RMS norm, the short convolution, rotation and SwiGLU, each in one pass. */
#include "vectors.h"

/* The gate may be null. */
void rms_norm(
    stored *output, const stored *states, const stored *gate, const float *weight, int64_t rows, int64_t size,
    double epsilon, int64_t threads
) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const stored *input = states + row * size;
        floats squares = {0};
        FOR_VECTORS(size, i, count, { squares += load(input + i, count) * load(input + i, count); });
        const float scale = 1 / sqrtf(sum_of(squares) / size + (float)epsilon);
        FOR_VECTORS(size, i, count, {
            floats normed = load(input + i, count) * scale * load_floats(weight + i, count);
            if (gate) normed *= silu(load(gate + row * size + i, count));
            store(output + row * size + i, normed, count);
        });
    }
}

INLINE void convolve_token(stored *output, const stored *const *rows, const float *weight, int64_t channels, int taps) {
    FOR_VECTORS(channels, i, count, {
        floats sum = {0};
        for (int tap = 0; tap < taps; tap++)
            sum += load(rows[tap] + i, count) * load_floats(weight + tap * channels + i, count);
        store(output + i, silu(sum), count);
    });
}

/* `earlier` has the taps - 1 rows before each token. Rows from `tokens` on are those of `tails`. */
void convolve(
    stored *output, const stored *inputs, const stored *tails, const int64_t *earlier, const float *weight,
    int64_t tokens, int64_t channels, int64_t taps, int64_t threads
) {
#pragma omp parallel for num_threads(threads)
    for (int64_t token = 0; token < tokens; token++) {
        const stored *rows[taps];
        for (int tap = 0; tap < taps; tap++) {
            const int64_t row = tap < taps - 1 ? earlier[token * (taps - 1) + tap] : token;
            rows[tap] = row < tokens ? inputs + row * channels : tails + (row - tokens) * channels;
        }
        /* Qwen's models have 4 taps, and a constant lets the compiler unroll them. */
        if (taps == 4) convolve_token(output + token * channels, rows, weight, channels, 4);
        else convolve_token(output + token * channels, rows, weight, channels, taps);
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

void swiglu(stored *restrict output, const stored *restrict gate_and_up, int64_t rows, int64_t size, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const stored *gate = gate_and_up + 2 * row * size, *up = gate + size;
        stored *gated = output + row * size;
        FOR_VECTORS(size, i, count, { store(gated + i, silu(load(gate + i, count)) * load(up + i, count), count); });
    }
}

void release_threads(void) {
#if __GNUC__ >= 9
    omp_pause_resource(omp_pause_soft, omp_get_initial_device());
#endif
}
