/* The loops of a scan. Included once for each instruction set, which defines
 *
 *   VARIANT(name), TARGET and VECTOR_BYTES, and optionally its own instructions for MAX_INTS,
 *   MIN_INTS, MAX_DOUBLES, SIGN_BITS, SCALE_AND_ADD and the three WIDEN macros.
 *
 * `exact_block` works in float64 and handles everything. `quick_block` works in float32 and
 * handles the common block: close values, of ordinary size, that set no record and lie clear of
 * the limit. It declines any other, so every decision is that of float64.
 */

#define LANES (VECTOR_BYTES / 4)
#define WIDE_LANES (VECTOR_BYTES / 8)
#define Floats VARIANT(Floats)
#define Ints VARIANT(Ints)
#define Bits VARIANT(Bits)
#define Halves VARIANT(Halves)
#define Doubles VARIANT(Doubles)
#define Longs VARIANT(Longs)

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Bits __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t Halves __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef double Doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t Longs __attribute__((vector_size(VECTOR_BYTES)));

#define SELECT(Mask, mask, yes, no) (((mask) & (Mask)(yes)) | (~(mask) & (Mask)(no)))
#ifndef MAX_INTS
#define MAX_INTS(a, b) SELECT(Ints, (a) > (b), a, b)
#define MIN_INTS(a, b) SELECT(Ints, (a) < (b), a, b)
#define MAX_DOUBLES(a, b) SELECT(Longs, (a) > (b), a, b) /* b where a is NaN, as on x86 */
#define WIDEN_HALVES(halves) __builtin_convertvector(halves, Bits)
#endif
/* Only for deciding what a quick block declines. A sum must round alike on every machine. */
#ifndef SCALE_AND_ADD
#define SCALE_AND_ADD(factor, a, b) ((factor) * (a) + (b))
#endif
#define ABS_FLOATS(x) ((Floats)((Ints)(x) & INT32_MAX))
#define ABS_DOUBLES(x) ((Doubles)((Longs)(x) & INT64_MAX))

TARGET INLINE Floats VARIANT(load)(Array array, Kind kind, int64_t index) {
    const char *at = array.data + (size_t)index * ITEM_BYTES[kind];
    Floats values;
    if (kind == FLOAT32) {
        memcpy(&values, at, sizeof values);
        return values;
    }
    if (kind != TABLE) {
        Halves halves;
        memcpy(&halves, at, sizeof halves);
#ifdef WIDEN_BFLOAT16
        if (kind == BFLOAT16) return (Floats)WIDEN_BFLOAT16(halves);
#endif
        if (kind == BFLOAT16) return (Floats)((Bits)WIDEN_HALVES(halves) << 16);
#ifdef WIDEN_FLOAT16
        return (Floats)WIDEN_FLOAT16(halves);
#endif
    }
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = narrow_value(array, kind, index + lane);
    memcpy(&values, lanes, sizeof values);
    return values;
}

TARGET INLINE void VARIANT(decode)(Array array, int64_t start, int count, float *out) {
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        Floats values = VARIANT(load)(array, array.kind, start + i);
        memcpy(out + i, &values, sizeof values);
    }
    for (; i < count; i++) out[i] = narrow_value(array, array.kind, start + i);
}

TARGET INLINE void VARIANT(widen)(Array array, int64_t start, int count, double *out) {
    if (array.kind == FLOAT64) {
        memcpy(out, array.data + start * 8, (size_t)count * 8);
        return;
    }
    float narrow[EXACT_BLOCK];
    VARIANT(decode)(array, start, count, narrow);
    for (int i = 0; i < count; i++) out[i] = narrow[i];
}

TARGET INLINE Doubles VARIANT(doubles_at)(const double *at) {
    Doubles values;
    memcpy(&values, at, sizeof values);
    return values;
}

TARGET INLINE double VARIANT(sum_floats)(Floats lanes) {
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

TARGET INLINE double VARIANT(sum_doubles)(Doubles lanes) {
    double sum = 0;
    for (int lane = 0; lane < WIDE_LANES; lane++) sum += lanes[lane];
    return sum;
}

TARGET INLINE double VARIANT(largest)(Doubles lanes, double largest) {
    for (int lane = 0; lane < WIDE_LANES; lane++)
        largest = lanes[lane] > largest ? lanes[lane] : largest;
    return largest;
}

TARGET INLINE bool VARIANT(any)(Longs mask) {
#ifdef SIGN_BITS
    return SIGN_BITS(mask);
#else
    int64_t any = 0;
    for (int lane = 0; lane < WIDE_LANES; lane++) any |= mask[lane];
    return any;
#endif
}

/* Where the highest of `scores` beats the record, the first lane to score it takes its place. */
TARGET INLINE void VARIANT(set_record)(Element *record, Doubles scores, int64_t start, Doubles b,
                                       Doubles c) {
    if (!VARIANT(any)(scores > record->score)) return;
    double top = VARIANT(largest)(scores, 0);
    int first = 0;
    for (int lane = WIDE_LANES - 1; lane >= 0; lane--) first = scores[lane] == top ? lane : first;
    *record = (Element){start + first, b[first], c[first], top};
}

/* Counts, gaps and records. The arrays are finite, and padded with zeros to whole vectors. */
TARGET INLINE void VARIANT(exact_gaps)(const Scan *scan, Totals *totals, int64_t start, int count,
                                       const double *bs, const double *cs) {
    Doubles sum = {0}, squares = {0}, largest_b = {0}, largest_c = {0};
    Longs differing = {0}, outside = {0};
    bool tolerant = scan->atol > 0 || scan->rtol > 0;
    for (int i = 0; i < count; i += WIDE_LANES) {
        Doubles b = VARIANT(doubles_at)(bs + i), c = VARIANT(doubles_at)(cs + i);
        Doubles gap = ABS_DOUBLES(c - b), size = ABS_DOUBLES(b);
        Doubles allowed = scan->atol + scan->rtol * size;
        differing -= b != c;
        outside -= gap > allowed;
        sum += gap;
        squares += gap * gap;
        largest_b = (Doubles)MAX_DOUBLES(size, largest_b);
        largest_c = (Doubles)MAX_DOUBLES(ABS_DOUBLES(c), largest_c);
        /* Dividing is slow, and a quotient beats a record only if the gap reaches their product. */
        Longs promising = (gap > totals->worst.score) | (gap >= totals->max_rel * size);
        if (tolerant) promising |= gap >= totals->furthest.score * allowed;
        if (__builtin_expect(!VARIANT(any)(promising & (b != c)), 1)) continue;
        totals->max_rel = VARIANT(largest)(gap / size, totals->max_rel);
        VARIANT(set_record)(&totals->worst, gap, start + i, b, c);
        if (tolerant) VARIANT(set_record)(&totals->furthest, gap / allowed, start + i, b, c);
    }
    for (int lane = 0; lane < WIDE_LANES; lane++) {
        totals->differing += differing[lane];
        totals->outside += outside[lane];
    }
    totals->gap_sum += VARIANT(sum_doubles)(sum);
    totals->gap_squares += VARIANT(sum_doubles)(squares);
    totals->largest_b = VARIANT(largest)(largest_b, totals->largest_b);
    totals->largest_c = VARIANT(largest)(largest_c, totals->largest_c);
    for (int i = 0; totals->outside && totals->first.index < 0 && i < count; i++) {
        double gap = fabs(cs[i] - bs[i]);
        if (gap > scan->atol + scan->rtol * fabs(bs[i]))
            totals->first = (Element){start + i, bs[i], cs[i], gap};
    }
}

/* Sums are taken around the first pair, so a constant array has a spread of exactly zero. */
TARGET INLINE void VARIANT(exact_moments)(Totals *totals, int count, double *bs, double *cs) {
    double origin_b = bs[0], origin_c = cs[0];
    for (int i = count; i % WIDE_LANES; i++) bs[i] = origin_b, cs[i] = origin_c;
    Doubles sum_b = {0}, sum_c = {0}, bb = {0}, cc = {0}, bc = {0};
    for (int i = 0; i < count; i += WIDE_LANES) {
        Doubles b = VARIANT(doubles_at)(bs + i) - origin_b,
                c = VARIANT(doubles_at)(cs + i) - origin_c;
        sum_b += b, sum_c += c, bb += b * b, cc += c * c, bc += b * c;
    }
    double b = VARIANT(sum_doubles)(sum_b) / count, c = VARIANT(sum_doubles)(sum_c) / count;
    Moments part = {count,
                    origin_b + b,
                    origin_c + c,
                    VARIANT(sum_doubles)(bb) - count * b * b,
                    VARIANT(sum_doubles)(cc) - count * c * c,
                    VARIANT(sum_doubles)(bc) - count * b * c};
    add_moments(&totals->moments, part);
    if (fabs(part.mean_b) <= FLT_MAX) totals->centre = (float)part.mean_b;
}

TARGET static void VARIANT(exact_block)(const Scan *scan, Totals *totals, int64_t start,
                                        int count) {
    double b[EXACT_BLOCK], c[EXACT_BLOCK];
    bool aside[EXACT_BLOCK];
    VARIANT(widen)(scan->baseline, start, count, b);
    VARIANT(widen)(scan->candidate, start, count, c);
    for (int i = count; i % WIDE_LANES; i++) b[i] = c[i] = 0;
    Longs special = {0};
    for (int i = 0; i < count; i += WIDE_LANES)
        special |=
            ~(ABS_DOUBLES(VARIANT(doubles_at)(b + i) - VARIANT(doubles_at)(c + i)) <= DBL_MAX);
    bool finite = !VARIANT(any)(special);
    if (!finite) set_aside_non_finite(scan, totals, start, count, b, c, aside);
    VARIANT(exact_gaps)(scan, totals, start, count, b, c);
    if (!finite) count = drop_marked(count, b, c, aside);
    if (count) VARIANT(exact_moments)(totals, count, b, c);
}

/* Whether float32 squares neither overflowed nor lost much to underflow. NaN is not in range. */
TARGET INLINE bool VARIANT(in_range)(double squares) { return squares > 1e-33 && squares < 1e37; }

/* `kind` and `mode` are constants, so each use compiles to a loop of its own. */
TARGET INLINE bool VARIANT(quick_loop)(const Scan *scan, Totals *totals, Array baseline,
                                       Array candidate, int64_t start, Kind kind, Mode mode) {
    const double margin = 5e-7; /* more than the rounding of the float32 operations below */
    const double ratio = totals->furthest.score * (1 + 2 * margin);
    const double scale = (mode == INSIDE ? ratio : 1) * (1 - margin);
    const float atol = (float)(scan->atol * scale), rtol = (float)(scan->rtol * scale);
    const float record_rel = (float)(totals->max_rel * (1 + margin)), record_ratio = (float)ratio;
    const float centre = totals->centre, above = (float)(1 + 2 * margin);
    const Floats atols = atol + (Floats){0};
    const uintptr_t ahead = BLOCK * ITEM_BYTES[kind];
    enum { U, UU, D, DD, UD, GAP, SUMS }; /* u = b - centre, d = c - b */
    Floats sums[SUMS] = {{0}};
    Ints varied = {0}, differing = {0}, bound = {0}, maybe = {0}, surely = {0};
    Ints beats_rel = {0}, beats_ratio = {0}; /* in their sign bits */
    for (int64_t run = start; run < start + BLOCK; run += RUN * LANES) {
        Floats part[SUMS] = {{0}};
        for (int64_t i = run; i < run + RUN * LANES; i += LANES) {
            /* The hardware stops prefetching at the end of each page. */
            __builtin_prefetch((void *)((uintptr_t)baseline.data + i * ITEM_BYTES[kind] + ahead));
            __builtin_prefetch((void *)((uintptr_t)candidate.data + i * ITEM_BYTES[kind] + ahead));
            Floats b = VARIANT(load)(baseline, kind, i), u = b - centre;
            part[U] += u, part[UU] += u * u, varied |= (Ints)u;
            if (mode == SAME) continue;
            Floats d = VARIANT(load)(candidate, kind, i) - b;
            Floats gap = ABS_FLOATS(d), size = ABS_FLOATS(b);
            part[D] += d, part[DD] += d * d, part[UD] += u * d, part[GAP] += gap;
            Ints differs = (Ints)MIN_INTS((Ints)gap, (Ints){0} + 1);
            differing += differs;
            /* A gap of up to half the value is exact. A larger one is under the next float. */
            bound = (Ints)MAX_INTS((Ints)((Bits)gap + ((Bits)SCALE_AND_ADD(-2.0f, gap, size) >> 31)), bound);
            beats_rel |= (Ints)SCALE_AND_ADD(record_rel, size, -gap);
            if (mode == STRICT) continue;
            Floats allowed = SCALE_AND_ADD(rtol, size, atols);
            /* Negative where a gap reaches `allowed`, which underflow may have rounded up. */
            Ints reaches = (Ints)((Bits)allowed - (Bits)gap - (Bits)differs);
            beats_ratio |= mode == INSIDE ? reaches : (Ints)(record_ratio * allowed - gap);
            if (mode == INSIDE) continue;
            maybe -= reaches >> 31;
            surely -= (Ints)(allowed * above + FLT_MIN - gap) >> 31;
        }
        for (int sum = 0; sum < SUMS; sum++) sums[sum] += part[sum];
    }
    int32_t any_varied = 0, unsure = 0, rel = 0, further = 0, largest = 0, differs = 0, outside = 0;
    for (int lane = 0; lane < LANES; lane++) {
        any_varied |= varied[lane] & INT32_MAX;
        unsure |= maybe[lane] ^ surely[lane];
        rel |= beats_rel[lane], further |= beats_ratio[lane];
        largest = bound[lane] > largest ? bound[lane] : largest;
        differs += differing[lane];
        outside += mode == STRICT ? differing[lane] : surely[lane];
    }
    if (unsure || (outside && totals->first.index < 0)) return false;
    if ((rel < 0 && totals->max_rel < INFINITY) || (further < 0 && ratio < INFINITY)) return false;
    if (!(float_from_bits((uint32_t)largest) <= totals->worst.score)) return false;

    double u = VARIANT(sum_floats)(sums[U]) / BLOCK, uu = VARIANT(sum_floats)(sums[UU]);
    double d = VARIANT(sum_floats)(sums[D]) / BLOCK, dd = VARIANT(sum_floats)(sums[DD]);
    double bb = uu - BLOCK * u * u, bd = VARIANT(sum_floats)(sums[UD]) - BLOCK * u * d;
    if ((any_varied && !VARIANT(in_range)(uu)) || (differs && !VARIANT(in_range)(dd))) return false;
    if (bb < uu / 2 || dd > bb / 8) return false; /* the differences below would cancel */
    double cc = bb + 2 * bd + (dd - BLOCK * d * d);
    add_moments(&totals->moments, (Moments){BLOCK, centre + u, centre + u + d, bb, cc, bb + bd});
    totals->differing += differs;
    totals->outside += outside;
    totals->gap_sum += VARIANT(sum_floats)(sums[GAP]);
    totals->gap_squares += dd;
    return true;
}

TARGET INLINE bool VARIANT(quick_kind)(const Scan *scan, Totals *totals, Array b, Array c,
                                       int64_t start, Kind kind) {
    size_t offset = (size_t)start * ITEM_BYTES[kind];
    if (!memcmp(b.data + offset, c.data + offset, BLOCK * ITEM_BYTES[kind]))
        return VARIANT(quick_loop)(scan, totals, b, c, start, kind, SAME);
    if (scan->atol == 0 && scan->rtol == 0)
        return VARIANT(quick_loop)(scan, totals, b, c, start, kind, STRICT);
    if (totals->furthest.score < 0.99)
        return VARIANT(quick_loop)(scan, totals, b, c, start, kind, INSIDE);
    return VARIANT(quick_loop)(scan, totals, b, c, start, kind, COUNTING);
}

TARGET static bool VARIANT(quick_block)(const Scan *scan, Totals *totals, int64_t start) {
    Array b = scan->baseline, c = scan->candidate;
    if (b.kind == c.kind && b.kind == BFLOAT16)
        return VARIANT(quick_kind)(scan, totals, b, c, start, BFLOAT16);
    if (b.kind == c.kind && b.kind == FLOAT16)
        return VARIANT(quick_kind)(scan, totals, b, c, start, FLOAT16);
    float decoded_b[BLOCK], decoded_c[BLOCK];
    if (b.kind != FLOAT32 || c.kind != FLOAT32) {
        VARIANT(decode)(b, start, BLOCK, decoded_b);
        VARIANT(decode)(c, start, BLOCK, decoded_c);
        b.data = (const char *)decoded_b, c.data = (const char *)decoded_c, start = 0;
    }
    return VARIANT(quick_kind)(scan, totals, b, c, start, FLOAT32);
}

TARGET static void VARIANT(scan)(const Scan *scan, Totals *totals) {
    bool narrow = scan->baseline.kind != FLOAT64 && scan->candidate.kind != FLOAT64;
    bool quick = narrow && fits_float32(scan->atol) && fits_float32(scan->rtol);
    for (int64_t start = 0; start < scan->count; start += BLOCK) {
        int64_t end = scan->count - start < BLOCK ? scan->count : start + BLOCK;
        /* The first block sets the centre and the records. */
        if (quick && start && end - start == BLOCK && VARIANT(quick_block)(scan, totals, start))
            continue;
        for (int64_t at = start; at < end; at += EXACT_BLOCK)
            VARIANT(exact_block)(scan, totals, at,
                                 (int)(end - at < EXACT_BLOCK ? end - at : EXACT_BLOCK));
    }
}

#undef VARIANT
#undef TARGET
#undef VECTOR_BYTES
#undef MAX_INTS
#undef MIN_INTS
#undef MAX_DOUBLES
#undef SIGN_BITS
#undef SCALE_AND_ADD
#undef WIDEN_BFLOAT16
#undef WIDEN_HALVES
#undef WIDEN_FLOAT16
