/* Arm's NEON: the casts, the statistics and the usual decoders. Needs _casts.h, _blocks.h and
 * _stats.h. Every 64-bit Arm processor has it, so compilers use it for the portable loops too.
 */
#ifdef HAVE_NEON_LOOPS
#include <arm_neon.h>

static inline uint16x4_t four_halves(const char *at) {
    return vreinterpret_u16_u8(vld1_u8((const uint8_t *)at));
}

static inline uint32x4_t load4_f32(const char *at) {
    return vreinterpretq_u32_u8(vld1q_u8((const uint8_t *)at));
}

static inline uint32x4_t load4_f16(const char *at) {
    return vreinterpretq_u32_f32(vcvt_f32_f16(vreinterpret_f16_u16(four_halves(at))));
}

static inline uint32x4_t load4_bf16(const char *at) { return vshll_n_u16(four_halves(at), 16); }

static inline uint32x4_t sizes_of(uint32x4_t bits) { return vandq_u32(bits, vdupq_n_u32(F32_ABS)); }

static inline uint16x4_t round4_f16(uint32x4_t bits) {
    return vreinterpret_u16_f16(vcvt_f16_f32(vreinterpretq_f32_u32(bits)));
}

static inline uint16x4_t round4_bf16(uint32x4_t bits) {
    uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    uint32x4_t rounded = vaddq_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7FFF));
    uint32x4_t is_nan = vcgtq_u32(sizes_of(bits), vdupq_n_u32(F32_INF));
    return vshrn_n_u32(vbslq_u32(is_nan, vorrq_u32(bits, vdupq_n_u32(0x00400000)), rounded), 16);
}

/* Adds 1 to each lane of `counts` where the result has a magnitude that the value did not. */
static inline uint32x4_t count_new(uint32x4_t counts, uint32x4_t before, uint32_t wide,
                                   uint32x4_t after, uint32_t narrow) {
    uint32x4_t had = vceqq_u32(before, vdupq_n_u32(wide));
    return vsubq_u32(counts, vbicq_u32(vceqq_u32(after, vdupq_n_u32(narrow)), had));
}

#define NEON_WIDEN(from)                                                                           \
    static void neon_##from##_f32(const char *source, char *target, size_t count, Tally *t) {      \
        size_t i = 0;                                                                              \
        for (; i + 4 <= count; i += 4)                                                             \
            vst1q_u8((uint8_t *)target + 4 * i, vreinterpretq_u8_u32(load4_##from(source + 2 * i))); \
        portable_##from##_f32(source + 2 * i, target + 4 * i, count - i, t);                       \
    }

#define NEON_NARROW(from, to)                                                                      \
    static void neon_##from##_##to(const char *source, char *target, size_t count, Tally *t) {     \
        uint32x4_t overflow = vdupq_n_u32(0), underflow = overflow;                                \
        size_t i = 0;                                                                              \
        for (; i + 4 <= count; i += 4) {                                                           \
            uint32x4_t bits = load4_##from(source + WIDTH_##from * i);                             \
            uint16x4_t halves = round4_##to(bits);                                                 \
            uint32x4_t after = vmovl_u16(vand_u16(halves, vdup_n_u16(0x7FFF)));                    \
            overflow = count_new(overflow, sizes_of(bits), F32_INF, after, INF_##to);              \
            underflow = count_new(underflow, sizes_of(bits), 0, after, 0);                         \
            vst1_u8((uint8_t *)target + 2 * i, vreinterpret_u8_u16(halves));                       \
        }                                                                                          \
        t->overflow += vaddvq_u32(overflow), t->underflow += vaddvq_u32(underflow);                \
        portable_##from##_##to(source + WIDTH_##from * i, target + 2 * i, count - i, t);           \
    }

NEON_WIDEN(f16)
NEON_WIDEN(bf16)
NEON_NARROW(f32, f16)
NEON_NARROW(f32, bf16)
NEON_NARROW(f16, bf16)
NEON_NARROW(bf16, f16)

#define NEON_SUMS(from)                                                                            \
    static inline int neon_stretch_##from(const char *source, Sums *sums) {                        \
        float64x2_t pivot = vdupq_n_f64(sums->pivot);                                              \
        float64x2_t sum = vdupq_n_f64(0), squares = sum;                                           \
        float32x4_t low = vdupq_n_f32(sums->low), high = vdupq_n_f32(sums->high);                  \
        uint32x4_t zeros = vdupq_n_u32(0);                                                         \
        for (size_t i = 0; i < SUMS_STRETCH; i += 4) {                                             \
            float32x4_t x = vreinterpretq_f32_u32(load4_##from(source + WIDTH_##from * i));        \
            float64x2_t d0 = vsubq_f64(vcvt_f64_f32(vget_low_f32(x)), pivot);                      \
            float64x2_t d1 = vsubq_f64(vcvt_high_f64_f32(x), pivot);                               \
            sum = vaddq_f64(sum, vaddq_f64(d0, d1));                                               \
            squares = vaddq_f64(squares, vaddq_f64(vmulq_f64(d0, d0), vmulq_f64(d1, d1)));         \
            low = vminq_f32(low, x), high = vmaxq_f32(high, x);                                    \
            zeros = vsubq_u32(zeros, vceqzq_f32(x));                                               \
        }                                                                                          \
        if (!isfinite(vaddvq_f64(squares))) return 0;                                              \
        sums->sum += vaddvq_f64(sum), sums->squares += vaddvq_f64(squares);                        \
        sums->low = vminvq_f32(low), sums->high = vmaxvq_f32(high);                                \
        sums->zeros += vaddvq_u32(zeros);                                                          \
        return 1;                                                                                  \
    }                                                                                              \
    SUMS_BY_STRETCH(neon, from)

NEON_SUMS(f32)
NEON_SUMS(f16)
NEON_SUMS(bf16)

/* Stores `scale * code - offset` for sixteen codes. Taking away zero keeps a minus zero. */
static inline void put16(uint8_t *out, uint8x16_t codes, int zero, float scale, float offset) {
    int8x16_t levels = vsubq_s8(vreinterpretq_s8_u8(codes), vdupq_n_s8((int8_t)zero));
    int16x8_t halves[2] = {vmovl_s8(vget_low_s8(levels)), vmovl_high_s8(levels)};
    for (int i = 0; i < 4; i++) {
        int16x4_t four = i % 2 ? vget_high_s16(halves[i / 2]) : vget_low_s16(halves[i / 2]);
        float32x4_t scaled = vmulq_n_f32(vcvtq_f32_s32(vmovl_s16(four)), scale);
        vst1q_u8(out + 16 * i, vreinterpretq_u8_f32(vsubq_f32(scaled, vdupq_n_f32(offset))));
    }
}

/* The field of `bits` bits at `shift`, from each of sixteen bytes. */
static inline uint8x16_t fields(const uint8_t *bytes, int shift, int bits) {
    uint8x16_t moved = vshlq_u8(vld1q_u8(bytes), vdupq_n_s8((int8_t)-shift));
    return vandq_u8(moved, vdupq_n_u8((uint8_t)((1 << bits) - 1)));
}

static inline void neon_block_q8_0(FROM, TO) {
    for (int j = 0; j < 2; j++) put16(out + 64 * j, vld1q_u8(b + 2 + 16 * j), 0, half_at(b), 0);
}

static inline void neon_block_q4_0(FROM, TO) {
    for (int j = 0; j < 2; j++) put16(out + 64 * j, fields(b + 2, 4 * j, 4), 8, half_at(b), 0);
}

static inline void neon_block_q4_k(FROM, TO) {
    float d = half_at(b), least = half_at(b + 2);
    for (int j = 0; j < 16; j++) {
        uint8x16_t codes = fields(b + 16 + j / 4 * 32 + j % 2 * 16, j / 2 % 2 * 4, 4);
        put16(out + 64 * j, codes, 0, d * (float)SIX_BIT_SCALE(j / 2),
              least * (float)SIX_BIT_OFFSET(j / 2));
    }
}

static inline void neon_block_q6_k(FROM, TO) {
    float d = half_at(b + 208);
    for (int j = 0; j < 16; j++) {
        uint8x16_t low = fields(b + j / 8 * 64 + j % 4 * 16, j / 4 % 2 * 4, 4);
        uint8x16_t codes = vsliq_n_u8(low, fields(PAIRS(b + 128, j), PAIR_SHIFT(j), 2), 4);
        put16(out + 64 * j, codes, 32, d * (float)(int8_t)b[192 + j], 0);
    }
}

#define NEON_DECODED_TYPES(X) X(q4_0, 32, 18) X(q8_0, 32, 34) X(q4_k, 256, 144) X(q6_k, 256, 210)
#define NEON_FROM_LOOP(type, values, bytes) \
    FROM_LOOP(neon_from_##type, neon_block_##type, values, bytes)
NEON_DECODED_TYPES(NEON_FROM_LOOP)
#endif
