/* Casts among float32, float16 and bfloat16, rounding to nearest even.
 *
 * Every loop accepts unaligned buffers and counts, in the same pass, the finite values that became
 * infinite and the non-zero ones that became zero. A loop is one decoder (to float32 bits, always
 * exact) joined to one encoder, so that no value is rounded twice.
 */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    uint64_t overflow, underflow;
} Tally;

/* A call takes at most MAX_RUN values, so that 16-bit lanes can hold the counts. */
#define MAX_RUN ((size_t)1 << 18)
typedef void (*CastLoop)(const char *source, char *target, size_t count, Tally *tally);

#define F32_INF 0x7F800000u
#define F32_ABS 0x7FFFFFFFu
#define INF_f16 0x7C00u
#define INF_bf16 0x7F80u

enum { WIDTH_f32 = 4, WIDTH_f16 = 2, WIDTH_bf16 = 2 };

#if defined(__aarch64__) && defined(__GNUC__) && !defined(__AARCH64EB__)
#define HAVE_NEON_LOOPS 1 /* they are in _neon.h */
#endif

/* ---- Portable C: no branches, so that compilers vectorize it. ---- */

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline uint32_t pick(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = 0u - (uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

static inline uint32_t load_f32(const char *base, size_t i) {
    uint32_t bits;
    memcpy(&bits, base + 4 * i, 4);
    return bits;
}

static inline uint32_t load_bf16(const char *base, size_t i) {
    uint16_t bits;
    memcpy(&bits, base + 2 * i, 2);
    return (uint32_t)bits << 16;
}

static inline uint32_t load_f16(const char *base, size_t i) {
    uint32_t high = load_bf16(base, i);
    int32_t size = (int32_t)((high >> 16) & 0x7FFF);
    uint32_t normal = ((uint32_t)size << 13) + (112u << 23); /* the biases differ by 112 */
    uint32_t subnormal = bits_of((float)size * (1.0f / 16777216.0f));
    /* F16C makes every NaN quiet, and a value must not depend on which loop it falls to. */
    uint32_t huge = normal | F32_INF | pick(size > 0x7C00, 0x00400000u, 0);
    uint32_t bits = pick(size < 0x0400, subnormal, pick(size < 0x7C00, normal, huge));
    return bits | (high & ~F32_ABS);
}

static inline uint32_t round_bf16(uint32_t bits) {
    uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return pick((int32_t)(bits & F32_ABS) > (int32_t)F32_INF, (bits >> 16) | 0x0040, rounded);
}

static inline uint32_t round_f16(uint32_t bits) {
    int32_t size = (int32_t)(bits & F32_ABS);
    /* Beside 0.5, a float32's last bit is worth 2^-24, float16's smallest step: the sum rounds. */
    uint32_t subnormal = bits_of(float_of((uint32_t)size) + 0.5f) - 0x3F000000u;
    uint32_t normal = ((uint32_t)size - (112u << 23) + 0x0FFF + ((bits >> 13) & 1)) >> 13;
    uint32_t huge = pick(size > (int32_t)F32_INF, 0x7E00 | ((bits >> 13) & 0x03FF), INF_f16);
    uint32_t half = pick(size < (113 << 23), subnormal, pick(size < (143 << 23), normal, huge));
    return half | ((bits >> 16) & 0x8000);
}

#define PORTABLE_WIDEN(from)                                                                     \
    static void portable_##from##_f32(const char *source, char *target, size_t count, Tally *t) { \
        (void)t;                                                                                 \
        for (size_t i = 0; i < count; i++) {                                                     \
            uint32_t bits = load_##from(source, i);                                              \
            memcpy(target + 4 * i, &bits, 4);                                                    \
        }                                                                                        \
    }

#define PORTABLE_NARROW(from, to)                                                                 \
    static void portable_##from##_##to(const char *source, char *target, size_t count, Tally *t) { \
        uint32_t overflow = 0, underflow = 0;                                                     \
        for (size_t i = 0; i < count; i++) {                                                      \
            uint32_t bits = load_##from(source, i), rounded = round_##to(bits);                   \
            uint16_t half = (uint16_t)rounded;                                                    \
            overflow += ((rounded & 0x7FFF) == INF_##to) & ((bits & F32_ABS) != F32_INF);         \
            underflow += ((rounded & 0x7FFF) == 0) & ((bits & F32_ABS) != 0);                     \
            memcpy(target + 2 * i, &half, 2);                                                     \
        }                                                                                         \
        t->overflow += overflow;                                                                  \
        t->underflow += underflow;                                                                \
    }

PORTABLE_WIDEN(f16)
PORTABLE_WIDEN(bf16)
PORTABLE_NARROW(f32, f16)
PORTABLE_NARROW(f32, bf16)
PORTABLE_NARROW(f16, bf16)
PORTABLE_NARROW(bf16, f16)

/* ---- AVX2 and F16C: sixteen values a step; the portable loop takes the tail. ---- */

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2_LOOPS 1
#include <cpuid.h>
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,f16c")))

static int cpu_has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C) &&
           (c & bit_FMA);
}

AVX2 static inline __m256i load8_f32(const char *at) {
    return _mm256_loadu_si256((const __m256i *)at);
}

AVX2 static inline __m256i load8_f16(const char *at) {
    return _mm256_castps_si256(_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at)));
}

AVX2 static inline __m256i load8_bf16(const char *at) {
    return _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)at)), 16);
}

AVX2 static inline __m256i round16_f16(__m256i low, __m256i high) {
    __m128i first = _mm256_cvtps_ph(_mm256_castsi256_ps(low), _MM_FROUND_TO_NEAREST_INT);
    __m128i second = _mm256_cvtps_ph(_mm256_castsi256_ps(high), _MM_FROUND_TO_NEAREST_INT);
    return _mm256_inserti128_si256(_mm256_castsi128_si256(first), second, 1);
}

/* Right for all but NaNs, which come out as zero, infinity or NaN. */
AVX2 static inline __m256i quick8_bf16(__m256i bits) {
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    return _mm256_srli_epi32(
        _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd), 16);
}

AVX2 static inline __m256i round8_bf16(__m256i bits) {
    __m256i quiet = _mm256_or_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(0x0040));
    __m256i is_nan = _mm256_cmpgt_epi32(_mm256_and_si256(bits, _mm256_set1_epi32(F32_ABS)),
                                        _mm256_set1_epi32(F32_INF));
    return _mm256_blendv_epi8(quick8_bf16(bits), quiet, is_nan);
}

AVX2 static inline __m256i pack16(__m256i low, __m256i high) {
    /* Packing interleaves the 128-bit halves; the permutation restores the order. */
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(low, high), 0xD8);
}

#define quick16_f16 round16_f16
#define quick16_bf16(low, high) pack16(quick8_bf16(low), quick8_bf16(high))
#define round16_bf16(low, high) pack16(round8_bf16(low), round8_bf16(high))

/* All ones in a 16-bit lane for each of the sixteen float32s whose magnitude has these bits. */
AVX2 static inline __m256i match16(__m256i low, __m256i high, int bits) {
    __m256i abs = _mm256_set1_epi32(F32_ABS), wanted = _mm256_set1_epi32(bits);
    return _mm256_permute4x64_epi64(
        _mm256_packs_epi32(_mm256_cmpeq_epi32(_mm256_and_si256(low, abs), wanted),
                           _mm256_cmpeq_epi32(_mm256_and_si256(high, abs), wanted)),
        0xD8);
}

AVX2 static inline uint64_t lane_sum(__m256i counts) {
    uint16_t lanes[16];
    uint64_t sum = 0;
    _mm256_storeu_si256((__m256i *)lanes, counts);
    for (int i = 0; i < 16; i++) sum += lanes[i];
    return sum;
}

#define AVX2_WIDEN(from)                                                                          \
    AVX2 static void avx2_##from##_f32(const char *source, char *target, size_t count, Tally *t) { \
        size_t i = 0;                                                                             \
        for (; i + 8 <= count; i += 8)                                                            \
            _mm256_storeu_si256((__m256i *)(target + 4 * i), load8_##from(source + 2 * i));       \
        portable_##from##_f32(source + 2 * i, target + 4 * i, count - i, t);                      \
    }

/* Zeros, infinities and NaNs are rare in weights, so care is taken only where one came out. */
#define AVX2_NARROW(from, to)                                                                      \
    AVX2 static void avx2_##from##_##to(const char *source, char *target, size_t count, Tally *t) { \
        __m256i zero = _mm256_setzero_si256(), overflow = zero, underflow = zero;                  \
        size_t i = 0;                                                                              \
        for (; i + 16 <= count; i += 16) {                                                         \
            __m256i low = load8_##from(source + WIDTH_##from * i);                                 \
            __m256i high = load8_##from(source + WIDTH_##from * (i + 8));                          \
            __m256i halves = quick16_##to(low, high), abs = _mm256_set1_epi16(0x7FFF);             \
            /* Taking 1 from the magnitude moves zero to the top, beside infinity and NaN. */      \
            __m256i less = _mm256_and_si256(_mm256_add_epi16(halves, abs), abs);                   \
            if (_mm256_movemask_epi8(_mm256_cmpgt_epi16(less, _mm256_set1_epi16(INF_##to - 2)))) { \
                halves = round16_##to(low, high);                                                  \
                __m256i size = _mm256_and_si256(halves, abs);                                      \
                __m256i is_inf = _mm256_cmpeq_epi16(size, _mm256_set1_epi16(INF_##to));            \
                __m256i is_zero = _mm256_cmpeq_epi16(size, zero);                                  \
                overflow = _mm256_sub_epi16(                                                       \
                    overflow, _mm256_andnot_si256(match16(low, high, F32_INF), is_inf));           \
                underflow = _mm256_sub_epi16(                                                      \
                    underflow, _mm256_andnot_si256(match16(low, high, 0), is_zero));               \
            }                                                                                      \
            _mm256_storeu_si256((__m256i *)(target + 2 * i), halves);                              \
        }                                                                                          \
        t->overflow += lane_sum(overflow);                                                         \
        t->underflow += lane_sum(underflow);                                                       \
        portable_##from##_##to(source + WIDTH_##from * i, target + 2 * i, count - i, t);           \
    }

AVX2_WIDEN(f16)
AVX2_WIDEN(bf16)
AVX2_NARROW(f32, f16)
AVX2_NARROW(f32, bf16)
AVX2_NARROW(f16, bf16)
AVX2_NARROW(bf16, f16)
#endif
