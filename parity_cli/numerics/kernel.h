/* What one scan over two arrays takes and accumulates. */

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

/* A float32 lane adds at most RUN terms in a row, which bounds its rounding error. */
enum { BLOCK = 4096, RUN = 16, EXACT_BLOCK = 512 };

typedef enum { BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TABLE, KINDS } Kind;
static const size_t ITEM_BYTES[KINDS] = {2, 2, 4, 8, 1};

typedef struct {
    const char *data; /* may be unaligned */
    Kind kind;
    const float *table; /* TABLE: the value of each byte */
} Array;

typedef struct {
    Array baseline, candidate;
    int64_t count;
    double atol, rtol;
    bool equal_nan;
} Scan;

/* What a quick block must find out. Each case needs less work than the next. */
typedef enum {
    SAME,   /* the bytes are equal */
    STRICT, /* there is no tolerance */
    INSIDE, /* all is well inside the tolerance so far, so whatever is outside sets a record */
    COUNTING
} Mode;

typedef struct {
    int64_t index; /* -1: none */
    double baseline, candidate, score;
} Element;

/* Means, and centred sums of squares and of products. */
typedef struct {
    double count, mean_b, mean_c, bb, cc, bc;
} Moments;

typedef struct {
    int64_t differing, outside, non_finite, unmatched;
    double gap_sum, gap_squares, max_rel, largest_b, largest_c;
    Moments moments;
    Element first, first_unmatched, worst, furthest;
    float centre; /* near the baseline's recent mean, so that float32 sums do not cancel */
} Totals;

INLINE void add_moments(Moments *total, Moments part) {
    double count = total->count + part.count, share = part.count / count;
    double step_b = part.mean_b - total->mean_b, step_c = part.mean_c - total->mean_c;
    double weight = total->count * share;
    total->bb += part.bb + step_b * step_b * weight;
    total->cc += part.cc + step_c * step_c * weight;
    total->bc += part.bc + step_b * step_c * weight;
    total->mean_b += step_b * share;
    total->mean_c += step_c * share;
    total->count = count;
}

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float from_float16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = (uint32_t)(half & 0x7fff) << 13;
    float scaled = float_from_bits(magnitude) * 0x1p112f;
    uint32_t bits;
    memcpy(&bits, &scaled, sizeof bits);
    return float_from_bits(sign | bits | (magnitude >= 0x0f800000 ? 0x7f800000 : 0));
}

/* Element `index` of any array but a float64 one. */
INLINE float narrow_value(Array array, Kind kind, int64_t index) {
    const char *at = array.data + (size_t)index * ITEM_BYTES[kind];
    if (kind == TABLE) return array.table[(uint8_t)*at];
    if (kind == FLOAT32) {
        float value;
        memcpy(&value, at, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, at, sizeof half);
    return kind == BFLOAT16 ? float_from_bits((uint32_t)half << 16) : from_float16(half);
}

/* Count the positions that are not finite, mark them, and put equal zeros there. */
static inline void set_aside_non_finite(const Scan *scan, Totals *totals, int64_t start, int count,
                                        double *b, double *c, bool *aside) {
    for (int i = 0; i < count; i++) {
        aside[i] = !isfinite(b[i]) || !isfinite(c[i]);
        if (!aside[i]) continue;
        totals->non_finite++;
        if (b[i] != c[i] && !(scan->equal_nan && isnan(b[i]) && isnan(c[i]))) {
            if (!totals->unmatched++) totals->first_unmatched = (Element){start + i, b[i], c[i], 0};
        }
        b[i] = c[i] = 0;
    }
}

static inline int drop_marked(int count, double *b, double *c, const bool *marked) {
    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (marked[i]) continue;
        b[kept] = b[i];
        c[kept++] = c[i];
    }
    return kept;
}

INLINE bool fits_float32(double bound) { return bound == 0 || (bound > 1e-30 && bound < 1e30); }
