/* Matrix products with prepacked weights. The bias, the residual and SwiGLU's gate are applied to each tile while it is
   in registers. A row's result does not depend on the other rows or on the threads.

   Weights lie as [panels][inputs / DEPTH][PANEL][DEPTH], padded with zeros. A gated panel is half gate and half up. */
#include "vectors.h"

/* A tile of ROWS x VECTORS sums must fit in the registers. */
enum { ROWS = 6, VECTORS = REGISTERS / 8, PANEL = LANES * VECTORS };
/* A task's rows of one block of inputs stay in the second-level cache while its panels pass by. */
enum { TASK_ROWS = ROWS * REGISTERS / 2, TASK_PANELS = 256 / PANEL, INPUT_BLOCK = 1024 * DEPTH };
enum { UNROLL = 4 * DEPTH };
/* A long running sum loses digits, so runs of this many inputs are summed apart. It halves the error of logits. */
enum { SUM_RUN = 288 * DEPTH };

typedef floats tile[ROWS][VECTORS];

typedef struct {
    stored *output;
    const stored *states, *weights, *bias, *residual;
    int64_t rows, inputs, outputs, gated;
} product;

int panel_width(void) { return PANEL; }
int panel_depth(void) { return DEPTH; }

INLINE void add_one_step(tile sums, const stored *const *states, const stored *weights, int64_t input) {
    floats loaded[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) loaded[v] = operands(weights + input * PANEL + v * LANES * DEPTH);
    UNROLLED for (int r = 0; r < ROWS; r++) {
        const floats scalar = splat(operand(states[r] + input));
        UNROLLED for (int v = 0; v < VECTORS; v++) ADD_PRODUCT(sums[r][v], scalar, loaded[v]);
    }
}

/* Meanwhile fetches what is `upcoming`, `pace` bytes at a step. Not inlined, so that the loop has all the registers. */
static __attribute__((noinline)) void multiply(
    tile total, int is_first, const stored *first_row, int64_t stride, int rows, const stored *weights, int64_t inputs,
    const char *upcoming, int64_t pace
) {
    const stored *states[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) states[r] = first_row + least(r, rows - 1) * stride;
    for (int64_t input = 0; input < inputs; is_first = 0) {
        const int64_t end = least(input + SUM_RUN, inputs);
        tile sums = {0};
        for (; input + UNROLL <= end; input += UNROLL, upcoming += pace) {
            __builtin_prefetch(upcoming, 0, 2);
            UNROLLED for (int step = 0; step < UNROLL; step += DEPTH) add_one_step(sums, states, weights, input + step);
        }
        for (; input < end; input += DEPTH) add_one_step(sums, states, weights, input);
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++) total[r][v] = is_first ? sums[r][v] : total[r][v] + sums[r][v];
    }
}

INLINE void write_tile(
    const product *p, tile sums, int64_t first_row, int rows, int64_t panel, int gated, int columns
) {
    const int vectors = gated ? VECTORS / 2 : VECTORS;
    for (int r = 0; r < rows; r++) {
        if (p->bias)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += load(p->bias + panel * PANEL + v * LANES, LANES);
        UNROLLED for (int v = 0; v < vectors; v++) {
            const int64_t at = (first_row + r) * p->outputs + (panel * vectors + v) * LANES;
            floats result = gated ? silu(sums[r][v]) * sums[r][vectors + v] : sums[r][v];
            if (p->residual) result += load(p->residual + at, columns - v * LANES);
            store(p->output + at, result, columns - v * LANES);
        }
    }
}

static void run_task(const product *p, int64_t first_row, int64_t rows, int64_t first_panel, int64_t panels) {
    const int64_t block = parts(p->inputs / DEPTH, parts(p->inputs, INPUT_BLOCK)) * DEPTH, tiles = parts(rows, ROWS);
    const int64_t width = p->gated ? PANEL / 2 : PANEL;
    /* Between them, a panel's tiles fetch the next panel. */
    const int64_t pace = least(parts(UNROLL * PANEL * sizeof(stored), tiles), CACHE_LINE);
    tile unfinished[TASK_PANELS][TASK_ROWS / ROWS];

    for (int64_t start = 0; start < p->inputs; start += block) {
        const int64_t inputs = least(block, p->inputs - start);
        const int is_last = start + inputs == p->inputs;
        for (int64_t panel = first_panel; panel < first_panel + panels; panel++) {
            const stored *weights = p->weights + (panel * p->inputs + start) * PANEL;
            const stored *next = weights + p->inputs * PANEL;
            if (panel + 1 == first_panel + panels && !is_last)
                next = p->weights + (first_panel * p->inputs + start + inputs) * PANEL;
            const int64_t columns = p->outputs - panel * width;
            for (int64_t t = 0; t < tiles; t++) {
                const int64_t row = first_row + t * ROWS;
                const int count = least(ROWS, rows - t * ROWS);
                for (int r = 0; is_last && r < count; r++)
                    for (int64_t column = 0; column < width; column += CACHE_LINE / sizeof(stored)) {
                        const int64_t at = (row + r) * p->outputs + panel * width + column;
                        __builtin_prefetch(p->output + at, 1);
                        if (p->residual) __builtin_prefetch(p->residual + at);
                    }
                floats(*sums)[VECTORS] = block == p->inputs ? unfinished[0][0] : unfinished[panel - first_panel][t];
                multiply(
                    sums, start == 0, p->states + row * p->inputs + start, p->inputs, count, weights, inputs,
                    (const char *)next + t * (inputs / UNROLL) * pace, pace
                );
                if (!is_last) continue;
                if (columns < width) write_tile(p, sums, row, count, panel, p->gated, columns);
                else if (p->gated) write_tile(p, sums, row, count, panel, 1, PANEL);
                else write_tile(p, sums, row, count, panel, 0, PANEL);
            }
        }
    }
}

/* `inputs` is a multiple of DEPTH. The bias lies as [panels][PANEL]. It and the residual may be null. */
void project(
    stored *output, const stored *states, const stored *weights, const stored *bias, const stored *residual,
    int64_t rows, int64_t inputs, int64_t outputs, int64_t gated, int64_t threads
) {
    const product p = {output, states, weights, bias, residual, rows, inputs, outputs, gated};
    const int64_t tiles = parts(rows, ROWS), panels = parts(outputs, gated ? PANEL / 2 : PANEL);
    const int64_t down = parts(rows, TASK_ROWS);
    if (!down) return;
    int64_t across = parts(panels, TASK_PANELS);
    while (down * across < 8 * threads && across < panels) across++; /* so that the threads finish together */
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < down * across; task++) {
        const int64_t i = task % down, j = task / down; /* the threads read the same weights at once */
        const int64_t first_row = tiles * i / down * ROWS, first_panel = panels * j / across;
        const int64_t row_end = least(rows, tiles * (i + 1) / down * ROWS);
        run_task(&p, first_row, row_end - first_row, first_panel, panels * (j + 1) / across - first_panel);
    }
}
