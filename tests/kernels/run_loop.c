/* Runs one SIMD loop from standard input to standard output, for test_neon.py:
 * `cast FROM TO`, `dequantize TYPE` or `sums TYPE`. Counts go to standard error. */
#include <stdio.h>

#include "_loops.h"

static char in[1 << 22], out[1 << 25];

int main(int count, char **words) {
    size_t nbytes = fread(in + 1, 1, sizeof in - 1, stdin), written = 0; /* at an odd address */
    if (count < 3 || strcmp(SIMD_NAME, "neon")) return 2;
    if (!strcmp(words[1], "cast")) {
        const Cast *cast = find_cast(words[2], words[3]);
        Tally tally = {0, 0};
        cast->simd(in + 1, out + 1, nbytes / cast->source_width, &tally);
        written = nbytes / cast->source_width * cast->target_width;
        fprintf(stderr, "%lu %lu", tally.overflow, tally.underflow);
    } else if (!strcmp(words[1], "dequantize")) {
        const BlockKernel *row = DEQUANTIZERS;
        while (strcmp(row->name, words[2])) row++;
        BlockLoop loop = row->simd ? row->simd : row->portable;
        loop((uint8_t *)in + 1, (uint8_t *)out + 1, nbytes / row->source_width);
        written = nbytes / row->source_width * row->target_width;
    } else {
        int at = 0;
        while (strcmp(SUMMED[at].name, words[2])) at++;
        size_t size = nbytes / SUMMED[at].width;
        Sums s = {0, 0, 0, SUMMED[at].pivot(in + 1, size), 0, 0, INFINITY, -INFINITY};
        SUMMED[at].simd(in + 1, size, &s);
        fprintf(stderr, "%lu %lu %lu %.17g %.17g %.17g %.17g %.17g", s.nan, s.inf, s.zeros, s.low,
                s.high, s.pivot, s.sum, s.squares);
    }
    return fwrite(out + 1, 1, written, stdout) != written;
}
