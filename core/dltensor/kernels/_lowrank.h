/* Adds the product of two thin float32 matrices to a third.
 *
 * Each sum runs over the rank in order, with no fused multiply-add. So its bits are those of the
 * numpy reference, however the matrix is cut into boxes. BLAS does not promise that.
 */

#define PANEL 64

/* `panel` has room for `rank * PANEL` values. Rows of `right` would compete for cache sets. */
#define ADD_PRODUCT(target, name)                                                                  \
    target static void name(const float *left, const float *right, float *restrict out,            \
                            size_t rows, size_t rank, size_t width, float *restrict panel) {       \
        for (size_t first = 0; first < width; first += PANEL) {                                    \
            size_t count = width - first < PANEL ? width - first : PANEL;                          \
            for (size_t k = 0; k < rank; k++)                                                      \
                memcpy(panel + k * PANEL, right + k * width + first, 4 * count);                   \
            for (size_t i = 0; i < rows; i++) {                                                    \
                float sums[PANEL] = {0}, *to = out + i * width + first;                            \
                for (size_t k = 0; k < rank; k++) {                                                \
                    float factor = left[i * rank + k];                                             \
                    for (int j = 0; j < PANEL; j++) sums[j] += factor * panel[k * PANEL + j];      \
                }                                                                                  \
                for (size_t j = 0; j < count; j++) to[j] += sums[j];                               \
            }                                                                                      \
        }                                                                                          \
    }

ADD_PRODUCT(, portable_add_product)
#ifdef HAVE_AVX2_LOOPS
ADD_PRODUCT(AVX2, avx2_add_product)
#else
#define avx2_add_product portable_add_product
#endif
