/* Built for both CUDA and HIP, whose calls here differ only in their names. */
#include "gpu_memory.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#ifdef FOR_hip
#define VENDOR(cuda, hip) REAL(hip)
#else
#define VENDOR(cuda, hip) REAL(cuda)
#endif
#define BOTH(name) VENDOR("cu" name, "hip" name)

enum { ON_DEVICE = 1, POOL_RESERVED = 5, POOL_USED = 7, GRAPHS_RESERVED = 2 };
enum { SPARSE = 0x40, DEFERRED = 0x80 };

/* How the properties of a pool and of a block both begin. */
struct properties {
    int type, handle_types, location, id;
};

static bool trim_pools(void);

word allocate(struct args *args) {
    word result = memory_allocate(args, 0, args->at[1], current_context());
    if ((int)result != platform.out_of_memory) return result;
    return trim_pools() ? memory_allocate(args, 0, args->at[1], current_context()) : result;
}

word allocate_pitched(struct args *args) {
    word *address = (word *)args->at[0], *pitch = (word *)args->at[1];
    uint64_t least = product(args->at[2], args->at[3]);
    if (!memory_reserve(least)) return platform.out_of_memory;
    word result = forward(args);
    uint64_t padding = (int)result || !least ? 0 : *pitch * args->at[3] - least;
    if (!(int)result && !memory_reserve(padding)) {
        VENDOR("cuMemFree_v2", "hipFree")(*address);
        result = platform.out_of_memory;
    }
    if ((int)result)
        memory_release(least);
    else if (!memory_record(*address, least + padding, current_context()))
        memory_release(least + padding);
    return result;
}

uint64_t array_size(struct extent extent, uint64_t element, unsigned levels, unsigned flags) {
    uint64_t size = product(product(extent.width, MAX(extent.height, 1)), product(MAX(extent.depth, 1), element));
    return flags & (SPARSE | DEFERRED) ? 0 : levels > 1 ? size + size / (extent.height ? 3 : 1) : size;
}

word create_array(struct args *args, int dimensions, bool has_levels) {
    const size_t *sizes = (void *)args->at[1];
    if (!sizes) return forward(args);
    const unsigned *rest = (void *)(sizes + dimensions), format = rest[0];
    int bytes = format == 0x01 || format == 0x08 ? 1 : format == 0x03 || format == 0x0a || format == 0x20 ? 4 : 2;
    struct extent extent = {sizes[0], sizes[1], dimensions == 3 ? sizes[2] : 0};
    uint64_t size = array_size(extent, bytes * rest[1], has_levels ? args->at[2] : 1, dimensions == 3 ? rest[2] : 0);
    return memory_allocate(args, 0, size, current_context());
}

word report_memory(struct args *args, int free, int total) {
    refresh_pools();
    word result = forward(args);
    if (!(int)result) memory_clamp((uint64_t *)args->at[total], free < 0 ? NULL : (uint64_t *)args->at[free]);
    return result;
}

/* Pools are charged for what they have reserved, which is what the device has lost. Graphs share one more. */

static struct pool {
    struct pool *next;
    void *handle;
    uint64_t charged;
} graphs, *pools;
static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static struct table host_pools;
static atomic_bool graphs_allocate;

static uint64_t figure_of(struct pool *pool, int which) {
    uint64_t bytes = 0;
    if (pool == &graphs)
        BOTH("DeviceGetGraphMemAttribute")(0, GRAPHS_RESERVED, &bytes);
    else
        BOTH("MemPoolGetAttribute")(pool->handle, which, &bytes);
    return bytes;
}

/* False if it has grown by more than the slice has left. It is charged even so. */
static bool settle(struct pool *pool) {
    uint64_t reserved = figure_of(pool, POOL_RESERVED), before = pool->charged;
    bool fits = reserved <= before || memory_reserve(reserved - before);
    if (!fits) memory_force(reserved - before);
    if (reserved < before) memory_release(before - reserved);
    pool->charged = reserved;
    return fits;
}

static void settle_all(bool trims) {
    int mode = 2; /* Relaxed, so that another thread's capture is not disturbed. */
    if (!pools && !graphs_allocate) return;
    exchange_capture_mode(&mode);
    for (struct pool *pool = pools; pool; pool = pool->next) {
        if (trims) BOTH("MemPoolTrimTo")(pool->handle, (size_t)0);
        settle(pool);
    }
    if (graphs_allocate && trims) BOTH("DeviceGraphMemTrim")(0);
    if (graphs_allocate) settle(&graphs);
    exchange_capture_mode(&mode);
}

/* A pool shrinks by itself, when its program synchronizes. */
void refresh_pools(void) {
    if (pthread_mutex_trylock(&pools_lock)) return;
    settle_all(false);
    pthread_mutex_unlock(&pools_lock);
}

static bool trim_pools(void) {
    pthread_mutex_lock(&pools_lock);
    settle_all(true);
    pthread_mutex_unlock(&pools_lock);
    return pools || graphs_allocate;
}

static struct pool **link_to(void *handle) {
    struct pool **link = &pools;
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    return link;
}

word create_pool(struct args *args) {
    word result = forward(args);
    if (!(int)result && ((struct properties *)args->at[1])->location != ON_DEVICE)
        table_put(&host_pools, *(word *)args->at[0], 0, NULL);
    return result;
}

word destroy_pool(struct args *args) {
    pthread_mutex_lock(&pools_lock);
    struct pool **link = link_to((void *)args->at[0]), *pool = *link;
    word result = forward(args);
    if (!(int)result) table_take(&host_pools, args->at[0], NULL);
    if (!(int)result && pool) {
        memory_release(pool->charged);
        *link = pool->next;
        free(pool);
    }
    pthread_mutex_unlock(&pools_lock);
    return result;
}

static bool reserve_growth(struct pool *pool, uint64_t size) {
    uint64_t unused = pool->charged - MIN(figure_of(pool, POOL_USED), pool->charged), growth = size - MIN(size, unused);
    if (!memory_reserve(growth)) return false;
    pool->charged += growth;
    return true;
}

static word grow(struct args *args, struct pool *pool, void *stream) {
    if (!reserve_growth(pool, args->at[1]) && (settle_all(true), !reserve_growth(pool, args->at[1])))
        return platform.out_of_memory;
    word result = forward(args);
    if (settle(pool) || (int)result) return result;
    /* The driver rounded it up, past what was left. */
    VENDOR("cuMemFreeAsync", "hipFreeAsync")(*(word *)args->at[0], stream);
    streams.synchronize(stream);
    settle_all(true);
    return platform.out_of_memory;
}

word allocate_from_pool(struct args *args, int which, int stream_at, void *default_stream) {
    void *stream = (void *)args->at[stream_at] ?: default_stream, *handle = which < 0 ? NULL : (void *)args->at[which];
    if (streams.is_capturing(stream)) return add_allocation_node(args);
    if (which < 0) BOTH("DeviceGetMemPool")(&handle, 0);
    if (!handle || table_get(&host_pools, (word)handle, NULL)) return forward(args);
    pthread_mutex_lock(&pools_lock);
    struct pool **link = link_to(handle);
    if (!*link && (*link = calloc(1, sizeof **link))) (*link)->handle = handle;
    word result = *link ? grow(args, *link, stream) : (word)platform.out_of_memory;
    pthread_mutex_unlock(&pools_lock);
    return result;
}

word add_allocation_node(struct args *args) {
    graphs_allocate = true;
    return forward(args);
}

/* A graph takes its memory when it is uploaded, so that is done first, while it can still be refused. */
word launch_graph(struct args *args, void *default_stream) {
    void *stream = (void *)args->at[1] ?: default_stream;
    bool fits = true;
    if (graphs_allocate && !streams.is_capturing(stream)) {
        pthread_mutex_lock(&pools_lock);
        BOTH("GraphUpload")(args->at[0], stream);
        if (!(fits = settle(&graphs))) settle_all(true);
        pthread_mutex_unlock(&pools_lock);
    }
    return fits ? launch_on(args, stream) : (word)platform.out_of_memory;
}

/* Virtual memory management. A block lives until its last handle is released and its last mapping is gone. */

struct block {
    uint64_t size;
    atomic_int users;
};
static struct table handles, mappings;

static void use(struct table *table, word key, uint64_t size, struct block *block) {
    block->users += table_put(table, key, size, block);
}

static void stop_using(struct block *block) {
    if (--block->users) return;
    memory_release(block->size);
    free(block);
}

word create_block(struct args *args) {
    const struct properties *about = (void *)args->at[2];
    if (!about || about->location != ON_DEVICE) return forward(args);
    struct block *block = malloc(sizeof *block);
    if (!block || !memory_reserve(args->at[1])) return free(block), platform.out_of_memory;
    *block = (struct block){args->at[1], 1};
    word result = forward(args);
    if (!(int)result) use(&handles, *(word *)args->at[0], 0, block);
    stop_using(block);
    return result;
}

word retain_block(struct args *args) {
    struct entry mapping;
    word result = forward(args);
    if (!(int)result && table_get(&mappings, args->at[1], &mapping) && mapping.data)
        use(&handles, *(word *)args->at[0], 0, mapping.data);
    return result;
}

word release_block(struct args *args) {
    struct entry handle;
    bool is_known = table_take(&handles, args->at[0], &handle);
    word result = forward(args);
    if (is_known && (int)result) use(&handles, handle.key, 0, handle.data);
    if (is_known) stop_using(handle.data);
    return result;
}

word map_block(struct args *args) {
    struct entry handle;
    word result = forward(args);
    if (!(int)result && table_get(&handles, args->at[3], &handle))
        use(&mappings, args->at[0], args->at[1], handle.data);
    else if (!(int)result)
        table_put(&mappings, args->at[0], args->at[1], NULL);
    return result;
}

word unmap_blocks(struct args *args) {
    struct entry mapping;
    word result = forward(args), end = args->at[0] + args->at[1];
    for (word at = args->at[0]; !(int)result && at < end && table_take(&mappings, at, &mapping); at += mapping.size)
        if (mapping.data) stop_using(mapping.data);
    return result;
}
