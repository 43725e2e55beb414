/* One pass over float32, float16 or bfloat16 values that gives all of `inspect --stats`.
 *
 * The sums are of distances from the first finite value, in float64, so a mean far larger than the
 * spread costs no precision. Needs _casts.h, for its decoders.
 */
#include <math.h>

typedef struct {
    uint64_t nan, inf, zeros;
    double pivot, sum, squares;
    float low, high;
} Sums;

/* Adds to `sums`, whose `pivot` the caller has set. */
typedef void (*SumsLoop)(const char *source, size_t count, Sums *sums);

#define PORTABLE_SUMS(from)                                                                        \
    static double pivot_##from(const char *source, size_t count) {                                 \
        for (size_t i = 0; i < count; i++)                                                         \
            if ((load_##from(source, i) & F32_ABS) < F32_INF)                                      \
                return float_of(load_##from(source, i));                                           \
        return 0;                                                                                  \
    }                                                                                              \
    static void portable_sums_##from(const char *source, size_t count, Sums *sums) {               \
        Sums s = *sums;                                                                            \
        for (size_t i = 0; i < count; i++) {                                                       \
            uint32_t bits = load_##from(source, i), size = bits & F32_ABS;                         \
            if (size >= F32_INF) {                                                                 \
                s.inf += size == F32_INF, s.nan += size > F32_INF;                                 \
                continue;                                                                          \
            }                                                                                      \
            float value = float_of(bits);                                                          \
            double distance = value - s.pivot;                                                     \
            s.zeros += !size, s.sum += distance, s.squares += distance * distance;                 \
            s.low = value < s.low ? value : s.low, s.high = value > s.high ? value : s.high;       \
        }                                                                                          \
        *sums = s;                                                                                 \
    }

PORTABLE_SUMS(f32)
PORTABLE_SUMS(f16)
PORTABLE_SUMS(bf16)

#define SUMS_STRETCH 2048

/* A SIMD loop takes each stretch to be finite. If its sums show that it was not, it adds nothing and
 * returns 0, and the portable loop goes over that stretch again.
 */
#define SUMS_BY_STRETCH(simd, from)                                                                \
    static void simd##_sums_##from(const char *source, size_t count, Sums *sums) {                 \
        for (; count >= SUMS_STRETCH; count -= SUMS_STRETCH) {                                     \
            if (!simd##_stretch_##from(source, sums))                                              \
                portable_sums_##from(source, SUMS_STRETCH, sums);                                  \
            source += WIDTH_##from * SUMS_STRETCH;                                                 \
        }                                                                                          \
        portable_sums_##from(source, count, sums);                                                 \
    }

#ifdef HAVE_AVX2_LOOPS
#define AVX2_SUMS(from)                                                                            \
    AVX2 static inline int avx2_stretch_##from(const char *source, Sums *sums) {                   \
        __m256d pivot = _mm256_set1_pd(sums->pivot);                                               \
        __m256d sum0 = _mm256_setzero_pd(), sum1 = sum0, squares0 = sum0, squares1 = sum0;         \
        __m256 low = _mm256_set1_ps(sums->low), high = _mm256_set1_ps(sums->high);                 \
        __m256i zeros = _mm256_setzero_si256();                                                    \
        for (size_t i = 0; i < SUMS_STRETCH; i += 8) {                                             \
            __m256 x = _mm256_castsi256_ps(load8_##from(source + WIDTH_##from * i));               \
            __m256d d0 = _mm256_sub_pd(_mm256_cvtps_pd(_mm256_castps256_ps128(x)), pivot);         \
            __m256d d1 = _mm256_sub_pd(_mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)), pivot);       \
            sum0 = _mm256_add_pd(sum0, d0), sum1 = _mm256_add_pd(sum1, d1);                        \
            squares0 = _mm256_add_pd(squares0, _mm256_mul_pd(d0, d0));                             \
            squares1 = _mm256_add_pd(squares1, _mm256_mul_pd(d1, d1));                             \
            low = _mm256_min_ps(low, x), high = _mm256_max_ps(high, x);                            \
            __m256i size = _mm256_slli_epi32(_mm256_castps_si256(x), 1);                           \
            zeros = _mm256_sub_epi32(zeros, _mm256_cmpeq_epi32(size, _mm256_setzero_si256()));     \
        }                                                                                          \
        double sum[4], squares[4];                                                                 \
        float lows[8], highs[8];                                                                   \
        uint32_t zero_counts[8];                                                                   \
        _mm256_storeu_pd(sum, _mm256_add_pd(sum0, sum1));                                          \
        _mm256_storeu_pd(squares, _mm256_add_pd(squares0, squares1));                              \
        _mm256_storeu_ps(lows, low), _mm256_storeu_ps(highs, high);                                \
        _mm256_storeu_si256((__m256i *)zero_counts, zeros);                                        \
        double all_squares = squares[0] + squares[1] + squares[2] + squares[3];                    \
        if (!isfinite(all_squares)) return 0;                                                      \
        sums->sum += sum[0] + sum[1] + sum[2] + sum[3], sums->squares += all_squares;              \
        for (int lane = 0; lane < 8; lane++) {                                                     \
            sums->low = lows[lane] < sums->low ? lows[lane] : sums->low;                           \
            sums->high = highs[lane] > sums->high ? highs[lane] : sums->high;                      \
            sums->zeros += zero_counts[lane];                                                      \
        }                                                                                          \
        return 1;                                                                                  \
    }                                                                                              \
    AVX2 SUMS_BY_STRETCH(avx2, from)

AVX2_SUMS(f32)
AVX2_SUMS(f16)
AVX2_SUMS(bf16)
#endif
