/* Decodes quantized weights: (level - zero) * scale + bias, rounded to the target type.
 *
 * A row is taken in runs that stay in the first cache from the lookup to the rounding, so memory
 * sees one read of the codes and one write of the result. The caller has checked every index.
 */

#define AFFINE_RUN 2048

typedef struct {
    const float *levels; /* for each byte, the levels of its `per_byte` codes */
    size_t per_byte;
    const float *scale, *zero, *bias; /* one row of each; the last two may be null */
    const int32_t *groups;            /* for each column, or null for blocks of `block` columns */
    size_t block, phase;              /* the first column is `phase` columns into its block */
} Affine;

#define LOOK_UP(n)                                                                                 \
    for (size_t i = 0; i < nbytes; i++) memcpy(out + n * i, a->levels + n * codes[i], 4 * n);

static void look_up(const Affine *a, const unsigned char *codes, size_t nbytes, float *out) {
    if (a->per_byte == 1) {
        LOOK_UP(1)
    } else if (a->per_byte == 2) {
        LOOK_UP(2)
    } else {
        LOOK_UP(a->per_byte)
    }
}

/* Scales the columns from `first` on. Adding minus zero changes nothing, not even a minus zero. */
#define SCALE_RUN(target, name)                                                                    \
    target static void name(const Affine *a, size_t first, size_t count, float *restrict values) { \
        if (a->groups) {                                                                           \
            const int32_t *groups = a->groups + first;                                             \
            const float *scale = a->scale, *zero = a->zero, *bias = a->bias;                       \
            if (zero)                                                                              \
                for (size_t i = 0; i < count; i++)                                                 \
                    values[i] = (values[i] - zero[groups[i]]) * scale[groups[i]];                  \
            else                                                                                   \
                for (size_t i = 0; i < count; i++) values[i] *= scale[groups[i]];                  \
            for (size_t i = 0; bias && i < count; i++) values[i] += bias[groups[i]];               \
            return;                                                                                \
        }                                                                                          \
        size_t group = (a->phase + first) / a->block;                                              \
        size_t end = a->block - (a->phase + first) % a->block;                                     \
        for (size_t i = 0; i < count; group++, end += a->block) {                                  \
            float scale = a->scale[group], zero = a->zero ? a->zero[group] : 0.0f;                 \
            float bias = a->bias ? a->bias[group] : -0.0f;                                         \
            for (size_t stop = end < count ? end : count; i < stop; i++)                           \
                values[i] = (values[i] - zero) * scale + bias;                                     \
        }                                                                                          \
    }

SCALE_RUN(, portable_scale)
#ifdef HAVE_AVX2_LOOPS
SCALE_RUN(AVX2, avx2_scale)
#else
#define avx2_scale portable_scale
#endif

static int all_below(const int32_t *indexes, size_t count, size_t limit) {
    int fits = 1;
    for (size_t i = 0; i < count; i++) fits &= (uint32_t)indexes[i] < limit;
    return fits;
}
