/* Takes the wanted cells out of many rows, and passes over other numbers without converting them.
   A row that is in any way unusual is declined, and left to the general readers. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { LONGEST_INTEGER = 300 }; /* digits: beyond the floats, it would not be a number */
enum { CELLS_AT_ONCE = 2048 };

/* Python ends its strings with a NUL, at which every scan here stops. */
typedef const char *Text;

static inline int is_digit(char c) { return (unsigned char)(c - '0') < 10; }

static inline Text past_digits(Text at, Text end) {
#if PY_LITTLE_ENDIAN
    for (uint64_t word; end - at >= 8; at += 8) {
        memcpy(&word, at, 8);
        word ^= UINT64_C(0x3030303030303030);
        word = (word | (word + UINT64_C(0x0606060606060606))) & UINT64_C(0xF0F0F0F0F0F0F0F0);
        if (word) return at + __builtin_ctzll(word) / 8;
    }
#endif
    while (is_digit(*at)) at++;
    return at;
}

static inline Text past(Text at, Text end, Text word, Py_ssize_t size) {
    return end - at >= size && !memcmp(at, word, size) ? at + size : NULL;
}
#define PAST(word) past(at, end, word, sizeof word - 1)

/* A finite number as JSON spells it, or NULL. */
static inline Text past_number(Text at, Text end) {
#ifdef __SSE2__
    if (end - at >= 32) { /* the usual `0.123…` in one look, with no branch on its length */
        const __m128i shift = _mm_set1_epi8(127 - '9'), lowest = _mm_set1_epi8(127 - 9);
        uint32_t others = 0, sign = *at == '-';
        for (int half = 0; half < 2; half++) {
            __m128i bytes = _mm_add_epi8(_mm_loadu_si128((const __m128i *)at + half), shift);
            others |= (uint32_t)_mm_movemask_epi8(_mm_cmplt_epi8(bytes, lowest)) << 16 * half;
        }
        uint32_t later = others & ~7u;
        if (later && at[sign + 1] == '.' && (others >> sign & 7) == 2) {
            Text next = at + __builtin_ctz(later);
            if ((*next | 0x20) != 'e') return next;
        }
    }
#endif
    at += *at == '-';
    Text next = is_digit(*at) && at[1] == '.' ? at + 1 : past_digits(at, end);
    if (next == at || next - at > LONGEST_INTEGER || (next - at > 1 && *at == '0')) return NULL;
    if (*next == '.') {
        at = next + 1;
        if ((next = past_digits(at, end)) == at) return NULL;
    }
    if ((*next | 0x20) == 'e') {
        at = next + 1 + (next[1] == '-' || next[1] == '+');
        if ((next = past_digits(at, end)) == at) return NULL;
    }
    return next;
}

static inline Text past_json_number(Text at, Text end) {
    Text next = past_number(at, end);
    if (next || (next = PAST("NaN")) || (next = PAST("Infinity"))) return next;
    return PAST("-Infinity");
}

static Text past_json_scalar(Text at, Text end) {
    if (*at == '"') {
        for (at++; *at != '"'; at++)
            if (*at < ' ' || *at > '~' || *at == '\\') return NULL;
        return at + 1;
    }
    Text next = past_json_number(at, end);
    if (next || (next = PAST("null")) || (next = PAST("true"))) return next;
    return PAST("false");
}

static inline Text past_csv_number(Text at, Text end) {
    Text next = past_number(at, end);
    if (next || (next = PAST("nan")) || (next = PAST("inf"))) return next;
    return (next = PAST("-inf")) ? next : past_json_number(at, end);
}

static int append(PyObject *list, PyObject *item) {
    int failed = !item || PyList_Append(list, item);
    Py_XDECREF(item);
    return failed;
}

static PyObject *declined(PyObject *cells) {
    Py_DECREF(cells);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *of_json(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *line, *joints, *cells;
    Text kept;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "SO!y#", &line, &PyTuple_Type, &joints, &kept, &width)) return NULL;
    if (PyTuple_GET_SIZE(joints) != width + 1)
        return PyErr_Format(PyExc_ValueError, "every cell lies between two joints");
    if (!(cells = PyList_New(0))) return NULL;
    Text at = PyBytes_AS_STRING(line), end = at + PyBytes_GET_SIZE(line);
    for (Py_ssize_t index = 0;; index++) {
        PyObject *joint = PyTuple_GET_ITEM(joints, index);
        if (!PyBytes_Check(joint)) return declined(cells);
        Text cell = past(at, end, PyBytes_AS_STRING(joint), PyBytes_GET_SIZE(joint));
        if (!cell) return declined(cells);
        if (index == width) return cell == end ? cells : declined(cells);
        at = kept[index] ? past_json_scalar(cell, end) : past_json_number(cell, end);
        if (!at || (kept[index] && append(cells, PyBytes_FromStringAndSize(cell, at - cell))))
            return declined(cells);
    }
}

typedef struct {
    Text start, end;
} Span;

/* The end of a plain row that holds a number, or NULL. It sets `passed` and fills `cells`. */
static Text past_csv_row(Text at, Text end, char delimiter, Text kept, Py_ssize_t width,
                         char *restrict passed, Span *restrict cells) {
    int numbers = 0;
    for (Py_ssize_t index = 0; index < width; index++) {
        while (*at == ' ') at++;
        Text cell = at;
        char closer = index + 1 < width ? delimiter : '\n';
        if (kept[index]) {
            if (!index && *at == '#') return NULL;
            while (*at >= ' ' && *at != closer && *at != '"' && *at != ',') at++;
            *cells++ = (Span){cell, at};
            numbers |= past_csv_number(cell, end) == at;
        } else if (*at != closer && !(at = past_csv_number(at, end))) {
            return NULL;
        }
        numbers |= passed[index] = !kept[index] && at > cell;
        if (at == end || *at++ != closer) return NULL;
    }
    return numbers ? at : NULL;
}

static PyObject *of_csv(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *text, *cells, *found = NULL;
    Text kept, begin;
    Py_ssize_t start, width, size, taken = 0, rows = 0;
    int delimiter;
    if (!PyArg_ParseTuple(args, "UnCy#", &text, &start, &delimiter, &kept, &width)) return NULL;
    if (!PyUnicode_IS_ASCII(text)) Py_RETURN_NONE;
    if (!(begin = PyUnicode_AsUTF8AndSize(text, &size))) return NULL;
    if (start < 0 || start > size || !width) Py_RETURN_NONE;
    for (Py_ssize_t index = 0; index < width; index++) taken += kept[index] != 0;
    Py_ssize_t most = taken ? CELLS_AT_ONCE / taken + 1 : 1;
    Span *spans = PyMem_Malloc(most * taken * sizeof *spans + 2 * width);
    if (!spans) return PyErr_NoMemory();
    char *first = (char *)(spans + most * taken), *passed = first + width;
    Text at = begin + start, end = begin + size, last = at, next;
    while (rows < most && (next = past_csv_row(at, end, (char)delimiter, kept, width,
                                               rows ? passed : first, spans + rows * taken))) {
        if (rows && memcmp(first, passed, width)) break;
        last = at, at = next, rows++;
    }
    if (!rows) {
        found = Py_NewRef(Py_None);
    } else if ((cells = PyList_New(0))) {
        for (Span *cell = spans; cell < spans + rows * taken; cell++)
            if (append(cells, PyUnicode_FromStringAndSize(cell->start, cell->end - cell->start)))
                break;
        if (!PyErr_Occurred())
            found = Py_BuildValue("nns#y#O", rows, (Py_ssize_t)(at - begin) - start, last,
                                  (Py_ssize_t)(at - last), first, width, cells);
        Py_DECREF(cells);
    }
    PyMem_Free(spans);
    return found;
}

static PyObject *column(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *rows, *name, *cells, *packed;
    if (!PyArg_ParseTuple(args, "O!U", &PyList_Type, &rows, &name)) return NULL;
    if (!(cells = PyList_New(0))) return NULL;
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(rows); index++)
        if (append(cells, PyObject_GetAttr(PyList_GET_ITEM(rows, index), name)))
            return declined(cells);
    Py_ssize_t size = PyList_GET_SIZE(cells), index = 0;
    if (!(packed = PyBytes_FromStringAndSize(NULL, size * sizeof(double)))) return declined(cells);
    for (; index < size; index++) {
        PyObject *cell = PyList_GET_ITEM(cells, index);
        double value;
        if (PyFloat_CheckExact(cell)) {
            value = PyFloat_AS_DOUBLE(cell);
        } else if (!PyLong_CheckExact(cell) ||
                   ((value = PyLong_AsDouble(cell)) == -1 && PyErr_Occurred())) {
            PyErr_Clear(); /* an integer beyond the floats */
            break;
        }
        memcpy(PyBytes_AS_STRING(packed) + index * sizeof value, &value, sizeof value);
    }
    Py_DECREF(index < size ? packed : cells);
    return index < size ? cells : packed;
}

static PyMethodDef methods[] = {
    {"of_json", of_json, METH_VARARGS, NULL},
    {"of_csv", of_csv, METH_VARARGS, NULL},
    {"column", column, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_cells", .m_methods = methods};

PyMODINIT_FUNC PyInit__cells(void) { return PyModuleDef_Init(&definition); }
