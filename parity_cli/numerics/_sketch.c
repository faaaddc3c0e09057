/* The difference of two sketches, split along the first. `sketch._split` computes the same. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <string.h>

#if !PY_LITTLE_ENDIAN
#error "sketches are little-endian"
#endif

enum { BUCKETS = 256, LANES = 8 };

/* Squares in this range have lost nothing to overflow or underflow. */
#define LEAST_SQUARES 1e-200
#define MOST_SQUARES 1e200

/* Each lane has a sum of its own, so that the loop vectorises. */
static double dot(const double *first, const double *second) {
    double lanes[LANES] = {0}, sum = 0;
    for (int i = 0; i < BUCKETS; i += LANES)
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += first[i + lane] * second[i + lane];
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

static int copy_sketch(PyObject *sketch, void *to) {
    if (!PyBytes_Check(sketch) || PyBytes_GET_SIZE(sketch) != BUCKETS * sizeof(double)) {
        PyErr_SetString(PyExc_ValueError, "a sketch is the bytes of 256 float64");
        return 0;
    }
    memcpy(to, PyBytes_AS_STRING(sketch), BUCKETS * sizeof(double));
    return 1;
}

static PyObject *split(PyObject *Py_UNUSED(module), PyObject *arguments) {
    double baseline[BUCKETS], gap[BUCKETS], unit;
    if (!PyArg_ParseTuple(arguments, "O&O&d", copy_sketch, baseline, copy_sketch, gap, &unit))
        return NULL;
    double squares = dot(baseline, baseline), per_unit = 1 / unit;
    for (int i = 0; i < BUCKETS; i++) gap[i] = (gap[i] - baseline[i]) * per_unit;
    double multiple = dot(gap, baseline) / squares;
    for (int i = 0; i < BUCKETS; i++) gap[i] -= multiple * baseline[i];
    double rest = sqrt(dot(gap, gap));
    if (!(squares > LEAST_SQUARES && squares < MOST_SQUARES && isfinite(rest))) Py_RETURN_NONE;
    return Py_BuildValue("dd", multiple * unit, rest);
}

static PyMethodDef methods[] = {{"split", split, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef module = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_sketch", .m_methods = methods};

PyMODINIT_FUNC PyInit__sketch(void) { return PyModuleDef_Init(&module); }
