/* A tensor's checksum, sketch and statistics in one pass. `survey.scan` computes the same. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { BUCKETS = 256, PATTERNS = 64, LANES = 8 };
enum { SUM, SQUARES, MIN, MAX, ZEROS, INFINITIES, LOWEST_BIT, CHECKSUM, SKETCH };

#define INLINE static inline __attribute__((always_inline))
#define GOLDEN_RATIO 0x9E3779B97F4A7C15u
#define FIRST_FACTOR 0xBF58476D1CE4E5B9u
#define SECOND_FACTOR 0x94D049BB133111EBu
#define LEADING_BIT (UINT64_C(1) << 52)
#define EXPONENT (UINT64_C(0x7FF) << 52)
#define QUIET_NAN (UINT64_C(0xFFF) << 51)

/* Floating-point totals are kept for each place in a block, so that their loops vectorise. */
typedef struct {
    _Alignas(64) double sum[BUCKETS];
    double squares[BUCKETS], min[BUCKETS], max[BUCKETS];
    double sketch[2 * BUCKETS]; /* a turned block runs over the end, and is folded back last */
    uint64_t bits[LANES], checksum[LANES], zeros, infinities;
} Totals;

typedef struct {
    const char *values;
    Py_ssize_t item_size, runs, run_length;
    const uint64_t *starts;
    const float *signs;
} Part;

INLINE uint64_t scramble(uint64_t word) {
    word = (word ^ (word >> 30)) * FIRST_FACTOR;
    word = (word ^ (word >> 27)) * SECOND_FACTOR;
    return word ^ (word >> 31);
}

/* Adding zero turns -0 into +0. */
INLINE void widen(const char *from, Py_ssize_t item_size, int count, double *restrict to) {
    if (item_size == sizeof(double)) {
        for (int i = 0; i < count; i++) to[i] = ((const double *)from)[i] + 0.0;
    } else if (item_size == sizeof(float)) {
        for (int i = 0; i < count; i++) to[i] = ((const float *)from)[i] + 0.0;
    } else {
        for (int i = 0; i < count; i++) {
            uint32_t bits = (uint32_t)((const uint16_t *)from)[i] << 16;
            float value;
            memcpy(&value, &bits, sizeof value);
            to[i] = value + 0.0;
        }
    }
}

/* Also sets infinities to zero. */
INLINE void add_bits(Totals *restrict totals, double *restrict block, int count, uint64_t index) {
    uint64_t zeros = 0, infinities = 0, any_bits = 0, checksum = 0;
    uint64_t position = (index + 1) * GOLDEN_RATIO;
    for (int i = 0; i < count; i++, position += GOLDEN_RATIO) {
        uint64_t bits;
        memcpy(&bits, &block[i], sizeof bits);
        int64_t magnitude = (int64_t)(bits & INT64_MAX);
        uint64_t infinite = magnitude == (int64_t)EXPONENT;
        bits = magnitude > (int64_t)EXPONENT ? QUIET_NAN : bits;
        zeros += bits == 0;
        infinities += infinite;
        any_bits |= bits;
        checksum += scramble(bits + position);
        bits &= infinite - 1;
        memcpy(&block[i], &bits, sizeof bits);
    }
    totals->zeros += zeros;
    totals->infinities += infinities;
    totals->bits[0] |= any_bits;
    totals->checksum[0] += checksum;
}

INLINE void add_values(Totals *restrict totals, const double *restrict block, int count) {
    for (int i = 0; i < count; i++) {
        totals->sum[i] += block[i];
        totals->squares[i] += block[i] * block[i];
        totals->min[i] = block[i] < totals->min[i] ? block[i] : totals->min[i];
        totals->max[i] = block[i] > totals->max[i] ? block[i] : totals->max[i];
    }
}

INLINE void add_to_sketch(double *restrict sketch, const double *restrict block, int count,
                          uint64_t index, const float *restrict signs) {
    uint64_t hashed = scramble((index / BUCKETS + 1) * GOLDEN_RATIO);
    signs += (hashed & (PATTERNS - 1) * BUCKETS) + index % BUCKETS;
    sketch += (index + hashed) % BUCKETS;
    for (int i = 0; i < count; i++) sketch[i] += block[i] * signs[i];
}

/* Adds a whole block by a shorter way, or leaves it alone and returns 0. */
typedef int (*Shortcut)(Totals *totals, const char *values, Py_ssize_t item_size, uint64_t index,
                        const float *signs);

INLINE void add_part(const Part *part, Totals *totals, Shortcut shortcut) {
    _Alignas(64) double block[BUCKETS];
    const char *values = part->values;
    for (Py_ssize_t run = 0; run < part->runs; run++) {
        uint64_t index = part->starts[run];
        for (Py_ssize_t left = part->run_length; left > 0;) {
            int count = (int)Py_MIN(left, (Py_ssize_t)(BUCKETS - index % BUCKETS));
            if (!shortcut || count < BUCKETS ||
                !shortcut(totals, values, part->item_size, index, part->signs)) {
                widen(values, part->item_size, count, block);
                add_bits(totals, block, count, index);
                add_values(totals, block, count);
                add_to_sketch(totals->sketch, block, count, index, part->signs);
            }
            values += count * part->item_size;
            index += count;
            left -= count;
        }
    }
}

#ifdef __x86_64__
#define AVX512 __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl")))
enum { NOT_FINITE = 0x99, AHEAD = 4096, GROUP = 8 };
typedef uint64_t Words __attribute__((vector_size(64), may_alias));

__attribute__((target("avx2"))) static void add_part_avx2(const Part *part, Totals *totals) {
    add_part(part, totals, NULL);
}

/* Writing over an operand: on recent Intel cores, the product waits for its destination. */
AVX512 INLINE Words mixed(Words words, int shift, uint64_t factor) {
    words ^= words >> shift;
    __asm__ volatile("vpmullq %1, %0, %0" : "+v"(words) : "v"(_mm512_set1_epi64(factor)));
    return words;
}

/* Finite float32 and bfloat16 need no special cases, so their totals stay in registers. */
AVX512 static int add_finite_block(Totals *totals, const char *from, Py_ssize_t item_size,
                                   uint64_t index, const float *signs) {
    if (item_size == sizeof(double)) return 0;
    _Alignas(64) float block[BUCKETS];
    __m512 min = _mm512_set1_ps(INFINITY), max = _mm512_set1_ps(-INFINITY);
    __m512 zero = _mm512_setzero_ps(), witness = zero; /* zero times an infinity is NaN */
    uintptr_t ahead = (uintptr_t)from + AHEAD;
    uint64_t zeros = 0;
    for (int i = 0; i < BUCKETS; i += 2 * LANES, from += 2 * LANES * item_size) {
        __m512 values =
            item_size == sizeof(float)
                ? _mm512_loadu_ps(from)
                : (__m512)_mm512_slli_epi32(
                      _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)), 16);
        values = _mm512_add_ps(values, zero);
        witness = _mm512_fmadd_ps(values, zero, witness);
        zeros += __builtin_popcount(_mm512_testn_epi32_mask((__m512i)values, (__m512i)values));
        min = _mm512_min_ps(min, values);
        max = _mm512_max_ps(max, values);
        _mm512_store_ps(block + i, values);
    }
    if (_mm512_fpclass_ps_mask(witness, NOT_FINITE)) return 0;

    uint64_t hashed = scramble((index / BUCKETS + 1) * GOLDEN_RATIO);
    double *sketch = totals->sketch + hashed % BUCKETS;
    signs += hashed & (PATTERNS - 1) * BUCKETS;
    Words positions = ((Words){1, 2, 3, 4, 5, 6, 7, 8} + index) * GOLDEN_RATIO;
    Words checksum = {0}, bits = {0};
    __m512d sum = _mm512_load_pd(totals->sum), squares = _mm512_load_pd(totals->squares);
    /* A product takes long, so a group goes through each stage of the hash together. */
#pragma GCC unroll 1
    for (int first = 0; first < BUCKETS; first += GROUP * LANES) {
        Words words[GROUP];
        for (int k = 0; k < GROUP; k++, positions += LANES * GOLDEN_RATIO) {
            int i = first + k * LANES;
            /* Here memory is idle. In the loop above, the requests would wait for each other. */
            if (k % 2 == 0) __builtin_prefetch((const void *)(ahead + i * item_size), 0, 2);
            __m512d values = _mm512_cvtps_pd(_mm256_load_ps(block + i));
            __m512d sign = _mm512_cvtps_pd(_mm256_loadu_ps(signs + i));
            __m512d before = _mm512_loadu_pd(sketch + i);
            _mm512_storeu_pd(sketch + i, _mm512_fmadd_pd(values, sign, before));
            sum = _mm512_add_pd(sum, values);
            squares = _mm512_fmadd_pd(values, values, squares);
            bits |= (Words)values;
            words[k] = mixed((Words)values + positions, 30, FIRST_FACTOR);
        }
        for (int k = 0; k < GROUP; k++) words[k] = mixed(words[k], 27, SECOND_FACTOR);
        for (int k = 0; k < GROUP; k++) checksum += words[k] ^ words[k] >> 31;
    }
    _mm512_store_pd(totals->sum, sum);
    _mm512_store_pd(totals->squares, squares);
    __m256 least = _mm256_min_ps(_mm512_castps512_ps256(min), _mm512_extractf32x8_ps(min, 1));
    __m256 most = _mm256_max_ps(_mm512_castps512_ps256(max), _mm512_extractf32x8_ps(max, 1));
    *(__m512d *)totals->min = _mm512_min_pd(*(__m512d *)totals->min, _mm512_cvtps_pd(least));
    *(__m512d *)totals->max = _mm512_max_pd(*(__m512d *)totals->max, _mm512_cvtps_pd(most));
    *(Words *)totals->bits |= bits;
    *(Words *)totals->checksum += checksum;
    totals->zeros += zeros;
    return 1;
}

AVX512 static void add_part_avx512(const Part *part, Totals *totals) {
    add_part(part, totals, add_finite_block);
}
#endif

static void add_part_fastest(const Part *part, Totals *totals) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        add_part_avx512(part, totals);
    else if (__builtin_cpu_supports("avx2"))
        add_part_avx2(part, totals);
    else
#endif
        add_part(part, totals, NULL);
}

static void scan_part(const Part *part, double *out) {
    Totals totals = {0};
    for (int i = 0; i < BUCKETS; i++) {
        totals.min[i] = INFINITY;
        totals.max[i] = -INFINITY;
    }
    add_part_fastest(part, &totals);

    double sum = 0, squares = 0, min = INFINITY, max = -INFINITY;
    for (int i = 0; i < BUCKETS; i++) {
        sum += totals.sum[i];
        squares += totals.squares[i];
        min = Py_MIN(min, totals.min[i]);
        max = Py_MAX(max, totals.max[i]);
        out[SKETCH + i] = totals.sketch[i] + totals.sketch[BUCKETS + i];
    }
    uint64_t significands = LEADING_BIT, checksum = 0;
    for (int i = 0; i < LANES; i++) {
        significands |= totals.bits[i];
        checksum += totals.checksum[i];
    }
    out[SUM] = sum;
    out[SQUARES] = squares;
    out[MIN] = isnan(squares) ? NAN : min;
    out[MAX] = isnan(squares) ? NAN : max;
    out[ZEROS] = (double)totals.zeros;
    out[INFINITIES] = (double)totals.infinities;
    out[LOWEST_BIT] = (double)(significands & -significands);
    memcpy(&out[CHECKSUM], &checksum, sizeof(double));
}

static PyObject *scan(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer values, starts, signs, out;
    Py_ssize_t item_size;
    if (!PyArg_ParseTuple(arguments, "y*ny*y*w*", &values, &item_size, &starts, &signs, &out))
        return NULL;
    Py_ssize_t runs = starts.len / (Py_ssize_t)sizeof(uint64_t);
    int fits = (item_size == 2 || item_size == 4 || item_size == 8) && runs > 0 &&
               values.len % (runs * item_size) == 0 &&
               signs.len == PATTERNS * BUCKETS * sizeof(float) &&
               out.len == (SKETCH + BUCKETS) * sizeof(double);
    if (fits) {
        Py_ssize_t run_length = values.len / (runs * item_size);
        Part part = {values.buf, item_size, runs, run_length, starts.buf, signs.buf};
        Py_BEGIN_ALLOW_THREADS
        scan_part(&part, out.buf);
        Py_END_ALLOW_THREADS
    } else {
        PyErr_SetString(PyExc_ValueError, "the arrays' sizes do not fit together");
    }
    PyBuffer_Release(&values);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&signs);
    PyBuffer_Release(&out);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {{"scan", scan, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef module = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_checksum", .m_methods = methods};

PyMODINIT_FUNC PyInit__checksum(void) { return PyModuleDef_Init(&module); }
