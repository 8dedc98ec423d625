/* CUDA's driver API, and NVML. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu_memory.h"

enum { NO_MEMORY = 2, NO_DEVICE = 100, NOT_SUPPORTED = 801 };
enum { LEGACY_FORM = 1, PER_THREAD_FORM = 2 };

const struct platform platform = {"cuda", {"libcuda.so", "libnvidia-ml.so"}, NO_MEMORY, NO_DEVICE, refresh_pools};

void *current_context(void) {
    void *context = NULL;
    REAL("cuCtxGetCurrent")(&context);
    return context;
}

/* A launch script that names a GPU by its number means the first that it was given. One that hides them all may. */
static word initialize(struct args *args) {
    const char *asked = getenv("CUDA_VISIBLE_DEVICES"), *own = slice_device();
    if (!own) return NO_DEVICE;
    if (!asked || (*asked && *asked != '-' && strcmp(asked, own))) setenv("CUDA_VISIBLE_DEVICES", own, true);
    return forward(args);
}

static word launch_configured(struct args *args, void *default_stream) {
    const struct {
        unsigned sizes[7];
        void *stream;
    } *config = (void *)args->at[0];
    return launch_on(args, config && config->stream ? config->stream : default_stream);
}

static word refuse(struct args *args) {
    complain("%s needs several devices, and a slice has one.", args->call->name);
    return NOT_SUPPORTED;
}

static void *_Atomic primary_context;

static word retain_primary(struct args *args) {
    word result = forward(args);
    if (!(int)result) primary_context = *(void **)args->at[0];
    return result;
}

static word release_primary(struct args *args) {
    unsigned flags;
    int is_active = true;
    markers_forget();
    word result = forward(args);
    REAL("cuDevicePrimaryCtxGetState")((int)args->at[0], &flags, &is_active);
    if (!is_active) memory_release_all(primary_context);
    return result;
}

/* The runtime finds every call by cuGetProcAddress, which takes a plain name, a version and a form. */
struct lookup {
    const char *name;
    void *wrapper;
    int version, form;
} __attribute__((aligned(32)));
extern const struct lookup __start_lookups[] __attribute__((visibility("hidden")));
extern const struct lookup __stop_lookups[] __attribute__((visibility("hidden")));

/* A wrapper is given only if the driver's answer is the very function that it wraps, so a signature cannot differ. */
static word look_up(struct args *args) {
    word result = forward(args);
    const char *name = (char *)args->at[0];
    void **found = (void **)args->at[1];
    const struct lookup *match = NULL;
    bool is_wrapped = false;
    for (const struct lookup *each = __start_lookups; !(int)result && *found && each < __stop_lookups; each++) {
        if (strcmp(each->name, name)) continue;
        void *wrapped = NULL;
        REAL("cuGetProcAddress")(name, &wrapped, each->version, (uint64_t)each->form);
        /* A driver that lacks a later version or form answers with the one before, so the earliest is the true one. */
        if (wrapped == *found && (!match || each->version + each->form < match->version + match->form)) match = each;
        is_wrapped |= each->version < (int)args->at[2];
    }
    if (match)
        *found = match->wrapper;
    else if (is_wrapped)
        complain("This version of %s is not held to the slice. Update vnpu.", name);
    return result;
}

#define FORM(name, symbol, version, form, ...)                                                                      \
    WRAP(symbol, __VA_ARGS__)                                                                                       \
    __attribute__((used, section("lookups"))) static const struct lookup lookup_##symbol = {#name, symbol, version, \
                                                                                            form};
#define CALL(name, suffix, version, ...) FORM(name, name##suffix, version, LEGACY_FORM, __VA_ARGS__)
#define BOTH_FORMS(name, suffix, per_thread, version, ...)            \
    FORM(name, name##suffix, version, LEGACY_FORM, __VA_ARGS__, NULL) \
    FORM(name, name##suffix##per_thread, MAX(version, 7000), PER_THREAD_FORM, __VA_ARGS__, PER_THREAD)
#define ON_STREAM(name, suffix, version, stream) BOTH_FORMS(name, suffix, _ptsz, version, launch, stream)
#define ON_DEFAULT(name, suffix, version) BOTH_FORMS(name, suffix, _ptds, version, launch, NO_STREAM)

CALL(cuInit, , 2000, initialize)
CALL(cuGetProcAddress, , 11030, look_up)
CALL(cuGetProcAddress, _v2, 12000, look_up)
CALL(cuCtxDestroy, _v2, 4000, destroy_owner)
CALL(cuDevicePrimaryCtxRetain, , 7000, retain_primary)
CALL(cuDevicePrimaryCtxRelease, , 7000, release_primary)
CALL(cuDevicePrimaryCtxRelease, _v2, 11000, release_primary)
CALL(cuDevicePrimaryCtxReset, , 7000, release_primary)
CALL(cuDevicePrimaryCtxReset, _v2, 11000, release_primary)

ON_STREAM(cuLaunchKernel, , 4000, 8)
ON_STREAM(cuLaunchCooperativeKernel, , 9000, 8)
BOTH_FORMS(cuLaunchKernelEx, , _ptsz, 11060, launch_configured)
BOTH_FORMS(cuGraphLaunch, , _ptsz, 10000, launch_graph)
CALL(cuLaunch, , 2000, launch, NO_STREAM, NULL)
CALL(cuLaunchGrid, , 2000, launch, NO_STREAM, NULL)
CALL(cuLaunchGridAsync, , 2000, launch, 3, NULL)
CALL(cuLaunchCooperativeKernelMultiDevice, , 9000, refuse)

ON_DEFAULT(cuMemcpy, , 4000)
ON_DEFAULT(cuMemcpyPeer, , 4000)
ON_DEFAULT(cuMemcpy3DPeer, , 4000)
ON_DEFAULT(cuMemcpyHtoD, _v2, 3020)
ON_DEFAULT(cuMemcpyDtoH, _v2, 3020)
ON_DEFAULT(cuMemcpyDtoD, _v2, 3020)
ON_DEFAULT(cuMemcpyDtoA, _v2, 3020)
ON_DEFAULT(cuMemcpyAtoD, _v2, 3020)
ON_DEFAULT(cuMemcpyHtoA, _v2, 3020)
ON_DEFAULT(cuMemcpyAtoH, _v2, 3020)
ON_DEFAULT(cuMemcpyAtoA, _v2, 3020)
ON_DEFAULT(cuMemcpy2D, _v2, 3020)
ON_DEFAULT(cuMemcpy2DUnaligned, _v2, 3020)
ON_DEFAULT(cuMemcpy3D, _v2, 3020)
ON_DEFAULT(cuMemsetD8, _v2, 3020)
ON_DEFAULT(cuMemsetD16, _v2, 3020)
ON_DEFAULT(cuMemsetD32, _v2, 3020)
ON_DEFAULT(cuMemsetD2D8, _v2, 3020)
ON_DEFAULT(cuMemsetD2D16, _v2, 3020)
ON_DEFAULT(cuMemsetD2D32, _v2, 3020)
ON_STREAM(cuMemcpyAsync, , 4000, 3)
ON_STREAM(cuMemcpyPeerAsync, , 4000, 5)
ON_STREAM(cuMemcpy3DPeerAsync, , 4000, 1)
ON_STREAM(cuMemcpyHtoDAsync, _v2, 3020, 3)
ON_STREAM(cuMemcpyDtoHAsync, _v2, 3020, 3)
ON_STREAM(cuMemcpyDtoDAsync, _v2, 3020, 3)
ON_STREAM(cuMemcpyHtoAAsync, _v2, 3020, 4)
ON_STREAM(cuMemcpyAtoHAsync, _v2, 3020, 4)
ON_STREAM(cuMemcpy2DAsync, _v2, 3020, 1)
ON_STREAM(cuMemcpy3DAsync, _v2, 3020, 1)
ON_STREAM(cuMemcpyBatchAsync, , 12080, 8)
ON_STREAM(cuMemcpyBatchAsync, _v2, 13000, 7)
ON_STREAM(cuMemcpy3DBatchAsync, , 12080, 4)
ON_STREAM(cuMemcpy3DBatchAsync, _v2, 13000, 3)
ON_STREAM(cuMemsetD8Async, , 3020, 3)
ON_STREAM(cuMemsetD16Async, , 3020, 3)
ON_STREAM(cuMemsetD32Async, , 3020, 3)
ON_STREAM(cuMemsetD2D8Async, , 3020, 5)
ON_STREAM(cuMemsetD2D16Async, , 3020, 5)
ON_STREAM(cuMemsetD2D32Async, , 3020, 5)

CALL(cuMemAlloc, _v2, 3020, allocate)
CALL(cuMemAllocManaged, , 6000, allocate)
CALL(cuMemAllocPitch, _v2, 3020, allocate_pitched)
CALL(cuMemFree, _v2, 3020, memory_free, 0)
CALL(cuArrayCreate, _v2, 3020, create_array, 2, false)
CALL(cuArray3DCreate, _v2, 3020, create_array, 3, false)
CALL(cuMipmappedArrayCreate, , 5000, create_array, 3, true)
CALL(cuArrayDestroy, , 2000, memory_free, 0)
CALL(cuMipmappedArrayDestroy, , 5000, memory_free, 0)
CALL(cuMemPoolCreate, , 11020, create_pool)
CALL(cuMemPoolDestroy, , 11020, destroy_pool)
BOTH_FORMS(cuMemAllocAsync, , _ptsz, 11020, allocate_from_pool, -1, 2)
BOTH_FORMS(cuMemAllocFromPoolAsync, , _ptsz, 11020, allocate_from_pool, 2, 3)
FORM(cuMemFreeAsync, cuMemFreeAsync, 11020, LEGACY_FORM, memory_free, 0)
FORM(cuMemFreeAsync, cuMemFreeAsync_ptsz, 11020, PER_THREAD_FORM, memory_free, 0)
CALL(cuGraphAddMemAllocNode, , 11040, add_allocation_node)
CALL(cuMemCreate, , 10020, create_block)
CALL(cuMemRetainAllocationHandle, , 11000, retain_block)
CALL(cuMemRelease, , 10020, release_block)
CALL(cuMemMap, , 10020, map_block)
CALL(cuMemUnmap, , 10020, unmap_blocks)
CALL(cuMemGetInfo, _v2, 3020, report_memory, 0, 1)
CALL(cuDeviceTotalMem, _v2, 3020, report_memory, -1, 0)

/* `skipped` words come before the total, and `reserved` ones between that and the free and used bytes. */
static word report_to_nvml(struct args *args, int skipped, int reserved) {
    char uuid[96] = "";
    word result = forward(args);
    const char *own = (int)result ? NULL : slice_device();
    if (!own || REAL("nvmlDeviceGetUUID")(args->at[0], uuid, sizeof uuid) || strcmp(uuid, own)) return result;
    uint64_t *total = (uint64_t *)args->at[1] + skipped, *free = total + 1 + reserved, left = *total;
    memory_clamp(total, free);
    memory_clamp(NULL, &left);
    if (reserved) total[1] = 0;
    free[1] = *total - MIN(left, *total);
    return result;
}

WRAP(nvmlDeviceGetMemoryInfo, report_to_nvml, 0, 0)
WRAP(nvmlDeviceGetMemoryInfo_v2, report_to_nvml, 1, 1)

int64_t vnpu_probe(int index, struct device *device) {
    int count = 0, own = 0, error = REAL("cuInit")(0) ?: REAL("cuDeviceGetCount")(&count);
    if (error || index >= count) return error && error != NO_DEVICE ? -error : count;
    unsigned char uuid[16];
    error = REAL("cuDeviceGet")(&own, index) ?: REAL("cuDeviceGetUuid")(uuid, own);
    if (error) return -error;
    REAL("cuDeviceTotalMem_v2")(&device->memory, own);
    REAL("cuDeviceGetName")(device->model, (int)sizeof device->model, own);
    REAL("cuDeviceGetPCIBusId")(device->address, (int)sizeof device->address, own);
    char *end = stpcpy(device->selector, "GPU");
    for (int n = 0; n < 16; n++) end += sprintf(end, n % 2 || n == 2 || n > 10 ? "%02x" : "-%02x", uuid[n]);
    return count;
}
