/* Prints rows of numbers, each as Python's `repr` would. Include this after Python.h. */

#define LONGEST_NUMBER 25 /* with its delimiter: -1.2345678901234567e-308, */

/* Writes the digits so that they end at `end`, and returns where they start. */
static char *digits_before(char *end, uint64_t number) {
    for (; number >= 100; number /= 100) {
        unsigned pair = (unsigned)(number % 100);
        *--end = (char)('0' + pair % 10), *--end = (char)('0' + pair / 10);
    }
    if (number >= 10) *--end = (char)('0' + number % 10), number /= 10;
    *--end = (char)('0' + number);
    return end;
}

static char *append(char *out, const char *start, const char *end) {
    memcpy(out, start, (size_t)(end - start));
    return out + (end - start);
}

#ifdef __SIZEOF_INT128__
static unsigned __int128 powers_of_five[32];

/* Finds the fewest digits that read back as a double from 2^-46 to 2^50, where 128 bits hold
 * every product exactly. The double is near `digits / 10^places`. Returns 0 outside that range.
 */
static int shortest(uint64_t bits, uint64_t *digits, int *places) {
    int power = (int)(bits >> 52 & 0x7FF) - 1023;
    if (power < -46 || power >= 50) return 0;
    if (!powers_of_five[0])
        for (int i = 0; i < 32; i++) powers_of_five[i] = i ? 5 * powers_of_five[i - 1] : 1;

    /* Scale the double to 17 or 18 digits, with the midpoints to its neighbours. Those are never
     * whole numbers here, so it does not matter to which side they belong. */
    uint64_t fraction = bits & (((uint64_t)1 << 52) - 1), unit = 1;
    int scale = 36 - ((power * 78913 + (20 << 18)) >> 18); /* 78913 / 2^18 is near log10(2) */
    int shift = 54 - power - scale;
    unsigned __int128 five = powers_of_five[scale], exact = (fraction | (uint64_t)1 << 52) * 4 * five;
    uint64_t low = (uint64_t)((exact - (fraction ? 2 : 1) * five) >> shift) + 1;
    uint64_t high = (uint64_t)((exact + 2 * five) >> shift), near = (uint64_t)(exact >> shift);
    for (; high / 10 >= (low + 9) / 10; scale--)
        high /= 10, low = (low + 9) / 10, near /= 10, unit *= 10;

    unsigned __int128 rest = exact - ((unsigned __int128)(near * unit) << shift);
    unsigned __int128 half = (unsigned __int128)unit << (shift - 1);
    near += rest > half || (rest == half && near % 2);
    *digits = near < low ? low : near > high ? high : near, *places = scale;
    return 1;
}
#else
#define shortest(bits, digits, places) 0
#endif

/* Returns where the text ends, or NULL with an exception set. */
static char *print_double(char *out, uint64_t bits) {
    char room[24], *end = room + sizeof room;
    uint64_t digits = 0;
    int places = 0;
    if (bits << 1 && !shortest(bits, &digits, &places)) {
        double value;
        memcpy(&value, &bits, 8);
        char *text = PyOS_double_to_string(value, 'r', 0, Py_DTSF_ADD_DOT_0, NULL);
        out = text ? append(out, text, text + strlen(text)) : NULL;
        return PyMem_Free(text), out;
    }
    if (bits >> 63) *out++ = '-';
    char *start = digits_before(end, digits);
    int count = (int)(end - start), point = count - places; /* the digits before the point */
    if (point < -3) {
        *out++ = *start++;
        if (start < end) *out++ = '.', out = append(out, start, end);
        *out++ = 'e', *out++ = '-';
        *out++ = (char)('0' + (1 - point) / 10), *out++ = (char)('0' + (1 - point) % 10);
    } else if (point <= 0) {
        out = append(append(out, "0.000", "0.000" + 2 - point), start, end);
    } else if (point < count) {
        out = append(out, start, start + point), *out++ = '.', out = append(out, start + point, end);
    } else {
        for (out = append(out, start, end); count < point; count++) *out++ = '0';
        *out++ = '.', *out++ = '0';
    }
    return out;
}

/* `kind` is numpy's letter for values of 8 bytes. The first is in `column` of its row. */
static PyObject *print_rows(PyObject *module, PyObject *args) {
    Py_buffer values;
    Py_ssize_t column, width;
    int kind, delimiter;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*CCnn", &values, &kind, &delimiter, &column, &width)) return NULL;

    char *text = PyMem_Malloc((size_t)values.len / 8 * LONGEST_NUMBER + 1), *out = text, room[24];
    for (Py_ssize_t i = 0; out && i < values.len / 8; i++) {
        uint64_t bits;
        memcpy(&bits, (char *)values.buf + 8 * i, 8);
        if (kind == 'f') {
            if (!(out = print_double(out, bits))) break;
        } else {
            if (kind == 'i' && bits >> 63) *out++ = '-', bits = 0 - bits;
            out = append(out, digits_before(room + sizeof room, bits), room + sizeof room);
        }
        column = column + 1 < width ? column + 1 : 0;
        *out++ = column ? (char)delimiter : '\n';
    }
    PyObject *result = out ? PyUnicode_FromStringAndSize(text, out - text) : PyErr_NoMemory();
    PyMem_Free(text);
    PyBuffer_Release(&values);
    return result;
}
