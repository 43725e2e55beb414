/* Memory bandwidth in the manner of STREAM: stream copy|read|write MIB THREADS prints the median
 * seconds of one pass. A copy's bytes count once. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { PASSES = 11 };
static uint64_t *source, *target;
static size_t share;
static char job;
static volatile uint64_t result;

static void *work(void *number) {
    uint64_t *from = source + (size_t)number * share, *to = target + (size_t)number * share, sum = 0;
    if (job == 'c') memcpy(to, from, 8 * share);
    if (job == 'r')
        for (size_t i = 0; i < share; i++) sum += from[i];
#ifdef __SSE2__ /* as STREAM is built to do, so that a line is not read before it is written */
    if (job == 'w')
        for (size_t i = 0; i < share; i += 2) _mm_stream_si128((void *)(to + i), _mm_set1_epi8(1));
#else
    if (job == 'w') memset(to, 0, 8 * share);
#endif
    result = sum;
    return NULL;
}

static uint64_t *touched(size_t nbytes) {
    void *memory = aligned_alloc(2 << 20, nbytes);
#ifdef MADV_HUGEPAGE
    madvise(memory, nbytes, MADV_HUGEPAGE);
#endif
    return memset(memory, 1, nbytes);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int compare(const void *a, const void *b) { return *(double *)a > *(double *)b ? 1 : -1; }

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    size_t nbytes = (size_t)atoi(argv[2]) << 20, count = atoi(argv[3]);
    pthread_t threads[count];
    double seconds[PASSES];
    job = argv[1][0], share = nbytes / count / 64 * 8;
    source = touched(nbytes), target = touched(nbytes);
    for (int pass = 0; pass < PASSES; pass++) {
        double started = now();
        for (size_t i = 0; i < count; i++) pthread_create(threads + i, NULL, work, (void *)i);
        for (size_t i = 0; i < count; i++) pthread_join(threads[i], NULL);
        seconds[pass] = now() - started;
    }
    qsort(seconds, PASSES, sizeof *seconds, compare);
    printf("%.9f\n", seconds[PASSES / 2]);
}
