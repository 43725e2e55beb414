/* Loops over integers in which each step depends on the last. Include this after Python.h. */

/* Decodes protobuf's varints to uint64. Gives their number, or -1 if one is over 10 bytes long,
 * is unfinished, or has no room. */
static PyObject *varints(PyObject *module, PyObject *args) {
    Py_buffer source, target;
    Py_ssize_t count = 0;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*w*", &source, &target)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (const uint8_t *at = source.buf, *end = at + source.len; at < end; count++) {
        uint64_t value = 0;
        int shift = 0, is_whole = 0;
        if (end - at >= 3 && (at[0] & at[1] & at[2]) < 128) { /* short, and so with no branches */
            uint32_t second = at[0] >> 7, third = second & at[1] >> 7;
            value = (at[0] & 127u) | (at[1] & 127u) * second << 7 | at[2] * third << 14;
            at += 1 + second + third, is_whole = 1;
        }
        for (; !is_whole && at < end && shift < 70; shift += 7, is_whole = *at++ < 128)
            value |= (uint64_t)(*at & 127) << shift;
        if (!is_whole || count >= target.len / 8) {
            count = -1;
            break;
        }
        memcpy((char *)target.buf + 8 * count, &value, 8);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&source), PyBuffer_Release(&target);
    return PyLong_FromSsize_t(count);
}

/* The step of a counting sort: replaces each int64 key by `next[key]`, and advances that. */
static PyObject *take_places(PyObject *module, PyObject *args) {
    Py_buffer keys, next;
    (void)module;
    if (!PyArg_ParseTuple(args, "w*w*", &keys, &next)) return NULL;
    int fits = ((uintptr_t)keys.buf | (uintptr_t)next.buf) % 8 == 0;
    Py_BEGIN_ALLOW_THREADS
    for (uint64_t *key = keys.buf, *end = key + keys.len / 8; fits && key < end; key++)
        if ((fits = *key < (uint64_t)next.len / 8)) *key = ((uint64_t *)next.buf)[*key]++;
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&keys), PyBuffer_Release(&next);
    return fits ? Py_BuildValue("") : PyErr_Format(PyExc_ValueError, "a key has no place");
}
