/* ggml's quantized blocks to float32 and back. block_layouts.py is the reference.
 *
 * Each type is one function for one block, in plain C with short loops that compilers vectorize.
 * Quantizing is compiled a second time for AVX2, which did not speed up dequantizing.
 * Buffers may be unaligned. Include _casts.h first.
 *
 * A fused multiply-add would round once where numpy rounds twice, so setup.py turns them off.
 */
#if defined(__GNUC__)
#define BLOCK_INLINE static inline __attribute__((always_inline))
/* GCC would unroll a loop of 16 before it tried to vectorize it, and then fail to. */
#define EACH(i, count) _Pragma("GCC unroll 1") for (int i = 0; i < (count); i++)
#else
#define BLOCK_INLINE static __forceinline
#define EACH(i, count) for (int i = 0; i < (count); i++)
#endif

/* Returns whether every block could be converted. */
typedef int (*BlockLoop)(const uint8_t *source, uint8_t *target, size_t count);

#define FROM const uint8_t *__restrict b
#define TO uint8_t *__restrict out

BLOCK_INLINE float half_at(const uint8_t *at) {
    uint32_t size = (uint32_t)(at[1] & 0x7F) << 8 | at[0], sign = (uint32_t)(at[1] & 0x80) << 24;
    if (size - 0x0400 < 0x7800) return float_of(sign | ((size << 13) + (112u << 23)));
    uint16_t bits = (uint16_t)(at[1] << 8 | at[0]);
    return float_of(load_f16((const char *)&bits, 0));
}

BLOCK_INLINE void put(uint8_t *out, int i, float value) { memcpy(out + 4 * i, &value, 4); }

/* ---- Blocks to values ---- */

static const float IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};
static const float FP4_LEVELS[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
static const uint32_t BIT[16] = {1,   2,   4,    8,    16,   32,   64,    128,
                                 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};

/* The 32 codes that q4_0 to q5_1 keep in 16 bytes, with a fifth bit each from `fifths`. */
#define EACH_OF_32_CODES(bytes, fifths, value)                      \
    uint32_t low = (fifths) & 0xFFFF, high = (fifths) >> 16;        \
    EACH(i, 16) {                                                   \
        int code = ((bytes)[i] & 15) | (low & BIT[i] ? 16 : 0);     \
        put(out, i, value);                                         \
        code = ((bytes)[i] >> 4) | (high & BIT[i] ? 16 : 0);        \
        put(out, 16 + i, value);                                    \
    }

BLOCK_INLINE uint32_t word_at(const uint8_t *at) {
    return at[0] | (uint32_t)at[1] << 8 | (uint32_t)at[2] << 16 | (uint32_t)at[3] << 24;
}

BLOCK_INLINE void from_q4_0(FROM, TO) {
    float d = half_at(b);
    EACH_OF_32_CODES(b + 2, 0u, d * (float)(code - 8))
}

BLOCK_INLINE void from_q4_1(FROM, TO) {
    float d = half_at(b), least = half_at(b + 2);
    EACH_OF_32_CODES(b + 4, 0u, d * (float)code + least)
}

BLOCK_INLINE void from_q5_0(FROM, TO) {
    float d = half_at(b);
    EACH_OF_32_CODES(b + 6, word_at(b + 2), d * (float)(code - 16))
}

BLOCK_INLINE void from_q5_1(FROM, TO) {
    float d = half_at(b), least = half_at(b + 2);
    EACH_OF_32_CODES(b + 8, word_at(b + 4), d * (float)code + least)
}

BLOCK_INLINE void from_q8_0(FROM, TO) {
    float d = half_at(b);
    EACH(i, 32) put(out, i, d * (float)(int8_t)b[2 + i]);
}

/* The two-bit fields of group `j`, of 16 values, are in these bytes at this shift. */
#define PAIRS(bytes, j) ((bytes) + (j) / 8 * 32 + (j) % 2 * 16)
#define PAIR_SHIFT(j) ((j) / 2 % 4 * 2)

BLOCK_INLINE void from_q2_k(FROM, TO) {
    float d = half_at(b + 80), least = half_at(b + 82);
    for (int j = 0; j < 16; j++) {
        float scale = d * (float)(b[j] & 15), offset = least * (float)(b[j] >> 4);
        const uint8_t *pairs = PAIRS(b + 16, j);
        EACH(i, 16) put(out, 16 * j + i, scale * (float)(pairs[i] >> PAIR_SHIFT(j) & 3) - offset);
    }
}

BLOCK_INLINE void from_q3_k(FROM, TO) {
    float d = half_at(b + 108);
    for (int j = 0; j < 16; j++) {
        int low = b[96 + j % 8] >> j / 8 * 4 & 15, high = b[104 + j % 4] >> j / 4 * 2 & 3;
        float scale = d * (float)(low + 16 * high - 32);
        const uint8_t *pairs = PAIRS(b + 32, j), *thirds = b + j % 2 * 16;
        EACH(i, 16) {
            int code = (pairs[i] >> PAIR_SHIFT(j) & 3) + 4 * (thirds[i] >> j / 2 & 1);
            put(out, 16 * j + i, scale * (float)(code - 4));
        }
    }
}

/* The two six-bit factors of group `j`, of 32 values, in q4_k and q5_k. */
#define SIX_BIT_SCALE(j) ((j) < 4 ? b[4 + (j)] & 63 : (b[8 + (j)] & 15) | b[j] >> 6 << 4)
#define SIX_BIT_OFFSET(j) ((j) < 4 ? b[8 + (j)] & 63 : b[8 + (j)] >> 4 | b[4 + (j)] >> 6 << 4)

/* q4_k, and with `fifths` q5_k. */
BLOCK_INLINE void with_six_bit_scales(FROM, TO, const uint8_t *nibbles, int fifths) {
    float d = half_at(b), least = half_at(b + 2);
    for (int j = 0; j < 8; j++) {
        float scale = d * (float)SIX_BIT_SCALE(j), offset = least * (float)SIX_BIT_OFFSET(j);
        EACH(i, 32) {
            int code = nibbles[j / 2 * 32 + i] >> j % 2 * 4 & 15;
            if (fifths) code |= (b[16 + i] >> j & 1) << 4;
            put(out, 32 * j + i, scale * (float)code - offset);
        }
    }
}

BLOCK_INLINE void from_q4_k(FROM, TO) { with_six_bit_scales(b, out, b + 16, 0); }
BLOCK_INLINE void from_q5_k(FROM, TO) { with_six_bit_scales(b, out, b + 48, 1); }

BLOCK_INLINE void from_q6_k(FROM, TO) {
    float d = half_at(b + 208);
    for (int j = 0; j < 16; j++) {
        float scale = d * (float)(int8_t)b[192 + j];
        const uint8_t *nibbles = b + j / 8 * 64 + j % 4 * 16, *pairs = PAIRS(b + 128, j);
        EACH(i, 16) {
            int code = (nibbles[i] >> j / 4 % 2 * 4 & 15) | (pairs[i] >> PAIR_SHIFT(j) & 3) << 4;
            put(out, 16 * j + i, scale * (float)(code - 32));
        }
    }
}

BLOCK_INLINE void from_levels(FROM, TO, const float *levels, float scale) {
    for (int i = 0; i < 16; i++) {
        put(out, i, scale * levels[b[i] & 15]);
        put(out, 16 + i, scale * levels[b[i] >> 4]);
    }
}

BLOCK_INLINE void from_iq4_nl(FROM, TO) { from_levels(b + 2, out, IQ4_LEVELS, half_at(b)); }

BLOCK_INLINE void from_iq4_xs(FROM, TO) {
    float d = half_at(b);
    for (int j = 0; j < 8; j++) {
        int low = b[4 + j / 2] >> j % 2 * 4 & 15, high = b[2 + j / 4] >> j % 4 * 2 & 3;
        from_levels(b + 8 + 16 * j, out + 128 * j, IQ4_LEVELS, d * (float)(low + 16 * high - 32));
    }
}

BLOCK_INLINE void from_mxfp4(FROM, TO) {
    uint32_t power = b[0] < 2 ? 0x00200000u << b[0] : (uint32_t)(b[0] - 1) << 23; /* 2^(b-128) */
    from_levels(b + 1, out, FP4_LEVELS, float_of(power));
}

/* ---- Values to blocks ---- */

BLOCK_INLINE float value_at(const uint8_t *values, int i) {
    return float_of(load_f32((const char *)values, (size_t)i));
}

/* As bits, whose order as integers puts infinity and NaN above every finite size. */
BLOCK_INLINE int32_t largest_size(const uint8_t *values) {
    int32_t largest = 0;
    EACH(i, 32) {
        int32_t size = (int32_t)(bits_of(value_at(values, i)) & F32_ABS);
        largest = size > largest ? size : largest;
    }
    return largest;
}

typedef enum { UNFIT, ALL_ZERO, CODES_WANTED } Scale;

/* Store the scale, and give its inverse. One too small to invert makes every code zero. */
BLOCK_INLINE Scale store_scale(float d, uint8_t *out, size_t code_bytes, float *inverse) {
    uint32_t half = round_f16(bits_of(d));
    out[0] = (uint8_t)half, out[1] = (uint8_t)(half >> 8);
    *inverse = d == 0 ? 0 : 1 / d;
    if ((half & INF_f16) == INF_f16) return UNFIT;
    if ((bits_of(*inverse) & F32_ABS) != F32_INF) return CODES_WANTED;
    memset(out + 2, 0, code_bytes);
    return ALL_ZERO;
}

BLOCK_INLINE int to_q8_0(FROM, TO) {
    float inverse;
    Scale scale = store_scale(float_of((uint32_t)largest_size(b)) / 127, out, 32, &inverse);
    if (scale != CODES_WANTED) return scale != UNFIT;
    EACH(i, 32) {
        float steps = value_at(b, i) * inverse;
        int whole = (int)steps;
        out[2 + i] = (uint8_t)(whole + (int)(2 * (steps - (float)whole))); /* halves round away */
    }
    return 1;
}

BLOCK_INLINE int to_q4_0(FROM, TO) {
    uint32_t largest = (uint32_t)largest_size(b);
    int first = 31;
    EACH(i, 32) {
        int place = (int)pick((bits_of(value_at(b, i)) & F32_ABS) == largest, (uint32_t)i, 31);
        first = place < first ? place : first;
    }
    float inverse;
    Scale scale = store_scale(value_at(b, first) / -8, out, 16, &inverse);
    if (scale != CODES_WANTED) return scale != UNFIT;
    EACH(i, 16) {
        int low = (int)(value_at(b, i) * inverse + 8.5f);
        int high = (int)(value_at(b, 16 + i) * inverse + 8.5f);
        out[2 + i] = (uint8_t)((low < 15 ? low : 15) | (high < 15 ? high : 15) << 4);
    }
    return 1;
}

/* ---- The loops. A row is: name, values in a block, bytes in a block. ---- */

#define DEQUANTIZED_TYPES(X)                                                           \
    X(q4_0, 32, 18) X(q4_1, 32, 20) X(q5_0, 32, 22) X(q5_1, 32, 24) X(q8_0, 32, 34)    \
    X(q2_k, 256, 84) X(q3_k, 256, 110) X(q4_k, 256, 144) X(q5_k, 256, 176)             \
    X(q6_k, 256, 210) X(iq4_nl, 32, 18) X(iq4_xs, 256, 136) X(mxfp4, 32, 17)
#define QUANTIZED_TYPES(X) X(q8_0, 32, 34) X(q4_0, 32, 18)

#define FROM_LOOP(name, decode, values, bytes)                                                     \
    static int name(const uint8_t *source, uint8_t *target, size_t count) {                        \
        for (size_t n = 0; n < count; n++) decode(source + n * bytes, target + n * 4 * values);    \
        return 1;                                                                                  \
    }
#define PORTABLE_FROM_LOOP(type, values, bytes) \
    FROM_LOOP(portable_from_##type, from_##type, values, bytes)

#define TO_LOOP(name, type, values, bytes)                                             \
    static int name(const uint8_t *source, uint8_t *target, size_t count) {            \
        for (size_t n = 0; n < count; n++)                                             \
            if (!to_##type(source + n * 4 * values, target + n * bytes)) return 0;     \
        return 1;                                                                      \
    }
#define PORTABLE_TO_LOOP(type, values, bytes) TO_LOOP(portable_to_##type, type, values, bytes)
#define AVX2_TO_LOOP(type, values, bytes) AVX2 TO_LOOP(avx2_to_##type, type, values, bytes)

DEQUANTIZED_TYPES(PORTABLE_FROM_LOOP)
QUANTIZED_TYPES(PORTABLE_TO_LOOP)
#ifdef HAVE_AVX2_LOOPS
QUANTIZED_TYPES(AVX2_TO_LOOP)
#endif
