/* The least that a job can cost on this machine: no start-up, no headers and no checks.
 *
 *     floor JOB WAY THREADS IN [OUT]
 *
 * JOB is `cast` (float32 to bfloat16), `copy` or `read`. WAY is `cached`, or `direct` to write
 * (for `read`, to read) past the page cache. A tail of less than one piece is left out. Linux only.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int source, target = -1, is_cast, is_direct;
static size_t piece, pieces, taken;
static char *mapping;

static void round_to_bfloat16(const uint32_t *restrict wide, uint16_t *restrict narrow) {
    for (size_t i = 0; i < piece / 4; i++) {
        uint32_t is_odd = wide[i] >> 16 & 1;
        narrow[i] = (uint16_t)((wide[i] + is_odd + 0x7FFF) >> 16);
    }
}

static void *worker(void *nothing) {
    char *held = aligned_alloc(4096, 2 * piece);
    for (size_t n; (n = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) < pieces;) {
        char *bytes = mapping ? mapping + n * piece : held;
        size_t length = piece;
        if (!mapping && pread(source, held, piece, n * piece) != (ssize_t)piece) err(1, "read");
        if (is_cast) {
            round_to_bfloat16((uint32_t *)bytes, (uint16_t *)(held + piece));
            bytes = held + piece, length = piece / 2;
        }
        if (target >= 0 && pwrite(target, bytes, length, n * length) != (ssize_t)length)
            err(1, "write");
    }
    return nothing;
}

int main(int count, char **words) {
    if (count < 5) errx(2, "usage: floor cast|copy|read cached|direct THREADS IN [OUT]");
    int threads = atoi(words[3]), is_read = !strcmp(words[1], "read");
    pthread_t running[threads];
    is_cast = !strcmp(words[1], "cast"), is_direct = !strcmp(words[2], "direct");
    piece = is_direct ? 8 << 20 : 1 << 20;

    if ((source = open(words[4], O_RDONLY | (is_read && is_direct ? O_DIRECT : 0))) < 0)
        err(1, "%s", words[4]);
    pieces = lseek(source, 0, SEEK_END) / piece;
    if (!is_read) {
        target = open(words[5], O_WRONLY | O_CREAT | O_TRUNC | (is_direct ? O_DIRECT : 0), 0666);
        if (target < 0 || posix_fallocate(target, 0, pieces * piece / (is_cast ? 2 : 1)))
            err(1, "%s", words[5]);
        mapping = mmap(NULL, pieces * piece, PROT_READ, MAP_SHARED, source, 0);
        if (mapping == MAP_FAILED) err(1, "mmap");
    }
    for (int i = 0; i < threads; i++) pthread_create(running + i, NULL, worker, NULL);
    for (int i = 0; i < threads; i++) pthread_join(running[i], NULL);
}
