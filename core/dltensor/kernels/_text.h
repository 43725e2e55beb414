/* Parses plainly spelled decimal numbers in rows of text. Include this after Python.h.
 *
 * An integer below 2^53 and a power of ten up to 10^22 are both exact doubles, so their product or
 * quotient is rounded once, and rightly. Other numbers go to Python's own parser, which is why the
 * GIL is kept.
 */
#include <float.h>

static const double POWERS_OF_TEN[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                       1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                       1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

/* Any 19 digits are exact in x87's long double, and so the result is rounded once to its 64 bits.
 * Rounding that to a double can go wrong only where it lies just halfway between two.
 */
static inline int scale_widely(uint64_t whole, Py_ssize_t power, double *size) {
#if defined(__x86_64__) && !defined(_WIN32) && LDBL_MANT_DIG == 64
    long double wide = power < 0 ? (long double)whole / POWERS_OF_TEN[-power]
                                 : (long double)whole * POWERS_OF_TEN[power];
    uint64_t significand;
    memcpy(&significand, &wide, 8);
    *size = (double)wide;
    return (significand & 0x7FF) != 0x400;
#else
    (void)whole, (void)power, (void)size;
    return 0;
#endif
}

static inline int is_digit(char c) { return (unsigned char)(c - '0') < 10; }

static const char *parse_by_python(const char *start, const char *end, int mark, double *value) {
    char copy[128];
    if (end - start >= (Py_ssize_t)sizeof copy) return NULL;
    for (Py_ssize_t i = 0; i < end - start; i++) copy[i] = start[i] == mark ? '.' : start[i];
    copy[end - start] = 0;
    *value = PyOS_string_to_double(copy, NULL, NULL);
    if (*value == -1.0 && PyErr_Occurred()) return PyErr_Clear(), NULL;
    return end;
}

/* The text must end in NUL. Returns where the number ends, or NULL if there is none.
 * With a decimal `mark` of -1, no number has one.
 */
static inline const char *parse_number(const char *start, int mark, double *value) {
    const char *at = start + (*start == '-' || *start == '+');
    uint64_t whole = 0;
    Py_ssize_t digits = 0, power = 0, stated = 0;
    for (; is_digit(*at); at++, digits++) whole = whole * 10 + (uint64_t)(*at - '0');
    if ((unsigned char)*at == mark)
        for (at++; is_digit(*at); at++, digits++, power--) whole = whole * 10 + (uint64_t)(*at - '0');
    if (!digits) return NULL;
    if (*at == 'e' || *at == 'E') {
        int is_negative = *++at == '-';
        at += is_negative || *at == '+';
        if (!is_digit(*at)) return NULL;
        for (; is_digit(*at); at++)
            if (stated < 100000) stated = stated * 10 + (*at - '0');
        power += is_negative ? -stated : stated;
    }
    if (FLT_EVAL_METHOD == 0 && digits < 20 && -22 <= power && power <= 22) {
        double size = (double)(int64_t)whole;
        size = power < 0 ? size / POWERS_OF_TEN[-power] : size * POWERS_OF_TEN[power];
        if (whole >> 53 == 0 || scale_widely(whole, power, &size)) {
            *value = *start == '-' ? -size : size;
            return at;
        }
    }
    return parse_by_python(start, at, mark, value);
}

/* Gives the number of rows, or -1 unless the text is nothing but full rows that fit the target. */
static PyObject *parse_rows(PyObject *module, PyObject *args) {
    const char *at, *end;
    Py_ssize_t length, width, count = 0;
    Py_buffer target;
    PyObject *text;
    int delimiter;
    (void)module;
    if (!PyArg_ParseTuple(args, "UCnw*", &text, &delimiter, &width, &target)) return NULL;
    if (!(at = PyUnicode_AsUTF8AndSize(text, &length))) return PyBuffer_Release(&target), NULL;

    end = at + length;
    for (Py_ssize_t column = 0; width > 0 && (at < end || column); count++) {
        double value;
        while (*at == ' ') at++;
        if (count >= target.len / 8 || !(at = parse_number(at, '.', &value))) break;
        memcpy((char *)target.buf + 8 * count, &value, 8);
        column = column + 1 < width ? column + 1 : 0;
        if (column ? *at != delimiter : *at != '\n' && at != end) at = NULL;
        if (!at || (column && at == end)) break;
        at += at < end;
    }
    PyBuffer_Release(&target);
    return PyLong_FromSsize_t(at == end && width > 0 && count % width == 0 ? count / width : -1);
}

enum { CELL_INTEGER, CELL_FRACTION, CELL_OTHER };
#define LONGEST_CELL 65536 /* within the limit of Python's csv module */

/* Copies a cell, without its quotes. Returns where it ends, or NULL for any unusual quoting. */
static const char *copy_cell(const char *at, int delimiter, char **out) {
    if (*at != '"') {
        for (; *at && *at != delimiter && *at != '\n'; *(*out)++ = *at++)
            if (*at == '"') return NULL;
        return at;
    }
    for (at++; *at && *at != '\n'; *(*out)++ = *at++)
        if (*at == '"' && (*++at != '"' || delimiter == ' ')) return at;
    return NULL;
}

/* Returns where a cell ends that is a plain number below 2^53, quoted or not. Otherwise NULL. */
static inline const char *parse_cell(const char *at, int delimiter, int mark, double *value,
                                     uint8_t *sort) {
    int is_quoted = *at == '"';
    at += is_quoted;
    while (*at == ' ' && delimiter != ' ') at++;
    const char *end = parse_number(at, is_quoted || mark != delimiter ? mark : -1, value);
    if (!end || !(-0x1p53 < *value && *value < 0x1p53)) return NULL;
    for (at += *at == '-' || *at == '+'; at < end && is_digit(*at);) at++;
    *sort = at < end ? CELL_FRACTION : CELL_INTEGER;
    if (is_quoted && *end++ != '"') return NULL;
    return !*end || *end == delimiter || *end == '\n' ? end : NULL;
}

/* For each cell, gives a value and a sort. The cells that are not plain numbers are copied to
 * `others`, each followed by NUL. Returns the numbers of rows and of bytes copied; the rows are -1
 * unless the text is nothing but full rows that fit the buffers.
 */
static PyObject *parse_cells(PyObject *module, PyObject *args) {
    Py_ssize_t length, width, count = 0, column = 0;
    Py_buffer values, sorts, others;
    PyObject *text;
    int delimiter, mark;
    (void)module;
    if (!PyArg_ParseTuple(args, "UCinw*w*w*", &text, &delimiter, &mark, &width, &values, &sorts,
                          &others))
        return NULL;

    const char *at = PyUnicode_AsUTF8AndSize(text, &length), *end = at ? at + length : NULL;
    char *out = others.buf;
    Py_ssize_t room = values.len / 8 < sorts.len ? values.len / 8 : sorts.len;
    int is_sound = at && width > 0 && others.len > length && delimiter > 0 && mark != 0;
    while (is_sound && (at < end || column) && (is_sound = count < room)) {
        double value;
        uint8_t sort;
        const char *next = parse_cell(at, delimiter, mark, &value, &sort);
        if (!next) {
            next = copy_cell(at, delimiter, &out);
            *out++ = 0, value = 0, sort = CELL_OTHER;
        }
        memcpy((char *)values.buf + 8 * count, &value, 8);
        ((uint8_t *)sorts.buf)[count++] = sort;
        column = column + 1 < width ? column + 1 : 0;
        is_sound = next && next - at <= LONGEST_CELL &&
                   (column ? *next == delimiter : *next == '\n' || next == end);
        if (is_sound) at = next + (next < end);
    }
    Py_ssize_t copied = out - (char *)others.buf;
    PyBuffer_Release(&values), PyBuffer_Release(&sorts), PyBuffer_Release(&others);
    return end ? Py_BuildValue("nn", is_sound ? count / width : -1, copied) : NULL;
}
