/* What the kernels share. cpu_kernels.py builds them once for float32 and once with -DBFLOAT16. Sums are float32 in
   both. */
#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

/* The tests set LANES and REGISTERS, to run the tiles of other CPUs. */
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
/* Left to itself, GCC loads a vector again for each product, and reorders an unrolled tile until it spills. */
#ifdef __x86_64__
#define KEEP_IN_REGISTER(vector) __asm__("" : "+v"(vector))
#define KEEP_IN_ORDER(vector) __asm__ volatile("" : "+v"(vector))
#endif
#ifdef __AVX__
#define TAKE_LARGER(first, second) __asm__("vmaxps %2, %1, %0" : "=v"(first) : "v"(first), "vm"(second))
#endif
#if defined(BFLOAT16) && defined(__AVX512BF16__)
#define PAIRED
#define ADD_PRODUCT(sum, first, second) __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(first), "v"(second))
#elif defined(__x86_64__) && defined(__FMA__)
#define ADD_PRODUCT(sum, first, second) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(first), "v"(second))
#endif
#endif
#ifndef KEEP_IN_REGISTER
#define KEEP_IN_REGISTER(vector)
#define KEEP_IN_ORDER(vector)
#endif
#ifndef ADD_PRODUCT
#define ADD_PRODUCT(sum, first, second) sum += first * second
#endif

enum { CACHE_LINE = 64, MOST_POWERS = 4 };

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef floats unaligned __attribute__((aligned(4), may_alias));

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

static inline int64_t least(int64_t first, int64_t second) { return first < second ? first : second; }
static inline int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

#ifdef BFLOAT16
typedef uint16_t in_memory __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
static inline floats widen_all(in_memory vector) { return (floats)(__builtin_convertvector(vector, words) << 16); }
static inline in_memory narrow_all(floats vector) {
    const words bits = (words)vector, is_number = (words)(vector == vector);
    const words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector((rounded & is_number) | (0x7fc0 & ~is_number), in_memory);
}
#else
typedef unaligned in_memory;
static inline floats widen_all(in_memory vector) { return vector; }
static inline in_memory narrow_all(floats vector) { return vector; }
#endif

/* Only the first `count` lanes are in memory. */
INLINE floats load(const stored *from, int count) {
    if (count >= LANES) return widen_all(*(const in_memory *)from);
    floats vector = {0};
    for (int i = 0; i < count; i++) vector[i] = widen(from[i]);
    return vector;
}
INLINE void store(stored *to, floats vector, int count) {
    if (count >= LANES) *(in_memory *)to = narrow_all(vector);
    else
        for (int i = 0; i < count; i++) to[i] = narrow(vector[i]);
}

INLINE floats load_floats(const float *from, int count) {
    if (count >= LANES) return *(const unaligned *)from;
    floats vector = {0};
    for (int i = 0; i < count; i++) vector[i] = from[i];
    return vector;
}

INLINE void prefetch_row(const stored *row, int64_t size) {
    for (int64_t i = 0; i < size; i += CACHE_LINE / sizeof(stored)) __builtin_prefetch(row + i);
}

/* Runs the body for each vector of a row of `size` numbers: it starts at `first`, and has `count` lanes. */
#define FOR_VECTORS(size, first, count, ...)                  \
    do {                                                      \
        int64_t first = 0;                                    \
        for (; first + LANES <= (size); first += LANES) {     \
            const int count = LANES;                          \
            __VA_ARGS__                                       \
        }                                                     \
        if (first < (size)) {                                 \
            const int count = (size) - first;                 \
            __VA_ARGS__                                       \
        }                                                     \
    } while (0)

static inline float sum_of(floats vector) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < LANES; i++) sum += vector[i];
    return sum;
}

static inline floats splat(float value) { return value - (floats){0}; }

/* A lane of ADD_PRODUCT's operands holds DEPTH numbers: a pair where the CPU multiplies bfloat16, or one float32. */
#ifdef PAIRED
enum { DEPTH = 2 };
typedef float unaligned_float __attribute__((aligned(2), may_alias));
static inline float operand(const stored *from) { return *(const unaligned_float *)from; }
static inline floats operands(const stored *from) {
    floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}
/* Rounds each to the nearest bfloat16. */
static inline floats pair_up(floats first, floats second) {
    return (floats)((((words)first + 0x8000) >> 16) | (((words)second + 0x8000) & 0xffff0000));
}
#else
enum { DEPTH = 1 };
static inline float operand(const stored *from) { return widen(*from); }
static inline floats operands(const stored *from) { return load(from, LANES); }
#endif

static inline floats choose(integers where, floats yes, floats no) {
    return (floats)((where & (integers)yes) | (~where & (integers)no));
}
/* The second, if either is not a number. */
static inline floats larger(floats first, floats second) {
#ifdef TAKE_LARGER
    TAKE_LARGER(first, second);
    return first;
#else
    return choose(first > second, first, second);
#endif
}

/* Replaces each power, which is at most about 0, by two to that power. The result is never below 2^-100, which changes
   no sum, and keeps slow denormal numbers out of it. The vectors go through each step together, as each step must wait
   for the one before. */
INLINE void raise_two(floats *powers, int count) {
    static const float SERIES[] = {0.00132647274f, 0.00967151297f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
    /* Adding 1.5 x 2^23 leaves the nearest integer in the low bits, and 127 is the bias of an exponent. */
    const floats rounding = splat(12582912.0f + 127);
    floats whole[MOST_POWERS], fraction[MOST_POWERS];
    UNROLLED for (int i = 0; i < count; i++) {
        const floats power = larger(splat(-100), powers[i]), shifted = power + rounding;
        fraction[i] = power - (shifted - rounding);
        whole[i] = (floats)((words)shifted << 23);
        powers[i] = splat(SERIES[0]);
    }
    UNROLLED for (int term = 1; term < 6; term++) /* a minimax fit, within 1e-7 */
        UNROLLED for (int i = 0; i < count; i++) {
            powers[i] = powers[i] * fraction[i] + SERIES[term];
            if (count > 1) { KEEP_IN_ORDER(powers[i]); }
        }
    UNROLLED for (int i = 0; i < count; i++) powers[i] *= whole[i];
}

static inline floats two_to_the(floats power) {
    raise_two(&power, 1);
    return power;
}

static inline floats silu(floats x) {
    const integers negative = x < 0.0f;
    const floats small = two_to_the(choose(negative, x, -x) * 1.44269504089f); /* e^-|x| */
    return x * (choose(negative, small, splat(1)) / (1.0f + small));
}
