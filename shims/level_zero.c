/* Intel's Level Zero, above its loader. */
#include <stdio.h>

#include "core/shim.h"

enum { NOT_READY = 1, DEVICE_LOST = 0x70000001, NO_MEMORY = 0x70000003 };
enum { MEMORY_PROPERTIES = 0x7, POOL_DESCRIPTION = 0x10, EVENT_DESCRIPTION, FENCE_DESCRIPTION, PCI = 0x10008 };
enum { HOST_VISIBLE = 1, HOST_SCOPE = 4 };

const struct platform platform = {"level-zero", {"libze_loader"}, NO_MEMORY, DEVICE_LOST, NULL};

struct description {
    int type;
    void *next;
    unsigned fields[4];
};

struct memory_properties {
    int type;
    void *next;
    unsigned flags, clock, width;
    uint64_t size;
    char name[256];
};

/* Queues. A fence of the shim's own follows an empty list, if the program has brought one to wait for itself. */

static void *create_fence(void *queue) {
    void *fence = NULL;
    REAL("zeFenceCreate")(queue, &(struct description){.type = FENCE_DESCRIPTION}, &fence);
    return fence;
}

static bool is_passed(void *fence) { return REAL("zeFenceQueryStatus")(fence) != NOT_READY; }

static void destroy_fence(void *fence) { REAL("zeFenceDestroy")(fence); }

static const struct marker_kind fences = {create_fence, is_passed, destroy_fence};
static struct table empty_lists;

static word create_queue(struct args *args) {
    word result = forward(args);
    if ((int)result) return result;
    void *list = NULL;
    struct description like = {.type = 0xf, .fields = {((struct description *)args->at[2])->fields[0]}};
    if (!REAL("zeCommandListCreate")(args->at[0], args->at[1], &like, &list) && !REAL("zeCommandListClose")(list))
        table_put(&empty_lists, *(word *)args->at[3], 0, list);
    return result;
}

static word destroy_queue(struct args *args) {
    struct entry empty;
    markers_forget();
    if (table_take(&empty_lists, args->at[0], &empty)) REAL("zeCommandListDestroy")(empty.data);
    return forward(args);
}

static word execute(struct args *args) {
    ticket entered = queue_enter();
    if (!entered) return DEVICE_LOST;
    struct entry empty;
    void *queue = (void *)args->at[0], *fence = marker_take(&fences, queue);
    if (fence) REAL("zeFenceReset")(fence);
    bool is_marked = fence && !args->at[3];
    if (is_marked) args->at[3] = (word)fence;
    word result = forward(args);
    if (!(int)result && fence && !is_marked && table_get(&empty_lists, (word)queue, &empty))
        is_marked = !REAL("zeCommandQueueExecuteCommandLists")(queue, 1, &empty.data, fence);
    if (!(int)result && is_marked) return marker_watch(&fences, queue, fence, queue, entered), result;
    if (fence) destroy_fence(fence);
    if ((int)result) return queue_cancel(), result;
    REAL("zeCommandQueueSynchronize")(queue, UINT64_MAX);
    return queue_leave(entered), result;
}

/* Immediate lists, on which a command runs as it is appended. Each event has a pool to itself. */

static struct table immediate_lists, pools_of_events;

static void *create_event(void *context) {
    void *pool = NULL, *event = NULL;
    struct description one = {POOL_DESCRIPTION, NULL, {HOST_VISIBLE, 1}},
                       first = {EVENT_DESCRIPTION, NULL, {0, HOST_SCOPE}};
    if (REAL("zeEventPoolCreate")(context, &one, 0, NULL, &pool)) return NULL;
    if (REAL("zeEventCreate")(pool, &first, &event)) return REAL("zeEventPoolDestroy")(pool), NULL;
    table_put(&pools_of_events, (word)event, 0, pool);
    return event;
}

static bool is_signalled(void *event) { return REAL("zeEventQueryStatus")(event) != NOT_READY; }

static void destroy_event(void *event) {
    struct entry pool;
    REAL("zeEventDestroy")(event);
    if (table_take(&pools_of_events, (word)event, &pool)) REAL("zeEventPoolDestroy")(pool.data);
}

static const struct marker_kind events = {create_event, is_signalled, destroy_event};

static word create_immediate(struct args *args) {
    word result = forward(args);
    if (!(int)result) table_put(&immediate_lists, *(word *)args->at[3], 0, (void *)args->at[0]);
    return result;
}

static word destroy_list(struct args *args) {
    table_take(&immediate_lists, args->at[0], NULL);
    return forward(args);
}

/* `signal` is the argument for the event that the command sets. If the program uses that, the shim's own follows it. */
static word append(struct args *args, int signal) {
    struct entry list;
    if (!table_get(&immediate_lists, args->at[0], &list)) return forward(args);
    ticket entered = queue_enter();
    if (!entered) return DEVICE_LOST;
    void *event = marker_take(&events, list.data);
    if (event) REAL("zeEventHostReset")(event);
    bool is_marked = event && !args->at[signal];
    if (is_marked) args->at[signal] = (word)event;
    word result = forward(args);
    if (!(int)result && event && !is_marked)
        is_marked = !REAL("zeCommandListAppendBarrier")(args->at[0], event, 0, NULL);
    if (!(int)result && is_marked) return marker_watch(&events, list.data, event, (void *)args->at[0], entered), result;
    if (event) destroy_event(event);
    return queue_cancel(), result;
}

WRAP(zeCommandQueueCreate, create_queue)
WRAP(zeCommandQueueDestroy, destroy_queue)
WRAP(zeCommandQueueExecuteCommandLists, execute)
WRAP(zeCommandListCreateImmediate, create_immediate)
WRAP(zeCommandListDestroy, destroy_list)
WRAP(zeContextDestroy, destroy_owner)
WRAP(zeCommandListImmediateAppendCommandListsExp, append, 3)
WRAP(zeCommandListAppendLaunchKernel, append, 3)
WRAP(zeCommandListAppendLaunchCooperativeKernel, append, 3)
WRAP(zeCommandListAppendLaunchKernelIndirect, append, 3)
WRAP(zeCommandListAppendLaunchMultipleKernelsIndirect, append, 5)
WRAP(zeCommandListAppendMemoryCopy, append, 4)
WRAP(zeCommandListAppendMemoryFill, append, 5)
WRAP(zeCommandListAppendMemoryCopyRegion, append, 9)
WRAP(zeCommandListAppendMemoryCopyFromContext, append, 5)
WRAP(zeCommandListAppendImageCopy, append, 3)
WRAP(zeCommandListAppendImageCopyRegion, append, 5)
WRAP(zeCommandListAppendImageCopyToMemory, append, 4)
WRAP(zeCommandListAppendImageCopyFromMemory, append, 4)
WRAP(zeCommandListAppendImageCopyToMemoryExt, append, 6)
WRAP(zeCommandListAppendImageCopyFromMemoryExt, append, 6)

/* Memory */

static word allocate(struct args *args, int size, int address) {
    return memory_allocate(args, address, args->at[size], (void *)args->at[0]);
}

static word create_physical(struct args *args) {
    const struct {
        int type;
        void *next;
        unsigned flags;
        size_t size;
    } *about = (void *)args->at[2];
    return memory_allocate(args, 3, about && !(about->flags & 2) ? about->size : 0, (void *)args->at[0]);
}

static word report_properties(struct args *args) {
    struct memory_properties *each = (void *)args->at[2];
    uint64_t left = UINT64_MAX;
    word result = forward(args);
    memory_clamp(&left, NULL);
    for (unsigned n = 0; !(int)result && each && n < *(unsigned *)args->at[1]; n++)
        left -= each[n].size = MIN(each[n].size, left);
    return result;
}

static word report_state(struct args *args) {
    word result = forward(args);
    uint64_t *free = (uint64_t *)args->at[1] + 3;
    if (!(int)result) memory_clamp(free + 1, free);
    return result;
}

WRAP(zeMemAllocDevice, allocate, 2, 5)
WRAP(zeMemAllocShared, allocate, 3, 6)
WRAP(zeMemFree, memory_free, 1)
WRAP(zeMemFreeExt, memory_free, 2)
WRAP(zePhysicalMemCreate, create_physical)
WRAP(zePhysicalMemDestroy, memory_free, 1)
WRAP(zeDeviceGetMemoryProperties, report_properties)
WRAP(zesMemoryGetState, report_state)

int64_t vnpu_probe(int index, struct device *device) {
    void *drivers[8], *devices[64];
    unsigned driver_count = 8, count = 0, error = REAL("zeInit")(0) ?: REAL("zeDriverGet")(&driver_count, drivers);
    if (error) return -(int64_t)error;
    for (unsigned n = 0, own; n < driver_count && (own = 64 - count); n++)
        if (!REAL("zeDeviceGet")(drivers[n], &own, devices + count)) count += own;
    if ((unsigned)index >= count) return count;
    struct memory_properties memories[8];
    unsigned memory_count = 8;
    for (int n = 0; n < 8; n++) memories[n] = (struct memory_properties){.type = MEMORY_PROPERTIES};
    if (!REAL("zeDeviceGetMemoryProperties")(devices[index], &memory_count, memories))
        while (memory_count--) device->memory += memories[memory_count].size;
    struct {
        struct description at;
        int64_t speed[2];
    } pci = {.at.type = PCI};
    unsigned *at = pci.at.fields;
    if (!REAL("zeDevicePciGetPropertiesExt")(devices[index], &pci))
        snprintf(device->address, sizeof device->address, "%04x:%02x:%02x.%x", at[0], at[1], at[2], at[3]);
    snprintf(device->selector, sizeof device->selector, "%d", index);
    return count;
}
