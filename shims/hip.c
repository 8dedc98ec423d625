/* AMD's HIP runtime. */
#include <stdio.h>

#include "gpu_memory.h"

enum { NO_MEMORY = 2, NO_DEVICE = 100, NOT_READY = 600, NOT_SUPPORTED = 801 };
enum { DISABLE_TIMING = 2, RELAXED = 2 };

const struct platform platform = {"hip", {"libamdhip64"}, NO_MEMORY, NO_DEVICE, refresh_pools};

void *current_context(void) { return (void *)&platform; }

int exchange_capture_mode(int *mode) { return REAL("hipThreadExchangeStreamCaptureMode")(mode); }

static bool is_capturing(void *stream) {
    int status = 0;
    return !REAL("hipStreamIsCapturing")(stream, &status) && status;
}

static void *owner_of(void *stream) { return (void)stream, NULL; }

static void *create_event(void *owner) {
    REAL("hipEventCreateWithFlags")(&owner, DISABLE_TIMING);
    return owner;
}

static bool is_done(void *event) {
    int mode = RELAXED;
    exchange_capture_mode(&mode);
    int result = REAL("hipEventQuery")(event);
    exchange_capture_mode(&mode);
    return result != NOT_READY;
}

static void destroy_event(void *event) { REAL("hipEventDestroy")(event); }

static int record(void *event, void *stream) { return REAL("hipEventRecord")(event, stream); }

static int synchronize(void *stream) { return REAL("hipStreamSynchronize")(stream); }

const struct streams streams = {is_capturing, owner_of, record, synchronize, {create_event, is_done, destroy_event}};

static word reset_device(struct args *args) {
    markers_forget();
    word result = forward(args);
    if (!(int)result) memory_release_all(current_context());
    return result;
}

static word refuse(struct args *args) {
    complain("%s needs several devices, and a slice has one.", args->call->name);
    return NOT_SUPPORTED;
}

static word launch_configured(struct args *args) {
    const struct {
        unsigned sizes[6];
        size_t shared_memory; /* Or an int, in the driver API's form. */
        void *stream;
    } *config = (void *)args->at[0];
    return launch_on(args, config ? config->stream : NULL);
}

/* A struct of over 16 bytes that is passed by value goes on the stack on x86, and by its address on Arm. */
#ifdef __x86_64__
#define EXTENT(args, n) (*(struct extent *)&(args)->at[6])
#define AFTER_EXTENT(n) (n)
#define MEMSET_3D_STREAM 1
#else
#define EXTENT(args, n) (*(struct extent *)(args)->at[n])
#define AFTER_EXTENT(n) ((n) + 1)
#define MEMSET_3D_STREAM 3
#endif

static word allocate_3d(struct args *args) {
    struct extent extent = EXTENT(args, 1);
    extent.width = (extent.width + 255) & ~255UL; /* Its pitch. */
    return memory_allocate(args, 0, array_size(extent, 1, 1, 0), current_context());
}

static word allocate_array(struct args *args, bool has_extent, bool has_levels) {
    const int *bits = (void *)args->at[1];
    struct extent extent = has_extent ? EXTENT(args, 2) : (struct extent){args->at[2], args->at[3], 0};
    uint64_t element = bits ? (unsigned)(bits[0] + bits[1] + bits[2] + bits[3]) / 8 : 0;
    uint64_t size = array_size(extent, element, has_levels ? args->at[AFTER_EXTENT(2)] : 1, 0);
    return memory_allocate(args, 0, size, current_context());
}

/* The number is that of the stream's word. A dim3 takes two. */
#define LAUNCH(name, stream) WRAP(name, launch, stream, NULL)
#define BOTH_FORMS(name, stream) \
    LAUNCH(name, stream)         \
    WRAP(name##_spt, launch, stream, PER_THREAD)

BOTH_FORMS(hipLaunchKernel, 7)
BOTH_FORMS(hipLaunchCooperativeKernel, 7)
LAUNCH(hipExtLaunchKernel, 7)
LAUNCH(hipLaunchByPtr, NO_STREAM)
LAUNCH(hipModuleLaunchKernel, 8)
LAUNCH(hipModuleLaunchCooperativeKernel, 8)
LAUNCH(hipExtModuleLaunchKernel, 8)
LAUNCH(hipHccModuleLaunchKernel, 8)
LAUNCH(_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j, 8)
LAUNCH(_Z24hipHccModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_, 8)
WRAP(hipLaunchKernelExC, launch_configured)
WRAP(hipDrvLaunchKernelEx, launch_configured)
WRAP(hipGraphLaunch, launch_graph, NULL)
WRAP(hipGraphLaunch_spt, launch_graph, PER_THREAD)
WRAP(hipLaunchCooperativeKernelMultiDevice, refuse)
WRAP(hipExtLaunchMultiKernelMultiDevice, refuse)

BOTH_FORMS(hipMemcpy, NO_STREAM)
BOTH_FORMS(hipMemcpy2D, NO_STREAM)
BOTH_FORMS(hipMemcpy3D, NO_STREAM)
BOTH_FORMS(hipMemcpy2DToArray, NO_STREAM)
BOTH_FORMS(hipMemcpy2DFromArray, NO_STREAM)
BOTH_FORMS(hipMemcpyFromArray, NO_STREAM)
BOTH_FORMS(hipMemcpyToSymbol, NO_STREAM)
BOTH_FORMS(hipMemcpyFromSymbol, NO_STREAM)
BOTH_FORMS(hipMemset, NO_STREAM)
BOTH_FORMS(hipMemset2D, NO_STREAM)
BOTH_FORMS(hipMemset3D, NO_STREAM)
LAUNCH(hipMemcpyHtoD, NO_STREAM)
LAUNCH(hipMemcpyDtoH, NO_STREAM)
LAUNCH(hipMemcpyDtoD, NO_STREAM)
LAUNCH(hipMemcpyAtoH, NO_STREAM)
LAUNCH(hipMemcpyHtoA, NO_STREAM)
LAUNCH(hipMemcpyToArray, NO_STREAM)
LAUNCH(hipMemcpyPeer, NO_STREAM)
LAUNCH(hipMemcpyParam2D, NO_STREAM)
LAUNCH(hipDrvMemcpy2DUnaligned, NO_STREAM)
LAUNCH(hipDrvMemcpy3D, NO_STREAM)
LAUNCH(hipMemsetD8, NO_STREAM)
LAUNCH(hipMemsetD16, NO_STREAM)
LAUNCH(hipMemsetD32, NO_STREAM)
BOTH_FORMS(hipMemcpyAsync, 4)
BOTH_FORMS(hipMemcpy2DAsync, 7)
BOTH_FORMS(hipMemcpy3DAsync, 1)
BOTH_FORMS(hipMemcpy2DToArrayAsync, 8)
BOTH_FORMS(hipMemcpy2DFromArrayAsync, 8)
BOTH_FORMS(hipMemcpyToSymbolAsync, 5)
BOTH_FORMS(hipMemcpyFromSymbolAsync, 5)
BOTH_FORMS(hipMemsetAsync, 3)
BOTH_FORMS(hipMemset2DAsync, 5)
BOTH_FORMS(hipMemset3DAsync, MEMSET_3D_STREAM)
LAUNCH(hipMemcpyWithStream, 4)
LAUNCH(hipMemcpyHtoDAsync, 3)
LAUNCH(hipMemcpyDtoHAsync, 3)
LAUNCH(hipMemcpyDtoDAsync, 3)
LAUNCH(hipMemcpyPeerAsync, 5)
LAUNCH(hipMemcpyParam2DAsync, 1)
LAUNCH(hipDrvMemcpy3DAsync, 1)
LAUNCH(hipMemsetD8Async, 3)
LAUNCH(hipMemsetD16Async, 3)
LAUNCH(hipMemsetD32Async, 3)

WRAP(hipMalloc, allocate)
WRAP(hipMallocManaged, allocate)
WRAP(hipExtMallocWithFlags, allocate)
WRAP(hipMallocPitch, allocate_pitched)
WRAP(hipMemAllocPitch, allocate_pitched)
WRAP(hipMalloc3D, allocate_3d)
WRAP(hipFree, memory_free, 0)
WRAP(hipFreeAsync, memory_free, 0)
WRAP(hipMallocArray, allocate_array, false, false)
WRAP(hipMalloc3DArray, allocate_array, true, false)
WRAP(hipMallocMipmappedArray, allocate_array, true, true)
WRAP(hipArrayCreate, create_array, 2, false)
WRAP(hipArray3DCreate, create_array, 3, false)
WRAP(hipMipmappedArrayCreate, create_array, 3, true)
WRAP(hipFreeArray, memory_free, 0)
WRAP(hipArrayDestroy, memory_free, 0)
WRAP(hipFreeMipmappedArray, memory_free, 0)
WRAP(hipMipmappedArrayDestroy, memory_free, 0)
WRAP(hipMemPoolCreate, create_pool)
WRAP(hipMemPoolDestroy, destroy_pool)
WRAP(hipMallocAsync, allocate_from_pool, -1, 2, NULL)
WRAP(hipMallocFromPoolAsync, allocate_from_pool, 2, 3, NULL)
WRAP(hipGraphAddMemAllocNode, add_allocation_node)
WRAP(hipMemCreate, create_block)
WRAP(hipMemRetainAllocationHandle, retain_block)
WRAP(hipMemRelease, release_block)
WRAP(hipMemMap, map_block)
WRAP(hipMemUnmap, unmap_blocks)
WRAP(hipDeviceReset, reset_device)
WRAP(hipMemGetInfo, report_memory, 0, 1)
WRAP(hipDeviceTotalMem, report_memory, -1, 0)

/* The total comes after the name, and since ROCm 6 after a UUID, a LUID and a mask too. */
static word report_properties(struct args *args, size_t offset) {
    word result = forward(args);
    if (!(int)result) memory_clamp((uint64_t *)(args->at[0] + offset), NULL);
    return result;
}

WRAP(hipGetDeviceProperties, report_properties, 256)
WRAP(hipGetDevicePropertiesR0000, report_properties, 256)
WRAP(hipGetDevicePropertiesR0600, report_properties, 288)

int64_t vnpu_probe(int index, struct device *device) {
    int count = 0, error = REAL("hipGetDeviceCount")(&count);
    if (error || index >= count) return error && error != NO_DEVICE ? -error : count;
    REAL("hipDeviceTotalMem")(&device->memory, index);
    REAL("hipDeviceGetName")(device->model, (int)sizeof device->model, index);
    REAL("hipDeviceGetPCIBusId")(device->address, (int)sizeof device->address, index);
    snprintf(device->selector, sizeof device->selector, "%d", index);
    return count;
}
