/* The Python face of the optional kernels: stable ABI, plain buffers, the GIL released. */
#include <Python.h>

#include "_loops.h"
#include "_indexes.h"
#include "_printing.h"
#include "_text.h"

/* Both sides of this many values stay in the first cache while their error is measured. */
#define MEASURED_RUN ((size_t)1 << 12)

static int has_simd;

/* What a cast has counted and measured so far. */
typedef struct {
    const Cast *cast;
    int is_simd, measure;
    Tally tally;
    Squares squares;
} Casting;

static Casting start_cast(const Cast *found, int use_simd, int measure) {
    int can_measure = found && found->portable_error;
    return (Casting){found, use_simd && has_simd, measure && can_measure, {0, 0}, {0, 0}};
}

static void cast_run(Casting *c, const char *from, char *to, size_t count) {
    uint64_t overflow = c->tally.overflow;
    (c->is_simd ? c->cast->simd : c->cast->portable)(from, to, count, &c->tally);
    if (!c->measure) return;
    int is_quick = c->is_simd && c->tally.overflow == overflow;
    Squares more = (is_quick ? c->cast->simd_error : c->cast->portable_error)(from, to, count);
    c->squares.error += more.error, c->squares.values += more.values;
}

static PyObject *counts_of(const Casting *c) {
    return Py_BuildValue("KKdd", (unsigned long long)c->tally.overflow,
                         (unsigned long long)c->tally.underflow, c->squares.error,
                         c->squares.values);
}

static PyObject *cast(PyObject *module, PyObject *args) {
    const char *source_name, *target_name;
    Py_buffer source, target;
    int use_simd, measure = 0;
    PyObject *result = NULL;
    (void)module;
    if (!PyArg_ParseTuple(args, "ssy*w*p|p", &source_name, &target_name, &source, &target,
                          &use_simd, &measure))
        return NULL;

    const Cast *found = find_cast(source_name, target_name);
    if (!found) {
        PyErr_Format(PyExc_ValueError, "no loop from %s to %s", source_name, target_name);
    } else if (source.len % found->source_width ||
               source.len / found->source_width * found->target_width != target.len) {
        PyErr_SetString(PyExc_ValueError, "the buffers hold different numbers of values");
    } else {
        Casting casting = start_cast(found, use_simd, measure);
        size_t count = (size_t)(source.len / found->source_width);
        size_t most = casting.measure ? MEASURED_RUN : MAX_RUN;
        Py_BEGIN_ALLOW_THREADS
        for (size_t done = 0; done < count; done += most)
            cast_run(&casting, (const char *)source.buf + done * found->source_width,
                     (char *)target.buf + done * found->target_width,
                     count - done < most ? count - done : most);
        Py_END_ALLOW_THREADS
        result = counts_of(&casting);
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return result;
}

/* The operands are those of AffineBlock in affine.py. An empty buffer stands for None. */
static PyObject *affine(PyObject *module, PyObject *args) {
    enum { CODES, LEVELS, ROWS, SCALE, ZERO, BIAS, GROUPS, OUT, BUFFERS };
    Py_buffer b[BUFFERS];
    Py_ssize_t lead, block, phase, width, columns;
    const char *target;
    int use_simd, measure;
    PyObject *result = NULL;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*y*y*w*nnnnnspp", b, b + 1, b + 2, b + 3, b + 4, b + 5,
                          b + 6, b + 7, &lead, &block, &phase, &width, &columns, &target,
                          &use_simd, &measure))
        return NULL;

    Casting casting = start_cast(find_cast("float32", target), use_simd, measure);
    Py_ssize_t size = casting.cast ? casting.cast->target_width : 4;
    Py_ssize_t rows = b[ROWS].len / 4, per_byte = b[LEVELS].len / 1024;
    int fits = (casting.cast || !strcmp(target, "float32")) && rows > 0 && columns > 0 &&
               per_byte > 0 && per_byte <= 8 && width > 0 && b[OUT].len / size / rows == width &&
               lead >= 0 && lead <= b[CODES].len / rows * per_byte - width && phase >= 0 &&
               phase < block && block < PY_SSIZE_T_MAX / 4 &&
               (!b[ZERO].len || b[ZERO].len == b[SCALE].len) &&
               (!b[BIAS].len || b[BIAS].len == b[SCALE].len);
    for (int i = LEVELS; i <= GROUPS; i++) fits &= !b[i].len || (uintptr_t)b[i].buf % 4 == 0;
    fits = fits && all_below(b[ROWS].buf, rows, b[SCALE].len / 4 / columns) &&
           (b[GROUPS].len ? b[GROUPS].len == 4 * width && all_below(b[GROUPS].buf, width, columns)
                          : (phase + width - 1) / block < columns);
    if (!fits) {
        PyErr_SetString(PyExc_ValueError, "the operands do not fit one another");
    } else {
        Affine a = {b[LEVELS].buf, per_byte, NULL, NULL, NULL, NULL, block, phase};
        float levels[AFFINE_RUN + 16];
        if (b[GROUPS].len) a.groups = b[GROUPS].buf;
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t row = 0; row < rows; row++) {
            const unsigned char *codes = (unsigned char *)b[CODES].buf + b[CODES].len / rows * row;
            Py_ssize_t at = ((const int32_t *)b[ROWS].buf)[row] * columns;
            a.scale = (const float *)b[SCALE].buf + at;
            if (b[ZERO].len) a.zero = (const float *)b[ZERO].buf + at;
            if (b[BIAS].len) a.bias = (const float *)b[BIAS].buf + at;
            for (Py_ssize_t done = 0; done < width; done += AFFINE_RUN) {
                size_t count = width - done < AFFINE_RUN ? width - done : AFFINE_RUN;
                size_t skip = (lead + done) % per_byte;
                char *to = (char *)b[OUT].buf + (row * width + done) * size;
                look_up(&a, codes + (lead + done) / per_byte,
                        (skip + count + per_byte - 1) / per_byte, levels);
                (casting.is_simd ? avx2_scale : portable_scale)(&a, done, count, levels + skip);
                if (casting.cast)
                    cast_run(&casting, (const char *)(levels + skip), to, count);
                else
                    memcpy(to, levels + skip, 4 * count);
            }
        }
        Py_END_ALLOW_THREADS
        result = counts_of(&casting);
    }
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(b + i);
    return result;
}

static PyObject *add_product(PyObject *module, PyObject *args) {
    Py_buffer left, right, out;
    Py_ssize_t rank;
    int use_simd;
    float *panel = NULL;
    PyObject *result = NULL;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*y*w*np", &left, &right, &out, &rank, &use_simd)) return NULL;

    Py_ssize_t rows = rank > 0 ? left.len / 4 / rank : 0, width = rank > 0 ? right.len / 4 / rank : 0;
    if (!rows || !width || out.len / 4 / rows != width ||
        ((uintptr_t)left.buf | (uintptr_t)right.buf | (uintptr_t)out.buf) % 4) {
        PyErr_SetString(PyExc_ValueError, "the matrices do not fit one another");
    } else if (!(panel = PyMem_Calloc((size_t)rank, PANEL * sizeof *panel))) {
        PyErr_NoMemory();
    } else {
        Py_BEGIN_ALLOW_THREADS
        (use_simd && has_simd ? avx2_add_product : portable_add_product)(
            left.buf, right.buf, out.buf, rows, rank, width, panel);
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("");
    }
    PyMem_Free(panel);
    PyBuffer_Release(&left);
    PyBuffer_Release(&right);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *convert_blocks(const BlockKernel *kernel, PyObject *args) {
    const char *name;
    Py_buffer source, target;
    int use_simd, done;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "sy*w*p", &name, &source, &target, &use_simd)) return NULL;

    while (kernel->name && strcmp(kernel->name, name)) kernel++;
    if (!kernel->name) {
        result = PyBool_FromLong(0);
    } else if (source.len % kernel->source_width || target.len % kernel->target_width ||
               source.len / kernel->source_width != target.len / kernel->target_width) {
        PyErr_SetString(PyExc_ValueError, "the buffers hold different numbers of blocks");
    } else {
        BlockLoop loop = use_simd && has_simd && kernel->simd ? kernel->simd : kernel->portable;
        Py_BEGIN_ALLOW_THREADS
        done = loop(source.buf, target.buf, (size_t)(source.len / kernel->source_width));
        Py_END_ALLOW_THREADS
        result = PyBool_FromLong(done);
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return result;
}

static PyObject *dequantize(PyObject *module, PyObject *args) {
    (void)module;
    return convert_blocks(DEQUANTIZERS, args);
}

static PyObject *quantize(PyObject *module, PyObject *args) {
    (void)module;
    return convert_blocks(QUANTIZERS, args);
}

static PyObject *sums(PyObject *module, PyObject *args) {
    const char *name;
    Py_buffer source;
    int use_simd;
    size_t at = 0, kinds = sizeof SUMMED / sizeof *SUMMED;
    PyObject *result = NULL;
    (void)module;
    if (!PyArg_ParseTuple(args, "sy*p", &name, &source, &use_simd)) return NULL;

    while (at < kinds && strcmp(SUMMED[at].name, name)) at++;
    if (at == kinds || source.len % SUMMED[at].width) {
        PyErr_Format(PyExc_ValueError, "cannot sum %zd bytes as %s", source.len, name);
    } else {
        size_t count = (size_t)(source.len / SUMMED[at].width);
        Sums s = {0, 0, 0, 0, 0, 0, INFINITY, -INFINITY};
        Py_BEGIN_ALLOW_THREADS
        s.pivot = SUMMED[at].pivot(source.buf, count);
        (use_simd && has_simd ? SUMMED[at].simd : SUMMED[at].portable)(source.buf, count, &s);
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("KKKddddd", (unsigned long long)s.nan, (unsigned long long)s.inf,
                               (unsigned long long)s.zeros, (double)s.low, (double)s.high, s.pivot,
                               s.sum, s.squares);
    }
    PyBuffer_Release(&source);
    return result;
}

/* Streaming stores skip reading each line first, which many C libraries' memset does not. */
static void clear_past_the_cache(char *at, size_t nbytes) {
#ifdef HAVE_AVX2_LOOPS
    size_t head = -(uintptr_t)at % 64;
    if (head <= nbytes) {
        memset(at, 0, head);
        for (at += head, nbytes -= head; nbytes >= 64; at += 64, nbytes -= 64)
            for (int i = 0; i < 4; i++) _mm_stream_si128((__m128i *)at + i, _mm_setzero_si128());
        _mm_sfence();
    }
#endif
    memset(at, 0, nbytes);
}

static PyObject *clear(PyObject *module, PyObject *args) {
    Py_buffer target;
    (void)module;
    if (!PyArg_ParseTuple(args, "w*", &target)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    clear_past_the_cache(target.buf, (size_t)target.len);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&target);
    return Py_BuildValue("");
}

static PyMethodDef METHODS[] = {
    {"cast", cast, METH_VARARGS, "Cast a buffer; return overflow, underflow and two Squares."},
    {"affine", affine, METH_VARARGS, "Decode an AffineBlock; return what `cast` does."},
    {"add_product", add_product, METH_VARARGS, "Add left @ right to out, all in float32."},
    {"dequantize", dequantize, METH_VARARGS, "Blocks to float32; false if the type has no loop."},
    {"quantize", quantize, METH_VARARGS, "float32 to blocks; false too if a block does not fit."},
    {"sums", sums, METH_VARARGS, "Return (nan, inf, zeros, low, high, pivot, sum, squares)."},
    {"parse_rows", parse_rows, METH_VARARGS, "Plain rows of numbers to float64; -1 if not plain."},
    {"parse_cells", parse_cells, METH_VARARGS, "Rows with other cells among the plain numbers."},
    {"print_rows", print_rows, METH_VARARGS, "Numbers of 8 bytes to rows of text."},
    {"varints", varints, METH_VARARGS, "Varints to uint64; return their number, or -1."},
    {"take_places", take_places, METH_VARARGS, "Turn keys into their places in a counting sort."},
    {"clear", clear, METH_VARARGS, "Zero a buffer that is too large to stay in cache."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT, "_native", NULL, -1, METHODS, NULL, NULL, NULL, NULL,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&MODULE);
    has_simd = *SIMD_NAME;
    if (module && PyModule_AddStringConstant(module, "SIMD", SIMD_NAME) < 0) Py_CLEAR(module);
    return module;
}
