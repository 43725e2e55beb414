/* The arithmetic loops by the names of their dtypes, each portable and for this processor's SIMD.
 * Nothing here needs Python, so that tests can run another processor's build under an emulator.
 */
#include "_casts.h"
#include "_blocks.h"
#include "_float8.h"
#include "_errors.h"
#include "_affine.h"
#include "_lowrank.h"
#include "_stats.h"
#include "_neon.h"

#if defined(HAVE_AVX2_LOOPS)
#define SIMD_NAME (cpu_has_avx2() ? "avx2" : "")
#define LOOPS(name) portable_##name, avx2_##name
#define X86_LOOPS LOOPS
#else
#define X86_LOOPS(name) portable_##name, portable_##name
#if defined(HAVE_NEON_LOOPS)
#define SIMD_NAME "neon"
#define LOOPS(name) portable_##name, neon_##name
#else
#define SIMD_NAME ""
#define LOOPS X86_LOOPS
#endif
#endif

typedef struct {
    const char *source, *target;
    ptrdiff_t source_width, target_width;
    CastLoop portable, simd;
    ErrorLoop portable_error, simd_error; /* null for a cast that is exact */
} Cast;

#define LOSSY(loops, pair) loops(pair), X86_LOOPS(error_##pair)
#define EXACT(loops, pair) loops(pair), NULL, NULL

#define FLOAT8_ROWS(type, wide, name, width)                                                       \
    {name, "float8_" #type, width, 1, LOSSY(X86_LOOPS, wide##_##type)},                            \
    {"float8_" #type, name, 1, width, EXACT(X86_LOOPS, type##_##wide)}

static const Cast CASTS[] = {
    {"float32", "float16", 4, 2, LOSSY(LOOPS, f32_f16)},
    {"float32", "bfloat16", 4, 2, LOSSY(LOOPS, f32_bf16)},
    {"float16", "float32", 2, 4, EXACT(LOOPS, f16_f32)},
    {"float16", "bfloat16", 2, 2, LOSSY(LOOPS, f16_bf16)},
    {"bfloat16", "float32", 2, 4, EXACT(LOOPS, bf16_f32)},
    {"bfloat16", "float16", 2, 2, LOSSY(LOOPS, bf16_f16)},
    FLOAT8_ROWS(e4m3fn, f32, "float32", 4),
    FLOAT8_ROWS(e4m3fn, f16, "float16", 2),
    FLOAT8_ROWS(e4m3fn, bf16, "bfloat16", 2),
    FLOAT8_ROWS(e5m2, f32, "float32", 4),
    FLOAT8_ROWS(e5m2, f16, "float16", 2),
    FLOAT8_ROWS(e5m2, bf16, "bfloat16", 2),
};

static const Cast *find_cast(const char *source, const char *target) {
    for (size_t i = 0; i < sizeof CASTS / sizeof *CASTS; i++)
        if (!strcmp(CASTS[i].source, source) && !strcmp(CASTS[i].target, target)) return &CASTS[i];
    return NULL;
}

typedef struct {
    const char *name;
    ptrdiff_t source_width, target_width;
    BlockLoop portable, simd;
} BlockKernel;

#define FROM_ROW(type, values, bytes) {#type, bytes, 4 * values, portable_from_##type, NULL},
#define TO_ROW(type, values, bytes) {#type, 4 * values, bytes, X86_LOOPS(to_##type)},
#define NEON_ROW(type, values, bytes) {#type, bytes, 4 * values, LOOPS(from_##type)},
/* The first row with a name counts. */
static const BlockKernel DEQUANTIZERS[] = {
#ifdef HAVE_NEON_LOOPS
    NEON_DECODED_TYPES(NEON_ROW)
#endif
    DEQUANTIZED_TYPES(FROM_ROW){NULL, 0, 0, NULL, NULL}};
static const BlockKernel QUANTIZERS[] = {QUANTIZED_TYPES(TO_ROW){NULL, 0, 0, NULL, NULL}};

static const struct {
    const char *name;
    ptrdiff_t width;
    double (*pivot)(const char *source, size_t count);
    SumsLoop portable, simd;
} SUMMED[] = {
    {"float32", 4, pivot_f32, LOOPS(sums_f32)},
    {"float16", 2, pivot_f16, LOOPS(sums_f16)},
    {"bfloat16", 2, pivot_bf16, LOOPS(sums_bf16)},
};
