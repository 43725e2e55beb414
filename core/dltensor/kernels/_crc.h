/* Zip's CRC-32 by carry-less multiplication, several times as fast as zlib's tables.
 *
 * Multiplying a 128-bit stretch by x^n modulo the polynomial moves it n bits further on without
 * changing the CRC, so the data is folded onto its last 16 bytes, which are then divided bitwise.
 * Include this after Python.h.
 */
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define CLMUL __attribute__((target("pclmul")))
enum { CRC_LANES = 4, CRC_STEP = 16 * CRC_LANES };

static uint32_t crc_bitwise(uint32_t state, const unsigned char *at, size_t nbytes) {
    while (nbytes--) {
        state ^= *at++;
        for (int bit = 0; bit < 8; bit++) state = state >> 1 ^ (0xEDB88320u & -(state & 1));
    }
    return state;
}

CLMUL static inline __m128i crc_folded(__m128i lane, __m128i powers, __m128i onto) {
    __m128i early = _mm_clmulepi64_si128(lane, powers, 0x00);
    return _mm_xor_si128(_mm_xor_si128(early, onto), _mm_clmulepi64_si128(lane, powers, 0x11));
}

/* Needs at least CRC_STEP bytes. */
CLMUL static uint32_t crc_by_folding(const unsigned char *at, size_t nbytes, uint32_t before) {
    /* x^(n - 32) and x^(n + 32), reflected, for a move of n bits. */
    const __m128i by_512 = _mm_set_epi64x(0x1C6E41596, 0x154442BD4);
    const __m128i by_128 = _mm_set_epi64x(0x0CCAA009E, 0x1751997D0);
    const __m128i *next = (const __m128i *)at;
    __m128i lanes[CRC_LANES];
    for (int i = 0; i < CRC_LANES; i++) lanes[i] = _mm_loadu_si128(next++);
    lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128((int)~before));
    for (nbytes -= CRC_STEP; nbytes >= CRC_STEP; nbytes -= CRC_STEP)
        for (int i = 0; i < CRC_LANES; i++)
            lanes[i] = crc_folded(lanes[i], by_512, _mm_loadu_si128(next++));

    __m128i last = lanes[0];
    for (int i = 1; i < CRC_LANES; i++) last = crc_folded(last, by_128, lanes[i]);
    for (; nbytes >= 16; nbytes -= 16) last = crc_folded(last, by_128, _mm_loadu_si128(next++));
    uint32_t state = crc_bitwise(0, (const unsigned char *)&last, 16);
    return ~crc_bitwise(state, (const unsigned char *)next, nbytes);
}
#endif

/* Gives None where zlib has to do it: on other processors, and for a few bytes. */
static PyObject *folded_crc32(PyObject *module, PyObject *args) {
    Py_buffer data;
    unsigned int crc;
    int done = 0;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*I", &data, &crc)) return NULL;
#ifdef CLMUL
    if ((done = data.len >= CRC_STEP && __builtin_cpu_supports("pclmul"))) {
        Py_BEGIN_ALLOW_THREADS
        crc = crc_by_folding(data.buf, (size_t)data.len, crc);
        Py_END_ALLOW_THREADS
    }
#endif
    PyBuffer_Release(&data);
    return done ? PyLong_FromUnsignedLong(crc) : Py_BuildValue("");
}
