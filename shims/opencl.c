/* OpenCL, as a layer of the ICD loader. The numbers are places in the loader's table, and the standard's constants. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/shim.h"

#define ENTRIES 512
#define MOST_DEVICES 256

enum { GET_PLATFORMS = 0, GET_DEVICES = 2, DEVICE_INFO = 3, CREATE_CONTEXT = 4, RETAIN_EVENT = 43 };
enum { RELEASE_EVENT = 44, FLUSH = 46, ON_EVENT = 81, ON_DESTRUCTION = 83 };
enum { NOT_FOUND = -1, NO_MEMORY = -4, NO_RESOURCES = -5, INVALID_VALUE = -30 };
enum { COMPLETE = 0, RUNNING = 1 };
enum { TYPE = 0x1000, MAX_ALLOCATION = 0x1010, GLOBAL_MEMORY = 0x101F, NAME = 0x102B, PCI_INFO = 0x410F };
enum { NVIDIA_BUS = 0x4008, NVIDIA_SLOT = 0x4009, NVIDIA_DOMAIN = 0x400A, AMD_FREE_MEMORY = 0x4039 };
enum { CONTEXT_PLATFORM = 0x1084, ALL_TYPES = 0xFFFFFFFF, DEFAULT_TYPE = 1 };

const struct platform platform = {"opencl", {"libOpenCL"}, NO_MEMORY, NO_RESOURCES, NULL};

static function next[ENTRIES], layer[ENTRIES];
static bool is_probing;

static int info(void *device, unsigned what, size_t size, void *value) {
    return next[DEVICE_INFO](device, what, size, value, NULL);
}

/* Devices */

struct place {
    void *platform, *device;
    char name[256];
};

static unsigned all_devices(struct place *found) {
    void *platforms[32], *devices[MOST_DEVICES];
    unsigned count = 0, platform_count = 0;
    /* Through the loader, whose own list of platforms is not in its table. */
    REAL("clGetPlatformIDs")(32, platforms, &platform_count);
    for (unsigned n = 0, own; n < MIN(platform_count, 32); n++) {
        if (next[GET_DEVICES](platforms[n], (uint64_t)ALL_TYPES, MOST_DEVICES, devices, &own)) continue;
        for (unsigned m = 0; m < own && count < MOST_DEVICES; m++, count++) {
            found[count] = (struct place){platforms[n], devices[m], ""};
            info(devices[m], NAME, sizeof found->name - 1, found[count].name);
        }
    }
    return count;
}

/* A selector is NUMBER:NAME, among those of that name. A container sees fewer devices, and may name them otherwise. */
static const struct place *slices_device(void) {
    static struct place *_Atomic chosen;
    const char *selector = slice_device();
    struct place *all = chosen || !selector ? NULL : calloc(MOST_DEVICES, sizeof *all), *match = NULL;
    if (!all) return selector ? chosen : NULL;
    unsigned count = all_devices(all);
    int skip = 0;
    for (; *selector >= '0' && *selector <= '9'; selector++) skip = 10 * skip + *selector - '0';
    for (unsigned n = 0; n < count && skip >= 0; n++)
        if (!strcmp(all[n].name, selector + 1)) match = &all[n], skip--;
    if (match || count == 1) return chosen = match ?: all;
    complain("OpenCL does not offer this slice's device, %s. Install its driver here.", selector + 1);
    free(all);
    return NULL;
}

static const struct place *offered(void *on_platform, uint64_t types) {
    const struct place *own = slices_device();
    uint64_t type = 0;
    if (own) info(own->device, TYPE, sizeof type, &type);
    return own && (!on_platform || on_platform == own->platform) && (types & (type | DEFAULT_TYPE)) ? own : NULL;
}

static word get_devices(struct args *args) {
    void **devices = (void **)args->at[3];
    unsigned *count = (unsigned *)args->at[4];
    if (is_probing) return forward(args);
    if (devices ? !(unsigned)args->at[2] : !count) return INVALID_VALUE;
    const struct place *own = offered((void *)args->at[0], args->at[1]);
    if (count) *count = own != NULL;
    if (own && devices) *devices = own->device;
    return own ? 0 : NOT_FOUND;
}

static word fail(word where, int error) {
    if (where) *(int *)where = error;
    return 0;
}

static word context_from_type(struct args *args) {
    void *on_platform = NULL;
    for (word *property = (word *)args->at[0]; property && *property; property += 2)
        if (*property == CONTEXT_PLATFORM) on_platform = (void *)property[1];
    const struct place *own = offered(on_platform, args->at[1]);
    word (*create)() = (void *)next[CREATE_CONTEXT];
    return own ? create(args->at[0], 1, &own->device, args->at[2], args->at[3], args->at[4])
               : fail(args->at[4], NOT_FOUND);
}

static word device_info(struct args *args) {
    word result = forward(args);
    uint64_t *value = (uint64_t *)args->at[3];
    unsigned what = args->at[1];
    if ((int)result || !value || is_probing) return result;
    if (what == GLOBAL_MEMORY || what == MAX_ALLOCATION) memory_clamp(value, NULL);
    for (size_t n = 0; what == AMD_FREE_MEMORY && n < MIN(args->at[2] / sizeof *value, 2); n++) {
        uint64_t free = value[n] << 10;
        memory_clamp(NULL, &free);
        value[n] = free >> 10;
    }
    return result;
}

/* Commands */

static struct table held_back; /* User events that are not set, and the events and queues that wait for them. */
static atomic_int unset_events;

static void on_complete(void *event, int status, void *entered) {
    (void)status;
    queue_leave((ticket)entered);
    next[RELEASE_EVENT](event);
}

static void on_running(void *event, int status, void *unused) {
    (void)status, (void)unused;
    if (next[ON_EVENT](event, COMPLETE, on_complete, queue_enter_running())) queue_cancel();
}

static bool is_held_back(struct args *args, int waits) {
    bool is_held = unset_events && table_get(&held_back, args->at[0], NULL);
    word *list = (word *)args->at[waits + 1];
    for (unsigned n = 0; unset_events && list && n < (unsigned)args->at[waits]; n++)
        is_held |= table_get(&held_back, list[n], NULL);
    return is_held;
}

/* `waits` is the argument that counts the wait list. The list and the event follow it. */
static word enqueue(struct args *args, int waits, bool is_map) {
    /* What awaits a user event must not fill the bound, or the thread that would set that event might never go on. */
    bool is_held = is_held_back(args, waits);
    ticket entered = queue_enter();
    if (!entered) return is_map ? fail(args->at[waits + 3], NO_RESOURCES) : (word)NO_RESOURCES;
    if (is_held) queue_cancel();
    word event = 0, *given = (word *)args->at[waits + 2];
    args->at[waits + 2] = (word)&event;
    word result = forward(args);
    if (!event) {
        if (!is_held) queue_cancel();
        return result;
    }
    if (given) next[RETAIN_EVENT](*given = event);
    if (is_held) {
        table_put(&held_back, event, 0, NULL);
        if (!table_get(&held_back, args->at[0], NULL)) table_put(&held_back, args->at[0], 0, NULL);
        next[ON_EVENT](event, RUNNING, on_running, NULL);
    } else if (next[ON_EVENT](event, COMPLETE, on_complete, entered)) {
        on_complete((void *)event, 0, (void *)entered);
    }
    next[FLUSH](args->at[0]); /* Else a driver may keep the command back, and it would be charged meanwhile. */
    return result;
}

static word wait_for_events(struct args *args) {
    if (is_held_back(args, 1)) table_put(&held_back, args->at[0], 0, NULL);
    return forward(args);
}

static word create_user_event(struct args *args) {
    word event = forward(args);
    if (event && table_put(&held_back, event, 0, NULL)) unset_events++;
    return event;
}

static word set_user_event(struct args *args) {
    bool is_in_turn = queue_enter();
    word result = forward(args);
    if (!(int)result && table_take(&held_back, args->at[0], NULL) && --unset_events == 0) table_drop(&held_back, NULL);
    if (is_in_turn) queue_cancel();
    return result;
}

/* Memory */

static void on_destruction(void *object, void *size) {
    (void)object;
    memory_release((uint64_t)size);
}

static word create_buffer(struct args *args, uint64_t size, int error) {
    if (!memory_reserve(size)) return fail(args->at[error], NO_MEMORY);
    word object = forward(args);
    if (!object || next[ON_DESTRUCTION](object, on_destruction, size)) memory_release(size);
    return object;
}

static uint64_t image_size(const unsigned *format, uint64_t width, uint64_t height, uint64_t depth) {
    static const char channels[] = {1, 1, 2, 2, 3, 4, 4, 4, 1, 1, 2, 3, 4, 1, 2, 3, 4, 4, 4, 4};
    static const signed char bytes[] = {1, 2, 1, 2, -2, -2, -4, 1, 2, 4, 1, 2, 4, 2, 4, -4, -4}; /* Minus is packed. */
    if (!format) return 0;
    unsigned order = format[0] - 0x10B0, type = format[1] - 0x10D0;
    int each = type < sizeof bytes ? bytes[type] : 4;
    int pixel = each < 0 ? -each : each * (order < sizeof channels ? channels[order] : 4);
    return product(product(width, MAX(height, 1)), product(MAX(depth, 1), pixel));
}

static word create_image(struct args *args, int format) {
    enum { IMAGE_2D = 0x10F1, IMAGE_3D, ARRAY_2D, IMAGE_1D, ARRAY_1D };
    const struct {
        unsigned type;
        size_t width, height, depth, array_size, row_pitch, slice_pitch;
        unsigned levels, samples;
        void *made_from;
    } *about = (void *)args->at[format + 1];
    if (!about || about->made_from) return forward(args);
    uint64_t rows = about->type <= ARRAY_2D ? about->height : 1;
    bool is_array = about->type == ARRAY_2D || about->type == ARRAY_1D;
    uint64_t layers = is_array ? about->array_size : about->type == IMAGE_3D ? about->depth : 1;
    return create_buffer(args, image_size((void *)args->at[format], about->width, rows, layers), format + 3);
}

static word allocate_shared(struct args *args) {
    if (!memory_reserve(args->at[2])) return 0;
    word block = forward(args);
    if (!block || !memory_record(block, args->at[2], NULL)) memory_release(args->at[2]);
    return block;
}

static word free_shared(struct args *args) {
    memory_forget(args->at[1]);
    return forward(args);
}

static word enqueue_free(struct args *args) {
    word *blocks = (word *)args->at[2], has_own_function = args->at[3];
    for (unsigned n = 0; blocks && !has_own_function && n < (unsigned)args->at[1]; n++) memory_forget(blocks[n]);
    return enqueue(args, 5, false);
}

/* The layer */

#define COMMAND(X, place, name, waits) X(place, name, enqueue(&args, waits, false))
#define CALLS(X)                                                                     \
    X(2, clGetDeviceIDs, get_devices(&args))                                         \
    X(3, clGetDeviceInfo, device_info(&args))                                        \
    X(5, clCreateContextFromType, context_from_type(&args))                          \
    X(14, clCreateBuffer, create_buffer(&args, c, 4))                                \
    X(146, clCreateBufferWithProperties, create_buffer(&args, d, 5))                 \
    X(15, clCreateImage2D, create_buffer(&args, image_size((void *)c, d, e, 1), 7))  \
    X(16, clCreateImage3D, create_buffer(&args, image_size((void *)c, d, e, f), 9))  \
    X(96, clCreateImage, create_image(&args, 2))                                     \
    X(147, clCreateImageWithProperties, create_image(&args, 3))                      \
    X(124, clCreatePipe, create_buffer(&args, product((unsigned)c, (unsigned)d), 5)) \
    X(126, clSVMAlloc, allocate_shared(&args))                                       \
    X(127, clSVMFree, free_shared(&args))                                            \
    X(128, clEnqueueSVMFree, enqueue_free(&args))                                    \
    X(84, clCreateUserEvent, create_user_event(&args))                               \
    X(85, clSetUserEventStatus, set_user_event(&args))                               \
    X(63, clEnqueueWaitForEvents, wait_for_events(&args))                            \
    X(56, clEnqueueMapBuffer, enqueue(&args, 6, true))                               \
    X(57, clEnqueueMapImage, enqueue(&args, 8, true))                                \
    COMMAND(X, 48, clEnqueueReadBuffer, 6)                                           \
    COMMAND(X, 49, clEnqueueWriteBuffer, 6)                                          \
    COMMAND(X, 50, clEnqueueCopyBuffer, 6)                                           \
    COMMAND(X, 51, clEnqueueReadImage, 8)                                            \
    COMMAND(X, 52, clEnqueueWriteImage, 8)                                           \
    COMMAND(X, 53, clEnqueueCopyImage, 6)                                            \
    COMMAND(X, 54, clEnqueueCopyImageToBuffer, 6)                                    \
    COMMAND(X, 55, clEnqueueCopyBufferToImage, 6)                                    \
    COMMAND(X, 58, clEnqueueUnmapMemObject, 3)                                       \
    COMMAND(X, 59, clEnqueueNDRangeKernel, 6)                                        \
    COMMAND(X, 60, clEnqueueTask, 2)                                                 \
    COMMAND(X, 61, clEnqueueNativeKernel, 7)                                         \
    COMMAND(X, 86, clEnqueueReadBufferRect, 11)                                      \
    COMMAND(X, 87, clEnqueueWriteBufferRect, 11)                                     \
    COMMAND(X, 88, clEnqueueCopyBufferRect, 10)                                      \
    COMMAND(X, 102, clEnqueueFillBuffer, 6)                                          \
    COMMAND(X, 103, clEnqueueFillImage, 5)                                           \
    COMMAND(X, 104, clEnqueueMigrateMemObjects, 4)                                   \
    COMMAND(X, 105, clEnqueueMarkerWithWaitList, 1)                                  \
    COMMAND(X, 106, clEnqueueBarrierWithWaitList, 1)                                 \
    COMMAND(X, 129, clEnqueueSVMMemcpy, 5)                                           \
    COMMAND(X, 130, clEnqueueSVMMemFill, 5)                                          \
    COMMAND(X, 131, clEnqueueSVMMap, 5)                                              \
    COMMAND(X, 132, clEnqueueSVMUnmap, 2)                                            \
    COMMAND(X, 139, clEnqueueSVMMigrateMem, 5)

#define DEFINE(place, name, handled)             \
    static word layer_##name(PARAMETERS) {       \
        struct call call = {#name, next[place]}; \
        struct args args = ARGS_OF(&call);       \
        return handled;                          \
    }
#define INSTALL(place, name, handled) \
    if (next[place]) layer[place] = (void *)layer_##name;
CALLS(DEFINE)

EXPORT int clGetLayerInfo(unsigned what, size_t size, unsigned *value, size_t *needed) {
    if (what != 0x4240 || (value && size < sizeof *value)) return INVALID_VALUE;
    if (value) *value = 100;
    if (needed) *needed = sizeof *value;
    return 0;
}

EXPORT int clInitLayer(unsigned count, const function *beneath, unsigned *own_count, function **own) {
    /* A program with two loaders would send each one's calls round through the other. */
    if (next[GET_DEVICES] && next[GET_DEVICES] != beneath[GET_DEVICES])
        complain("This program has two OpenCL loaders.");
    count = MIN(count, ENTRIES);
    if (!next[GET_DEVICES]) {
        memcpy(next, beneath, count * sizeof *next);
        memcpy(layer, beneath, count * sizeof *layer);
        CALLS(INSTALL)
    }
    *own_count = count, *own = layer;
    return 0;
}

EXPORT int clInitLayerWithProperties(unsigned count, const function *beneath, unsigned *own_count, function **own) {
    return clInitLayer(count, beneath, own_count, own);
}

EXPORT int clDeinitLayer(void) { return 0; }

/* The shim is preloaded too. That keeps it among the layers, whatever has become of the environment. */
__attribute__((constructor)) static void join_layers(void) {
    const char *others = getenv("OPENCL_LAYERS") ?: "";
    char *all;
    Dl_info own;
    if (!dladdr(&platform, &own) || strstr(others, own.dli_fname)) return;
    if (asprintf(&all, "OPENCL_LAYERS=%s%s%s", own.dli_fname, *others ? ":" : "", others) > 0) putenv(all);
}

/* A loader that was built without layers skips this one. Its program is refused rather than left unheld. */
EXPORT int clGetDeviceIDs(void *on_platform, uint64_t type, unsigned room, void *devices, unsigned *count) {
    int result = REAL("clGetDeviceIDs")(on_platform, type, room, devices, count);
    if (result || next[GET_DEVICES]) return result;
    complain("This program's libOpenCL has no layers, so it cannot be held to its slice. Use ocl-icd 2.3 or later.");
    if (count) *count = 0;
    return NOT_FOUND;
}

int64_t vnpu_probe(int index, struct device *device) {
    static struct place all[MOST_DEVICES];
    unsigned platforms = 0, place[4] = {0}, slot = 0;
    is_probing = true;
    REAL("clGetPlatformIDs")(0, NULL, &platforms);
    if (platforms && !next[GET_DEVICES]) complain("This libOpenCL has no layers. Use ocl-icd 2.3 or later.");
    int count = next[GET_DEVICES] ? all_devices(all) : 0, alike = 0;
    if (index >= count) return count;
    void *own = all[index].device;
    for (int n = 0; n < index; n++) alike += !strcmp(all[n].name, all[index].name);
    info(own, GLOBAL_MEMORY, sizeof device->memory, &device->memory);
    memcpy(device->model, all[index].name, sizeof device->model);
    snprintf(device->selector, sizeof device->selector, "%d:%s", alike, device->model);
    bool is_placed = !info(own, PCI_INFO, sizeof place, place);
    if (!is_placed && !info(own, NVIDIA_BUS, 4, &place[1]) && !info(own, NVIDIA_SLOT, 4, &slot)) {
        info(own, NVIDIA_DOMAIN, 4, &place[0]);
        place[2] = slot >> 3, place[3] = slot & 7, is_placed = true;
    }
    if (is_placed)
        snprintf(device->address, sizeof device->address, "%04x:%02x:%02x.%x", place[0], place[1], place[2], place[3]);
    return count;
}
