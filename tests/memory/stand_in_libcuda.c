/* A stand-in for NVIDIA's libcuda.so.1, with two devices, for the real cuda-bindings to load.
 *
 * It grants no more than the driver API's documentation does. Queued work runs only once something
 * waits for it, the CPU cannot touch a device address, freeing waits for nothing, and misuse aborts.
 *
 * These environment variables are read at each call:
 *   STAND_IN_INIT_STATUS, STAND_IN_SYNC_STATUS  what cuInit and cuCtxSynchronize return
 *   STAND_IN_BUSY_DEVICE                        a device that refuses a context
 *   STAND_IN_FREE_BYTES                         the free memory to report, whatever there is
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, DEVICE_UNAVAILABLE = 46, INVALID_DEVICE = 101 };
enum { DEVICES = 2, PINNED = -1, NON_BLOCKING = 1, MEMORY_TYPE = 2, TOTAL = 1 << 30 };

typedef struct Block { char *address, *bytes; size_t size; int device; struct Block *next; } Block;
typedef struct { int device, flags; } Stream;
typedef struct { int device; Stream *stream; long turn; } Event;
typedef struct { Stream legacy; size_t used; } Context;
/* A copy, a fill where there is no source, or a wait for an event. */
typedef struct Work {
    Stream *stream; char *to, *from; size_t size; int value; Event awaited; long turn;
    struct Work *next;
} Work;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Context contexts[DEVICES] = {{{0}}, {{1}}};
static Block *blocks;
static Work *queue;
static long turns;
static pid_t process;
static __thread Context *stack[16];
static __thread int depth;
static __thread Stream per_thread[DEVICES] = {{0}, {1}};

#define NEED(rule) \
    if (!(rule)) fprintf(stderr, "libcuda misused: %s needs %s\n", __func__, #rule), abort()
#define STARTED NEED(process == getpid())
#define CURRENT (stack[depth - 1])
#define DEVICE (CURRENT->legacy.device)
#define IN_CONTEXT \
    STARTED; \
    NEED(depth > 0); \
    __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

static void unlock(int *locked) { pthread_mutex_unlock(&mutex); }
static int within(char *at, char *start, size_t size) { return at >= start && at < start + size; }

static long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text ? atol(text) : otherwise;
}

static Block *block_at(char *address) {
    Block *block = blocks;
    while (block && !within(address, block->address, block->size)) block = block->next;
    return block;
}

static char *reach(char *address, size_t size, int on_device) {
    Block *block = block_at(address);
    NEED(on_device ? block && block->device == DEVICE : !block || block->device == PINNED);
    NEED(!block || address + size <= block->address + block->size);
    return block ? block->bytes + (address - block->address) : address;
}

static Stream *stream_of(Stream *handle) {
    size_t number = (size_t)handle;
    Stream *stream = number < 2 ? &CURRENT->legacy : number == 2 ? &per_thread[DEVICE] : handle;
    NEED(stream->device == DEVICE);
    return stream;
}

/* A device's legacy stream and its blocking streams wait for each other. */
static int in_order(Stream *a, Stream *b) {
    Stream *legacy = &contexts[a->device].legacy;
    int blocking = a->device == b->device && !((a->flags | b->flags) & NON_BLOCKING);
    return a == b || (blocking && (a == legacy || b == legacy));
}

/* Run the stream's work up to that turn, and whatever it waits for. */
static void finish(Stream *stream, long turn) {
    for (Work **link = &queue, *work; (work = *link) && work->turn <= turn;) {
        if (!in_order(work->stream, stream)) { link = &work->next; continue; }
        *link = work->next;
        finish(work->stream, work->turn);
        if (work->awaited.stream) finish(work->awaited.stream, work->awaited.turn);
        else if (work->from) memcpy(work->to, work->from, work->size);
        else if (work->to) memset(work->to, work->value, work->size);
        free(work);
        link = &queue;
    }
}

static int enqueue(Work *work) {
    Work **link = &queue;
    while (*link) link = &(*link)->next;
    work->stream = stream_of(work->stream), work->turn = ++turns, *link = work;
    return OK;
}

static int allocate(char **address, size_t size, int device) {
    if (!size) return INVALID_VALUE;
    if (size > TOTAL - (device == PINNED ? 0 : CURRENT->used)) return OUT_OF_MEMORY;
    char *bytes = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(bytes, 0xA5, size < 4096 ? size : 4096);
    *address = device == PINNED ? bytes : mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    blocks = NEW(Block, *address, bytes, size, device, blocks);
    if (device != PINNED) CURRENT->used += size;
    return OK;
}

static int release(char *address, int device) {
    Block **link = &blocks, *block;
    while ((block = *link) && block->address != address) link = &block->next;
    NEED(block && block->device == device);
    for (Work *pending = queue; pending; pending = pending->next)
        NEED(!within(pending->to, block->bytes, block->size) &&
             !within(pending->from, block->bytes, block->size));
    *link = block->next;
    munmap(block->bytes, block->size);
    if (device != PINNED) munmap(address, block->size), CURRENT->used -= block->size;
    free(block);
    return OK;
}

int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    Dl_info self;
    dladdr(&mutex, &self);
    *found = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    if (!strcmp(name, "cuGetProcAddress")) *found = cuGetProcAddress_v2;
    return OK;
}

int cuInit(unsigned flags) {
    process = process ? process : getpid();
    return setting("STAND_IN_INIT_STATUS", OK);
}

int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuDeviceGetCount(int *count) { STARTED; *count = DEVICES; return OK; }
int cuDeviceGet(int *device, int n) { STARTED; *device = n; return n < 0 || n >= DEVICES ? INVALID_DEVICE : OK; }
int cuDeviceGetName(char *name, int size, int n) { STARTED; snprintf(name, size, "Stand-in %d", n); return OK; }
int cuCtxPushCurrent(Context *context) { STARTED; NEED(depth < 16); stack[depth++] = context; return OK; }
int cuCtxPopCurrent(Context **context) { IN_CONTEXT; *context = stack[--depth]; return OK; }
int cuCtxGetCurrent(Context **context) { STARTED; *context = depth ? CURRENT : 0; return OK; }
int cuCtxGetDevice(int *device) { IN_CONTEXT; *device = DEVICE; return OK; }

int cuDevicePrimaryCtxRetain(Context **context, int n) {
    STARTED;
    *context = &contexts[n];
    return n == setting("STAND_IN_BUSY_DEVICE", -1) ? DEVICE_UNAVAILABLE : OK;
}

int cuCtxSynchronize(void) {
    IN_CONTEXT;
    int status = setting("STAND_IN_SYNC_STATUS", OK);
    if (status) return status;
    for (Work *work = queue; work;)
        if (work->stream->device == DEVICE) finish(work->stream, turns), work = queue;
        else work = work->next;
    return OK;
}

int cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT;
    *total = TOTAL, *free = setting("STAND_IN_FREE_BYTES", TOTAL - CURRENT->used);
    return OK;
}

int cuMemAlloc(char **address, size_t size) { IN_CONTEXT; return allocate(address, size, DEVICE); }
int cuMemHostAlloc(char **address, size_t size, unsigned flags) { IN_CONTEXT; return allocate(address, size, PINNED); }
int cuMemFree(char *address) { IN_CONTEXT; return release(address, DEVICE); }
int cuMemFreeHost(char *address) { IN_CONTEXT; return release(address, PINNED); }

int cuPointerGetAttribute(unsigned *kind, int attribute, char *address) {
    IN_CONTEXT;
    NEED(attribute == MEMORY_TYPE);
    Block *block = block_at(address);
    if (block) *kind = block->device == PINNED ? 1 : 2;
    return block ? OK : INVALID_VALUE;
}

#define COPY(name, to_device, from_device) \
    int name(char *to, char *from, size_t size, Stream *stream) { \
        IN_CONTEXT; \
        to = reach(to, size, to_device), from = reach(from, size, from_device); \
        NEED(to + size <= from || from + size <= to); \
        return enqueue(NEW(Work, stream, to, from, size)); \
    }
COPY(cuMemcpyHtoDAsync, 1, 0)
COPY(cuMemcpyDtoHAsync, 0, 1)
COPY(cuMemcpyAsync, 1, 1)

int cuMemsetD8Async(char *to, unsigned char value, size_t size, Stream *stream) {
    IN_CONTEXT;
    return enqueue(NEW(Work, stream, reach(to, size, 1), 0, size, value));
}

int cuStreamCreate(Stream **stream, int flags) { IN_CONTEXT; *stream = NEW(Stream, DEVICE, flags); return OK; }
int cuStreamSynchronize(Stream *stream) { IN_CONTEXT; finish(stream_of(stream), turns); return OK; }
int cuStreamWaitEvent(Stream *stream, Event *event, int flags) { IN_CONTEXT; return enqueue(NEW(Work, stream, .awaited = *event)); }
int cuEventCreate(Event **event, int flags) { IN_CONTEXT; *event = NEW(Event, DEVICE); return OK; }
int cuEventDestroy(Event *event) { IN_CONTEXT; free(event); return OK; }
int cuEventSynchronize(Event *event) { IN_CONTEXT; if (event->stream) finish(event->stream, event->turn); return OK; }

int cuEventRecord(Event *event, Stream *stream) {
    IN_CONTEXT;
    NEED(event->device == DEVICE);
    event->stream = stream_of(stream), event->turn = turns + 1;
    return enqueue(NEW(Work, stream));
}
