/* Casts between float32, float16 or bfloat16 and the two usual float8 types. Needs _casts.h.
 *
 * Each loop is written once, without branches, and compiled both plainly and for AVX2.
 */

/* `bias` is the exponent's. `past` is the code after the largest finite one: infinity for e5m2, and
 * NaN for e4m3fn, which has no infinity. */
#define FLOAT8(type, mantissa, bias, past, has_inf)                                                \
    static inline uint32_t round_##type(uint32_t bits) {                                           \
        int32_t size = (int32_t)(bits & F32_ABS);                                                  \
        /* Beside this number, a float32's last bit is the smallest step: the sum rounds. */       \
        uint32_t magic = (uint32_t)(151 - bias - mantissa) << 23;                                  \
        uint32_t subnormal = bits_of(float_of((uint32_t)size) + float_of(magic)) - magic;          \
        uint32_t half = (1u << (22 - mantissa)) - 1 + ((bits >> (23 - mantissa)) & 1);             \
        uint32_t normal = ((uint32_t)size - ((127u - bias) << 23) + half) >> (23 - mantissa);      \
        uint32_t code = pick(size < ((128 - bias) << 23), subnormal, normal);                      \
        code = pick(size > (int32_t)F32_INF, past | 2, pick((int32_t)code > past, past, code));    \
        return code | ((bits >> 24) & 0x80);                                                       \
    }                                                                                              \
    static inline int fits_##type(uint32_t size, uint32_t code) {                                  \
        return ((code & 0x7F) != past) | ((int32_t)size > (int32_t)(F32_INF - has_inf));           \
    }                                                                                              \
    static inline uint32_t load_##type(const char *base, size_t i) {                               \
        uint32_t code = (unsigned char)base[i];                                                    \
        int32_t size = (int32_t)(code & 0x7F);                                                     \
        uint32_t normal = ((uint32_t)size << (23 - mantissa)) + ((127u - bias) << 23);             \
        uint32_t subnormal = bits_of((float)size * float_of((128u - bias - mantissa) << 23));      \
        uint32_t special = pick(has_inf && size == past, F32_INF, F32_INF | 0x400000);             \
        uint32_t bits = pick(size < (1 << mantissa), subnormal, pick(size < past, normal, special)); \
        return bits | (code & 0x80) << 24;                                                         \
    }

FLOAT8(e4m3fn, 3, 7, 0x7F, 0)
FLOAT8(e5m2, 2, 15, 0x7C, 1)

#define TO_FLOAT8(name, from, to)                                                                  \
    static void name##_##from##_##to(const char *source, char *target, size_t count, Tally *t) {   \
        uint32_t fitting = 0, underflow = 0;                                                       \
        for (size_t i = 0; i < count; i++) {                                                       \
            uint32_t bits = load_##from(source, i), code = round_##to(bits);                       \
            fitting += fits_##to(bits & F32_ABS, code);                                            \
            underflow += ((code & 0x7F) == 0) & ((bits & F32_ABS) != 0);                           \
            target[i] = (char)code;                                                                \
        }                                                                                          \
        t->overflow += count - fitting;                                                            \
        t->underflow += underflow;                                                                 \
    }

/* Always exact. */
#define FROM_FLOAT8(name, from, to, word, narrow)                                                  \
    static void name##_##from##_##to(const char *source, char *target, size_t count, Tally *t) {   \
        (void)t;                                                                                   \
        for (size_t i = 0; i < count; i++) {                                                       \
            word value = (word)narrow(load_##from(source, i));                                     \
            memcpy(target + sizeof value * i, &value, sizeof value);                               \
        }                                                                                          \
    }

#define TOP_HALF(bits) ((bits) >> 16)
#define FLOAT8_LOOPS(target, name, type)                                                           \
    target TO_FLOAT8(name, f32, type)                                                              \
    target TO_FLOAT8(name, f16, type)                                                              \
    target TO_FLOAT8(name, bf16, type)                                                             \
    target FROM_FLOAT8(name, type, f32, uint32_t, )                                                \
    target FROM_FLOAT8(name, type, f16, uint16_t, round_f16)                                       \
    target FROM_FLOAT8(name, type, bf16, uint16_t, TOP_HALF)

FLOAT8_LOOPS(, portable, e4m3fn)
FLOAT8_LOOPS(, portable, e5m2)
#ifdef HAVE_AVX2_LOOPS
FLOAT8_LOOPS(AVX2, avx2, e4m3fn)
FLOAT8_LOOPS(AVX2, avx2, e5m2)
#endif
