/* A tensor's checksum, sketch and statistics in one pass. `survey.scan` computes the same. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { BUCKETS = 256, PATTERNS = 64 };
enum { SUM, SQUARES, MIN, MAX, ZEROS, INFINITIES, LOWEST_BIT, CHECKSUM, SKETCH };

#define INLINE static inline __attribute__((always_inline))
#define GOLDEN_RATIO 0x9E3779B97F4A7C15u
#define LEADING_BIT (UINT64_C(1) << 52)
#define EXPONENT (UINT64_C(0x7FF) << 52)
#define QUIET_NAN (UINT64_C(0xFFF) << 51)

/* Floating-point totals are kept for each place in a block, so that their loops vectorise. */
typedef struct {
    _Alignas(64) double sum[BUCKETS];
    double squares[BUCKETS], min[BUCKETS], max[BUCKETS];
    double sketch[2 * BUCKETS]; /* a turned block runs over the end, and is folded back last */
    uint64_t zeros, infinities, bits, checksum;
} Totals;

typedef struct {
    const char *values;
    Py_ssize_t item_size, runs, run_length;
    const uint64_t *starts;
    const float *signs;
} Part;

INLINE uint64_t scramble(uint64_t word) {
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9u;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EBu;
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
    totals->bits |= any_bits;
    totals->checksum += checksum;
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

INLINE void add_part(const Part *part, Totals *totals) {
    _Alignas(64) double block[BUCKETS];
    const char *values = part->values;
    for (Py_ssize_t run = 0; run < part->runs; run++) {
        uint64_t index = part->starts[run];
        for (Py_ssize_t left = part->run_length; left > 0;) {
            int count = (int)Py_MIN(left, (Py_ssize_t)(BUCKETS - index % BUCKETS));
            widen(values, part->item_size, count, block);
            add_bits(totals, block, count, index);
            add_values(totals, block, count);
            add_to_sketch(totals->sketch, block, count, index, part->signs);
            values += count * part->item_size;
            index += count;
            left -= count;
        }
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void add_part_avx2(const Part *part, Totals *totals) {
    add_part(part, totals);
}

__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl"))) static void
add_part_avx512(const Part *part, Totals *totals) {
    add_part(part, totals);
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
        add_part(part, totals);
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
    uint64_t significands = totals.bits | LEADING_BIT;
    out[SUM] = sum;
    out[SQUARES] = squares;
    out[MIN] = isnan(squares) ? NAN : min;
    out[MAX] = isnan(squares) ? NAN : max;
    out[ZEROS] = (double)totals.zeros;
    out[INFINITIES] = (double)totals.infinities;
    out[LOWEST_BIT] = (double)(significands & -significands);
    memcpy(&out[CHECKSUM], &totals.checksum, sizeof(double));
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
