/* Parses rows of plainly spelled decimal numbers. Include this after Python.h.
 *
 * An integer below 2^53 and a power of ten up to 10^22 are both exact doubles, so their product or
 * quotient is rounded once, and rightly. Other numbers go to Python's own parser, which is why the
 * GIL is kept.
 */
#include <float.h>

static const double POWERS_OF_TEN[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                       1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                       1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

static inline int is_digit(char c) { return (unsigned char)(c - '0') < 10; }

/* The text must end in NUL. Returns where the number ends, or NULL if there is none. */
static const char *parse_number(const char *start, double *value) {
    const char *at = start + (*start == '-' || *start == '+');
    uint64_t whole = 0;
    Py_ssize_t digits = 0, power = 0, stated = 0;
    for (; is_digit(*at); at++, digits++) whole = whole * 10 + (uint64_t)(*at - '0');
    if (*at == '.')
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
    if (FLT_EVAL_METHOD == 0 && digits < 20 && whole >> 53 == 0 && -22 <= power && power <= 22) {
        double size = (double)(int64_t)whole;
        size = power < 0 ? size / POWERS_OF_TEN[-power] : size * POWERS_OF_TEN[power];
        *value = *start == '-' ? -size : size;
        return at;
    }
    char *end;
    *value = PyOS_string_to_double(start, &end, NULL);
    if (*value == -1.0 && PyErr_Occurred()) return PyErr_Clear(), NULL;
    return end == at ? at : NULL;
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
        if (count >= target.len / 8 || !(at = parse_number(at, &value))) break;
        memcpy((char *)target.buf + 8 * count, &value, 8);
        column = column + 1 < width ? column + 1 : 0;
        if (column ? *at != delimiter : *at != '\n' && at != end) at = NULL;
        if (!at || (column && at == end)) break;
        at += at < end;
    }
    PyBuffer_Release(&target);
    return PyLong_FromSsize_t(at == end && width > 0 && count % width == 0 ? count / width : -1);
}
