/* A device with one engine, which all processes share. It runs commands in the order that they come, by the clock. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define TOTAL (8ULL << 30)
#define GRAIN (32ULL << 20) /* By which pools grow. */

typedef struct {
    _Atomic int64_t done_at;
    int is_capturing, is_spoiled;
} queue;

/* Tests set and read these. */
int64_t command_length = 1000, commands_run, memory_in_use, most_ahead;
queue default_queue, thread_queue, *last_marked;

static int64_t clock_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static queue *queue_of(const void *stream) {
    return (uintptr_t)stream == 2 ? &thread_queue : (uintptr_t)stream < 2 ? &default_queue : (queue *)stream;
}

static int run(const void *stream) {
    static _Atomic int64_t *free_at;
    if (!free_at) free_at = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_SHARED, open(getenv("STAND_IN"), O_RDWR), 0);
    if (queue_of(stream)->is_capturing) return 0;
    int64_t time = clock_now(), before = *free_at, end;
    do end = (before > time ? before : time) + command_length;
    while (!atomic_compare_exchange_weak(free_at, &before, end));
    queue_of(stream)->done_at = end;
    if (end - time > most_ahead) most_ahead = end - time;
    commands_run++;
    return 0;
}

static int mark(void *event, const void *stream) {
    last_marked = queue_of(stream);
    last_marked->is_spoiled |= last_marked->is_capturing;
    ((queue *)event)->done_at = last_marked->done_at;
    return 0;
}

static int is_done(const void *event) { return queue_of(event)->done_at <= clock_now(); }

int finish(const void *stream) {
    int64_t end = queue_of(stream)->done_at;
    queue_of(stream)->is_spoiled |= queue_of(stream)->is_capturing;
    return clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){end / 1000000000, end % 1000000000},
                           NULL);
}

int make_queue(void *made) { return *(queue **)made = calloc(1, sizeof(queue)), 0; }

/* A block's address is that of its size. */
static int take(void *address, uint64_t size, int refusal) {
    if (size > TOTAL - memory_in_use) return refusal;
    uint64_t *block = *(uint64_t **)address = malloc(sizeof size);
    memory_in_use += *block = size;
    return 0;
}

static int give_back(const void *address) {
    if (address) memory_in_use -= *(uint64_t *)address;
    return 0;
}

static int report(void *free, void *total) {
    if (free) *(uint64_t *)free = TOTAL - memory_in_use;
    return *(uint64_t *)total = TOTAL, 0;
}

typedef struct {
    uint64_t reserved, used;
    int is_on_host;
} pool;
pool default_pool, graph_pool;

static void resize(pool *own, uint64_t least) {
    uint64_t wanted = (least + GRAIN - 1) / GRAIN * GRAIN;
    memory_in_use += own->is_on_host ? 0 : wanted - own->reserved;
    own->reserved = wanted;
}

static int take_from(pool *own, void *address, uint64_t size, const void *stream) {
    uint64_t *block = *(uint64_t **)address = calloc(2, sizeof size);
    if (queue_of(stream)->is_capturing) return graph_pool.used += size, 0;
    block[0] = size, block[1] = (uintptr_t)own;
    if ((own->used += size) > own->reserved) resize(own, own->used);
    return 0;
}

static int give_back_to_pool(const void *address) {
    const uint64_t *block = address;
    if (block[1]) ((pool *)block[1])->used -= block[0];
    return 0;
}
