/* Preloaded into each worker. It counts the engine's large blocks, and puts those of a call into memory that the
 * caller has mapped too, so that outputs need no copy. vnpu/card/memory.py drives it.
 *
 * RLIMIT_DATA does not count shared memory. So an untouched private mapping, the ballast, is kept as large as the
 * heaps' pages, less those that are lent to clients. No bookkeeping lies where a client can write. */

#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define CHUNK ((size_t)32 << 10) /* wire.heap.LARGE */
#define PAGE ((size_t)4096)
#define MOST_HEAPS 128

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
void __libc_free(void *);

struct chunk {
    uint32_t length;  /* In chunks, of the block that starts here. */
    uint32_t call;    /* Which made the block, until it is claimed as an output. */
    bool is_resident; /* In the shared file. */
    bool is_private;  /* The block has been taken out of the client's reach. */
};

struct heap {
    char *start;
    size_t offset, count, top; /* Where it starts in the file; its chunks; the first that was never used. */
    size_t blocks;
    int file;
    bool is_closed;
    struct chunk *chunks;
};

/* Bytes in large blocks: now, at most, and when one was last refused, with that one. */
EXPORT int64_t vnpu_held, vnpu_peak, vnpu_wanted;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct heap heaps[MOST_HEAPS];
static size_t heaps_ever, resident, lent, ballast_size;
static void *ballast;
static uint32_t calls;
static __thread __attribute__((tls_model("initial-exec"))) struct {
    struct heap *heap;
    uint32_t number;
} call;

static void count(int64_t change) {
    int64_t held = __atomic_add_fetch(&vnpu_held, change, __ATOMIC_RELAXED);
    if (held > vnpu_peak) vnpu_peak = held;
}

static size_t large_size(void *block) {
    size_t size = malloc_usable_size(block);
    return size >= CHUNK ? size : 0;
}

static void *counted(void *block, size_t asked) {
    size_t size = large_size(block);
    if (size) count(size);
    if (!block && asked) vnpu_wanted = vnpu_held + (asked < INT64_MAX / 2 ? asked : INT64_MAX / 2);
    return block;
}

/* The rest of this file's static functions hold the lock. */

static bool weigh(size_t more) {
    size_t size = PAGE + (resident + more > lent ? resident + more - lent : 0);
    if (size == ballast_size) return true;
    void *moved = ballast ? mremap(ballast, ballast_size, size, MREMAP_MAYMOVE)
                          : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (moved == MAP_FAILED) return false;
    ballast = moved, ballast_size = size;
    return true;
}

static void forget_pages(struct heap *heap, size_t first, size_t end) {
    for (size_t at = first; at < end; at++) {
        resident -= CHUNK * heap->chunks[at].is_resident;
        heap->chunks[at].is_resident = false;
    }
}

/* Freed pages are kept, since faulting them in again would slow every call. This gives them to the kernel. */
static bool trim(void) {
    size_t before = resident;
    for (struct heap *heap = heaps; heap < heaps + heaps_ever; heap++) {
        for (size_t at = 0, end; heap->start && !heap->is_closed && at < heap->top; at = end) {
            end = at + heap->chunks[at].length;
            if (end > at) continue;
            while (end < heap->top && !heap->chunks[end].length) end++;
            if (!madvise(heap->start + at * CHUNK, (end - at) * CHUNK, MADV_REMOVE)) forget_pages(heap, at, end);
        }
    }
    weigh(0);
    return resident < before;
}

static size_t first_fit(struct heap *heap, size_t length) {
    size_t first = 0;
    for (size_t at = 0; at < heap->top && at - first < length;) {
        if (heap->chunks[at].length) {
            first = at += heap->chunks[at].length;
        } else {
            at++;
        }
    }
    return first;
}

static void *take(struct heap *heap, size_t length) {
    size_t first = first_fit(heap, length), fresh = 0;
    if (first + length > heap->count) return NULL;
    for (size_t at = first; at < first + length; at++) fresh += CHUNK * !heap->chunks[at].is_resident;
    if (fresh && !weigh(fresh)) return NULL;
    for (size_t at = first; at < first + length; at++) heap->chunks[at].is_resident = true;
    heap->chunks[first].length = length, heap->chunks[first].call = call.number;
    resident += fresh, heap->blocks++;
    if (first + length > heap->top) heap->top = first + length;
    count(length * CHUNK);
    return heap->start + first * CHUNK;
}

static bool map_block(struct heap *heap, size_t first, int how) {
    size_t size = heap->chunks[first].length * CHUNK, offset = heap->offset + first * CHUNK;
    return mmap(heap->start + first * CHUNK, size, PROT_READ | PROT_WRITE, how | MAP_FIXED, heap->file, offset) !=
           MAP_FAILED;
}

/* Another thread may be using it, so it is copied on write, where it lies. */
static bool make_private(struct heap *heap, size_t first) {
    struct chunk *block = &heap->chunks[first];
    forget_pages(heap, first, first + block->length);
    weigh(0);
    if (!map_block(heap, first, MAP_PRIVATE)) return false;
    for (size_t at = 0; at < block->length * CHUNK; at += PAGE) {
        __atomic_fetch_or((volatile char *)heap->start + first * CHUNK + at, 0, __ATOMIC_RELAXED);
    }
    return block->is_private = true;
}

static void unmap_if_unused(struct heap *heap) {
    if (!heap->is_closed || heap->blocks) return;
    char *start = heap->start;
    __atomic_store_n(&heap->start, NULL, __ATOMIC_RELEASE);
    munmap(start, heap->count * CHUNK);
    close(heap->file);
    __libc_free(heap->chunks);
}

static struct heap *heap_of(char *block) {
    for (struct heap *heap = heaps; heap < heaps + heaps_ever; heap++) {
        char *start = __atomic_load_n(&heap->start, __ATOMIC_ACQUIRE);
        if (start && (size_t)(block - start) < heap->count * CHUNK) return heap;
    }
    return NULL;
}

/* False if it is the C library's. */
static bool give_back(char *block) {
    if ((uintptr_t)block % PAGE || !heaps_ever) return false;
    pthread_mutex_lock(&lock);
    struct heap *heap = heap_of(block);
    if (heap) {
        size_t first = (block - heap->start) / CHUNK;
        struct chunk *chunk = &heap->chunks[first];
        count(-(int64_t)(chunk->length * CHUNK));
        if (!chunk->is_private || map_block(heap, first, MAP_SHARED)) chunk->length = chunk->is_private = 0;
        chunk->call = 0, heap->blocks--;
        unmap_if_unused(heap);
    }
    pthread_mutex_unlock(&lock);
    return heap;
}

EXPORT bool vnpu_trim(void) {
    pthread_mutex_lock(&lock);
    bool has_gained = trim();
    pthread_mutex_unlock(&lock);
    return has_gained;
}

#define WITH_ROOM(attempt, size)                           \
    ({                                                     \
        void *got = attempt;                               \
        if (!got && (size) > 0 && vnpu_trim()) got = attempt;  \
        counted(got, size);                                \
    })

EXPORT void *malloc(size_t size) { return WITH_ROOM(__libc_malloc(size), size); }

EXPORT void *calloc(size_t number, size_t size) { return WITH_ROOM(__libc_calloc(number, size), (size_t)(number * size)); }

/* Every tensor of ONNX Runtime's is asked for with an alignment. */
EXPORT void *memalign(size_t alignment, size_t size) {
    void *block = NULL;
    if (call.heap && size >= CHUNK && size / CHUNK < call.heap->count && alignment <= PAGE) {
        pthread_mutex_lock(&lock);
        block = take(call.heap, (size + CHUNK - 1) / CHUNK);
        pthread_mutex_unlock(&lock);
    }
    return block ?: WITH_ROOM(__libc_memalign(alignment, size), size);
}

EXPORT void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }

/* ONNX Runtime never resizes a tensor, so the block is not a heap's. */
EXPORT void *realloc(void *block, size_t size) {
    size_t before = large_size(block);
    if (before) count(-(int64_t)before);
    void *moved = WITH_ROOM(__libc_realloc(block, size), size);
    if (!moved && size) count(before);
    return moved;
}

EXPORT void free(void *block) {
    if (!block || give_back(block)) return;
    size_t size = large_size(block);
    if (size) count(-(int64_t)size);
    __libc_free(block);
}

EXPORT int posix_memalign(void **block, size_t alignment, size_t size) {
    if (!alignment || alignment % sizeof(void *) || alignment & (alignment - 1)) return EINVAL;
    void *got = memalign(alignment, size);
    if (got) *block = got;
    return got ? 0 : ENOMEM;
}

/* The heap takes over the file, and its part from `offset` on, which is mapped at `start`. */
EXPORT struct heap *vnpu_open(int file, size_t offset, char *start, size_t size) {
    struct chunk *chunks = __libc_calloc(size / CHUNK, sizeof *chunks);
    pthread_mutex_lock(&lock);
    struct heap *heap = heaps;
    while (heap < heaps + MOST_HEAPS && heap->start) heap++;
    if (chunks && heap < heaps + MOST_HEAPS) {
        *heap = (struct heap){.start = start, .offset = offset, .count = size / CHUNK, .file = file, .chunks = chunks};
        if (heap == heaps + heaps_ever) heaps_ever++;
    } else {
        __libc_free(chunks), heap = NULL;
    }
    pthread_mutex_unlock(&lock);
    return heap;
}

/* Call it before the lent blocks are freed. Their pages stay, since the client may still have arrays there. */
EXPORT void vnpu_close(struct heap *heap) {
    pthread_mutex_lock(&lock);
    trim();
    forget_pages(heap, 0, heap->top);
    weigh(0);
    heap->is_closed = true;
    unmap_if_unused(heap);
    pthread_mutex_unlock(&lock);
}

EXPORT void vnpu_begin_call(struct heap *heap) {
    while (!(call.number = __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED))) continue;
    call.heap = heap;
}

/* An output's size in the heap, or 0 unless it is a block of this thread's call that is not yet claimed. */
EXPORT size_t vnpu_claim(char *block) {
    size_t offset = block - call.heap->start;
    if (offset % CHUNK || offset / CHUNK >= call.heap->count) return 0;
    struct chunk *chunk = &call.heap->chunks[offset / CHUNK];
    if (chunk->call != call.number) return 0;
    chunk->call = 0;
    return chunk->length * CHUNK;
}

/* What the engine keeps, such as a scratch buffer, will serve other clients' calls. This one must not reach it. */
EXPORT void vnpu_end_call(void) {
    struct heap *heap = call.heap;
    call.heap = NULL;
    pthread_mutex_lock(&lock);
    for (size_t at = 0; at < heap->top; at += heap->chunks[at].length ?: 1) {
        if (heap->chunks[at].call != call.number) continue;
        heap->chunks[at].call = 0;
        if (!make_private(heap, at) && !(trim() && make_private(heap, at))) abort();
    }
    pthread_mutex_unlock(&lock);
}

/* Lent outputs are the client's memory, and not the slice's. Less than 0 takes them back. */
EXPORT void vnpu_lend(int64_t size) {
    pthread_mutex_lock(&lock);
    lent += size;
    __atomic_sub_fetch(&vnpu_held, size, __ATOMIC_RELAXED);
    if (!weigh(0)) trim();
    pthread_mutex_unlock(&lock);
}
