/* A slice's memory, over all of its programs. It is reserved before the driver is asked, and given back on failure. */
#include "core.h"

#define LARGEST (1ULL << 56) /* Past any device, and small enough that no sum of these overflows. */
#define ATTEMPTS 200

static struct table allocations;

uint64_t product(uint64_t a, uint64_t b) {
    uint64_t result;
    return __builtin_mul_overflow(a, b, &result) ? LARGEST : MIN(result, LARGEST);
}

/* A program adds to `held` before it clears `wanted`, so reading them in the other order misses nothing. */
static int64_t sum_held(int64_t *wanted) {
    int64_t held = *wanted = 0;
    for (struct slot *slot = slice.page->slots; slot < slice.page->slots + SLOTS; slot++) {
        *wanted += slot->wanted;
        held += slot->held;
    }
    return held;
}

/* Each says what it wants and then looks, so two that race cannot both miss the other. Both may have to try again. */
bool memory_reserve(uint64_t size) {
    if (!slice_attach()) return false;
    for (int attempt = 0; attempt < ATTEMPTS && size < LARGEST; attempt++) {
        pthread_mutex_lock(&slice.lock);
        slice.slot->wanted = size;
        int64_t wanted, left = slice.page->memory - sum_held(&wanted);
        bool is_counting = slice.page->is_counting && !slice.has_hung_up;
        bool fits = !size || (wanted <= left && !is_counting);
        if (fits) slice.slot->held += size;
        slice.slot->wanted = 0;
        pthread_mutex_unlock(&slice.lock);
        if (fits) return true;
        if ((int64_t)size > left) break;
        pause_for(is_counting ? 10 * MILLISECOND : now() % (100 * MICROSECOND));
    }
    slice.page->memory_refusals++;
    return false;
}

static void add(int64_t size) {
    if (!slice.page) return; /* A child of fork may free what its parent has. */
    pthread_mutex_lock(&slice.lock);
    slice.slot->held = MAX(slice.slot->held + size, 0);
    pthread_mutex_unlock(&slice.lock);
}

void memory_force(uint64_t size) { add(MIN(size, LARGEST)); }

void memory_release(uint64_t size) { add(-MIN(size, LARGEST)); }

void memory_clamp(uint64_t *total, uint64_t *free) {
    int64_t wanted, limit = slice_attach() ? slice.page->memory : 0, held = limit ? sum_held(&wanted) : 0;
    if (total) *total = MIN(*total, (uint64_t)limit);
    if (free) *free = MIN(*free, (uint64_t)MAX(limit - held, 0));
}

bool memory_record(word handle, uint64_t size, void *owner) { return table_put(&allocations, handle, size, owner); }

void memory_forget(word handle) {
    struct entry found;
    if (table_take(&allocations, handle, &found)) memory_release(found.size);
}

void memory_release_all(void *owner) { memory_release(table_drop(&allocations, owner)); }

word memory_allocate(struct args *args, int handle, uint64_t size, void *owner) {
    if (!memory_reserve(size)) return platform.out_of_memory;
    word result = forward(args), *made = (word *)args->at[handle];
    if ((int)result || !made || !memory_record(*made, size, owner)) memory_release(size);
    return result;
}

/* It is forgotten first, since another thread may be given the same address at once. An unknown one is passed on. */
word memory_free(struct args *args, int handle) {
    struct entry found;
    bool is_known = table_take(&allocations, args->at[handle], &found);
    word result = forward(args);
    if (is_known && (int)result)
        memory_record(found.key, found.size, found.data);
    else if (is_known)
        memory_release(found.size);
    return result;
}

word destroy_owner(struct args *args) {
    markers_forget();
    word result = forward(args);
    if (!(int)result) memory_release_all((void *)args->at[0]);
    return result;
}
