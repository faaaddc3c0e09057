/* One pass over two arrays, without the GIL. `twin.py` computes the same in NumPy. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <fenv.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include "kernel.h"

#define VARIANT(name) name##_portable
#define TARGET
#define VECTOR_BYTES 16
#include "kernel_loops.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VARIANT(name) name##_avx2
#define TARGET __attribute__((target("avx2,f16c")))
#define VECTOR_BYTES 32
#define MAX_INTS(a, b) _mm256_max_epi32((__m256i)(a), (__m256i)(b))
#define MIN_INTS(a, b) _mm256_min_epi32((__m256i)(a), (__m256i)(b))
#define MAX_DOUBLES(a, b) _mm256_max_pd((__m256d)(a), (__m256d)(b))
#define SIGN_BITS(longs) _mm256_movemask_pd((__m256d)(longs))
#define WIDEN_HALVES(halves) _mm256_cvtepu16_epi32((__m128i)(halves))
#define WIDEN_FLOAT16(halves) _mm256_cvtph_ps((__m128i)(halves))
#include "kernel_loops.h"

#define VARIANT(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl")))
#define VECTOR_BYTES 64
#define MAX_INTS(a, b) _mm512_max_epi32((__m512i)(a), (__m512i)(b))
#define MIN_INTS(a, b) _mm512_min_epi32((__m512i)(a), (__m512i)(b))
#define MAX_DOUBLES(a, b) _mm512_max_pd((__m512d)(a), (__m512d)(b))
#define SIGN_BITS(longs) _mm512_movepi64_mask((__m512i)(longs))
#define SCALE_AND_ADD(factor, a, b) (Floats)_mm512_fmadd_ps(_mm512_set1_ps(factor), a, b)
#define WIDEN_BFLOAT16(halves)                                                                   \
    _mm512_maskz_permutexvar_epi16(                                                              \
        0xaaaaaaaa, (__m512i)((Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16), \
        _mm512_castsi256_si512((__m256i)(halves)))
#define WIDEN_HALVES(halves) _mm512_cvtepu16_epi32((__m256i)(halves))
#define WIDEN_FLOAT16(halves) _mm512_cvtph_ps((__m256i)(halves))
#include "kernel_loops.h"
#endif

typedef void Loop(const Scan *, Totals *);

/* The variants that this CPU runs, slowest first. */
static struct {
    const char *name;
    Loop *loop;
} variants[3];
static int variant_count;

static void offer(const char *name, Loop *loop) {
    variants[variant_count].name = name;
    variants[variant_count++].loop = loop;
}

static void find_variants(void) {
    variant_count = 0;
    offer("portable", scan_portable);
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) offer("AVX2", scan_avx2);
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        offer("AVX-512", scan_avx512);
#endif
}

/* Reading a mapped page that its file has lost raises SIGBUS. While any thread scans, a handler
 * turns that into a jump out of the scan. The GIL protects `scanning`. */
static pthread_key_t escape_key;
static struct sigaction earlier_action;
static int scanning;

static void on_bus_error(int number) {
    sigjmp_buf *escape = pthread_getspecific(escape_key);
    if (escape) siglongjmp(*escape, 1);
    sigaction(number, &earlier_action, NULL);
    raise(number);
}

static void start_guard(void) {
    struct sigaction action = {.sa_handler = on_bus_error, .sa_flags = SA_NODEFER};
    sigemptyset(&action.sa_mask);
    if (!scanning++) sigaction(SIGBUS, &action, &earlier_action);
}

static void end_guard(void) {
    if (!--scanning) sigaction(SIGBUS, &earlier_action, NULL);
}

static bool run_guarded(Loop *loop, const Scan *scan, Totals *totals) {
    sigjmp_buf escape;
    fenv_t caller;
    volatile bool finished = false;
    fegetenv(&caller);
    fesetenv(FE_DFL_ENV); /* where subnormals are flushed to zero, unequal ones compare equal */
    if (!sigsetjmp(escape, 0)) {
        pthread_setspecific(escape_key, &escape);
        loop(scan, totals);
        finished = true;
    }
    pthread_setspecific(escape_key, NULL);
    fesetenv(&caller);
    return finished;
}

typedef struct {
    Py_buffer data, table;
    int kind;
    float values[256];
} Argument;

static bool describe(Argument *given, int64_t count, Array *array) {
    if (given->kind < 0 || given->kind >= KINDS) return false;
    if ((size_t)given->data.len / ITEM_BYTES[given->kind] != (size_t)count) return false;
    if (given->kind == TABLE) {
        if (given->table.len != sizeof given->values) return false;
        memcpy(given->values, given->table.buf, sizeof given->values);
    }
    *array = (Array){given->data.buf, (Kind)given->kind, given->values};
    return true;
}

static PyObject *element(Element found) {
    if (found.index < 0) Py_RETURN_NONE;
    return Py_BuildValue("Lddd", (long long)found.index, found.baseline, found.candidate,
                         found.score);
}

static Totals no_totals(void) {
    const Element none = {.index = -1};
    return (Totals){.first = none, .first_unmatched = none, .worst = none, .furthest = none};
}

static PyObject *run(Loop *loop, const Scan *scan) {
    Totals t = no_totals();
    bool finished;
    start_guard();
    Py_BEGIN_ALLOW_THREADS
    finished = run_guarded(loop, scan, &t);
    Py_END_ALLOW_THREADS
    end_guard();
    if (!finished) return PyErr_Format(PyExc_OSError, "a mapped page could not be read");
    Moments m = t.moments;
    return Py_BuildValue("(LLLL)(ddd)(ddddd)(dd)(NNNN)", (long long)t.differing,
                         (long long)t.outside, (long long)t.non_finite, (long long)t.unmatched,
                         t.gap_sum, t.gap_squares, t.max_rel, m.mean_b, m.mean_c, m.bb, m.cc, m.bc,
                         t.largest_b, t.largest_c, element(t.first), element(t.first_unmatched),
                         element(t.worst), element(t.furthest));
}

static PyObject *scan(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Argument b, c;
    Scan request;
    long long count;
    int variant, equal_nan;
    if (!PyArg_ParseTuple(arguments, "iLy*iy*y*iy*ddp", &variant, &count, &b.data, &b.kind,
                          &b.table, &c.data, &c.kind, &c.table, &request.atol, &request.rtol,
                          &equal_nan))
        return NULL;
    request.count = count;
    request.equal_nan = equal_nan;
    bool valid = variant >= 0 && variant < variant_count &&
                 describe(&b, count, &request.baseline) && describe(&c, count, &request.candidate);
    PyObject *result =
        valid ? run(variants[variant].loop, &request)
              : PyErr_Format(PyExc_ValueError, "the arrays do not fit their description");
    Py_buffer *held[] = {&b.data, &b.table, &c.data, &c.table};
    for (int i = 0; i < 4; i++) PyBuffer_Release(held[i]);
    return result;
}

enum { FIGURES = 12, ROW = FIGURES + 4 * 4 };

/* What `run` returns, but for the largest values. An element that was not found has index -1. */
static void write_row(const Totals *t, char *out) {
    Moments m = t->moments;
    double row[ROW] = {(double)t->differing, (double)t->outside, (double)t->non_finite,
                       (double)t->unmatched, t->gap_sum, t->gap_squares, t->max_rel,
                       m.mean_b, m.mean_c, m.bb, m.cc, m.bc};
    const Element found[] = {t->first, t->first_unmatched, t->worst, t->furthest};
    for (int i = 0; i < 4; i++) {
        double *at = row + FIGURES + 4 * i;
        at[0] = (double)found[i].index, at[1] = found[i].baseline;
        at[2] = found[i].candidate, at[3] = found[i].score;
    }
    memcpy(out, row, sizeof row);
}

static bool scan_each(Loop *loop, const Scan *scan, const int files[2], const Py_buffer *scratch[2],
                      const char *offsets, Py_ssize_t pairs, char *rows) {
    for (Py_ssize_t pair = 0; pair < pairs; pair++) {
        int64_t at[2];
        memcpy(at, offsets + (size_t)pair * sizeof at, sizeof at);
        for (int side = 0; side < 2; side++) {
            Py_ssize_t length = scratch[side]->len;
            if (pread(files[side], scratch[side]->buf, (size_t)length, at[side]) != length)
                return false;
        }
        Totals totals = no_totals();
        loop(scan, &totals);
        write_row(&totals, rows + (size_t)pair * ROW * sizeof(double));
    }
    return true;
}

static PyObject *scan_files(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Argument b, c;
    Scan request;
    Py_buffer offsets;
    long long count;
    int variant, equal_nan, files[2];
    if (!PyArg_ParseTuple(arguments, "iLw*iy*w*iy*ddpiiy*", &variant, &count, &b.data, &b.kind,
                          &b.table, &c.data, &c.kind, &c.table, &request.atol, &request.rtol,
                          &equal_nan, &files[0], &files[1], &offsets))
        return NULL;
    request.count = count;
    request.equal_nan = equal_nan;
    Py_ssize_t pairs = offsets.len / (Py_ssize_t)(2 * sizeof(int64_t));
    bool valid = variant >= 0 && variant < variant_count &&
                 describe(&b, count, &request.baseline) && describe(&c, count, &request.candidate);
    PyObject *rows =
        valid ? PyBytes_FromStringAndSize(NULL, pairs * ROW * (Py_ssize_t)sizeof(double))
              : PyErr_Format(PyExc_ValueError, "the arrays do not fit their description");
    if (rows) {
        const Py_buffer *scratch[] = {&b.data, &c.data};
        char *out = PyBytes_AsString(rows);
        bool whole;
        fenv_t caller;
        Py_BEGIN_ALLOW_THREADS
        fegetenv(&caller);
        fesetenv(FE_DFL_ENV);
        whole = scan_each(variants[variant].loop, &request, files, scratch, offsets.buf, pairs, out);
        fesetenv(&caller);
        Py_END_ALLOW_THREADS
        if (!whole) {
            Py_CLEAR(rows);
            PyErr_SetString(PyExc_OSError, "a range could not be read whole");
        }
    }
    Py_buffer *held[] = {&b.data, &b.table, &c.data, &c.table, &offsets};
    for (int i = 0; i < 5; i++) PyBuffer_Release(held[i]);
    return rows;
}

static PyObject *list_variants(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *names = PyTuple_New(variant_count);
    for (int i = 0; names && i < variant_count; i++) {
        PyObject *name = PyUnicode_FromString(variants[i].name);
        if (!name || PyTuple_SetItem(names, i, name)) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"scan", scan, METH_VARARGS, "Measure two arrays. Raises OSError if a mapped page is lost."},
    {"scan_files", scan_files, METH_VARARGS,
     "Read each pair of offsets into the two arrays, and measure them: a row of float64 for each."},
    {"variants", list_variants, METH_NOARGS,
     "The instruction sets that this CPU runs, slowest first."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    if (pthread_key_create(&escape_key, NULL)) return PyErr_NoMemory();
    find_variants();
    return PyModule_Create(&definition);
}
