/* Measures what a narrowing cast cost: the sums of squares of the errors and of the values.
 *
 * A loop runs straight after the cast, on values that are still in cache. Places where either side
 * is not finite are left out. Needs _casts.h and _float8.h, for their decoders.
 */

typedef struct {
    double error, values;
} Squares;

typedef Squares (*ErrorLoop)(const char *source, const char *target, size_t count);

/* The sums are kept in lanes, since a compiler may not reorder one sum in order to vectorize it. */
#define LANES 16
#define SQUARES_IN(real, from, to)                                                                 \
    static Squares real##_##from##_##to(const char *source, const char *target, size_t count) {    \
        real errors[LANES] = {0}, values[LANES] = {0};                                             \
        Squares found = {0, 0};                                                                    \
        for (size_t i = 0; i < count; i += LANES) {                                                \
            size_t lanes = count - i < LANES ? count - i : LANES;                                  \
            for (size_t k = 0; k < lanes; k++) {                                                   \
                uint32_t old = load_##from(source, i + k), new = load_##to(target, i + k);         \
                int is_finite = (int32_t)(new & F32_ABS) < (int32_t)F32_INF;                       \
                real value = float_of(pick(is_finite, old, 0));                                    \
                real error = value - float_of(pick(is_finite, new, 0));                            \
                errors[k] += error * error, values[k] += value * value;                            \
            }                                                                                      \
        }                                                                                          \
        for (int k = 0; k < LANES; k++) found.error += errors[k], found.values += values[k];       \
        return found;                                                                              \
    }

/* Whether sums made in float32 hold: the squares stayed in its range, or every value is zero. */
static int can_trust(Squares found, const char *source, size_t nbytes) {
    if (found.values > 1e-22) return found.values + found.error < 1e38;
    return !nbytes || (!source[0] && !memcmp(source, source + 1, nbytes - 1));
}

#define ERROR_LOOP(name, in_float32, from, to, width)                                              \
    static Squares name##_error_##from##_##to(const char *source, const char *target, size_t n) {  \
        Squares found = in_float32##_##from##_##to(source, target, n);                             \
        if (can_trust(found, source, width * n)) return found;                                     \
        return double_##from##_##to(source, target, n);                                            \
    }

#ifdef HAVE_AVX2_LOOPS
#define FMA __attribute__((target("avx2,f16c,fma")))

/* e5m2 is the top byte of a float16. */
FMA static inline __m256i load8_e5m2(const char *at) {
    __m128i codes = _mm_cvtepu8_epi16(_mm_loadl_epi64((const __m128i *)at));
    return _mm256_castps_si256(_mm256_cvtph_ps(_mm_slli_epi16(codes, 8)));
}

/* Shifted into a float16, whose bias is 8 more. A NaN comes out as 480. */
FMA static inline __m256i load8_e4m3fn(const char *at) {
    __m128i codes = _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)at));
    __m128i halves = _mm_and_si128(_mm_slli_epi16(codes, 7), _mm_set1_epi16((short)0xBF80));
    return _mm256_castps_si256(_mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256)));
}

FMA static inline double total_of(const __m256 sums[4]) {
    __m256 all = _mm256_add_ps(_mm256_add_ps(sums[0], sums[1]), _mm256_add_ps(sums[2], sums[3]));
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1));
    half = _mm_hadd_ps(half, half);
    return _mm_cvtss_f32(_mm_hadd_ps(half, half));
}

enum { WIDTH_e4m3fn = 1, WIDTH_e5m2 = 1 };

/* No finite value may have overflowed in the cast. Subnormal squares are slow, so are flushed. */
#define AVX2_ERROR(from, to, width)                                                                \
    FMA static Squares fma_##from##_##to(const char *source, const char *target, size_t count) {   \
        __m256 errors[4] = {{0}}, values[4] = {{0}};                                               \
        unsigned control = _mm_getcsr();                                                           \
        size_t i = 0;                                                                              \
        _mm_setcsr(control | _MM_FLUSH_ZERO_ON);                                                   \
        while (i + 32 <= count)                                                                    \
            for (int k = 0; k < 4; k++, i += 8) {                                                  \
                __m256 value = _mm256_castsi256_ps(load8_##from(source + width * i));              \
                __m256 new = _mm256_castsi256_ps(load8_##to(target + WIDTH_##to * i));             \
                __m256 error = _mm256_sub_ps(value, new);                                          \
                errors[k] = _mm256_fmadd_ps(error, error, errors[k]);                              \
                values[k] = _mm256_fmadd_ps(value, value, values[k]);                              \
            }                                                                                      \
        Squares found = {0, 0};                                                                    \
        if (i < count)                                                                             \
            found = float_##from##_##to(source + width * i, target + WIDTH_##to * i, count - i);   \
        found.error += total_of(errors), found.values += total_of(values);                         \
        _mm_setcsr(control);                                                                       \
        return found;                                                                              \
    }                                                                                              \
    ERROR_LOOP(avx2, fma, from, to, width)
#else
#define AVX2_ERROR(from, to, width)
#endif

#define ERROR_LOOPS(from, to, width)                                                               \
    SQUARES_IN(float, from, to)                                                                    \
    SQUARES_IN(double, from, to)                                                                   \
    ERROR_LOOP(portable, float, from, to, width)                                                   \
    AVX2_ERROR(from, to, width)

ERROR_LOOPS(f32, f16, 4)
ERROR_LOOPS(f32, bf16, 4)
ERROR_LOOPS(f16, bf16, 2)
ERROR_LOOPS(bf16, f16, 2)
ERROR_LOOPS(f32, e4m3fn, 4)
ERROR_LOOPS(f16, e4m3fn, 2)
ERROR_LOOPS(bf16, e4m3fn, 2)
ERROR_LOOPS(f32, e5m2, 4)
ERROR_LOOPS(f16, e5m2, 2)
ERROR_LOOPS(bf16, e5m2, 2)
