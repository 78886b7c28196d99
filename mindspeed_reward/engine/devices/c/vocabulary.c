/* One tile of a language model's logits, reduced to each row's log-sum-exp and merged into its top K. */
#include <float.h>

#include "vectors.h"

INLINE floats load_logits(const stored *from, int64_t count) {
    floats vector = load(from, least(count, LANES));
    for (int64_t lane = count; lane < LANES; lane++) vector[lane] = -INFINITY;
    return vector;
}

/* The top is sorted, best first, and `value` beats its last. */
static void insert(float *top_logits, int64_t *top_ids, int64_t top_k, float value, int64_t id) {
    int64_t place = top_k - 1;
    for (; place && top_logits[place - 1] < value; place--) {
        top_logits[place] = top_logits[place - 1];
        top_ids[place] = top_ids[place - 1];
    }
    top_logits[place] = value;
    top_ids[place] = id;
}

/* `totals` gets the log-sum-exp of each row times its scale. The top holds logits that are not scaled. */
void fold_logits(
    float *totals, float *top_logits, int64_t *top_ids, const stored *logits, const float *scales, int64_t rows,
    int64_t columns, int64_t first_id, int64_t top_k, int64_t threads
) {
    const int64_t whole = columns - columns % LANES;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const stored *own = logits + row * columns;
        const floats tail = load_logits(own + whole, columns - whole);
        floats peaks = tail;
        for (int64_t at = 0; at < whole; at += LANES) peaks = larger(load(own + at, LANES), peaks);
        float peak = -FLT_MAX;
        for (int lane = 0; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;

        const float factor = scales[row] * 1.44269504089f;
        floats sums = two_to_the((tail - peak) * factor);
        for (int64_t at = 0; at < whole; at += LANES) sums += two_to_the((load(own + at, LANES) - peak) * factor);
        float sum = 0;
        for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
        totals[row] = peak * scales[row] + logf(sum);

        /* Few lanes hold anything that beats the top so far, and only those are searched. */
        float *best = top_logits + row * top_k;
        for (int lane = 0; top_k && lane < LANES; lane++) {
            if (peaks[lane] <= best[top_k - 1]) continue;
            for (int64_t at = lane; at < columns; at += LANES)
                if (widen(own[at]) > best[top_k - 1])
                    insert(best, top_ids + row * top_k, top_k, widen(own[at]), first_id + at);
        }
    }
}
