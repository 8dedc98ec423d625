/* Huawei's CANN, at the runtime beneath AscendCL. From CANN 9.2 some of AscendCL reaches it by aclrt*Impl instead. */
#include <stdio.h>

#include "streams.h"

enum { NO_MEMORY = 207001, NO_DEVICE = 207004 };
enum { STREAM_MARK = 2, PERSISTENT = 1, RECORDED = 1, HBM = 1, TYPE_BITS = 0x3FF, HOST_MEMORY = 0x81, ON_DEVICE = 1 };

const struct platform platform = {"ascend", {"libruntime.so", "libacl_rt_impl.so"}, NO_MEMORY, NO_DEVICE, NULL};

/* What is put on a model's own stream runs only when that model is executed. */
static bool is_capturing(void *stream) {
    unsigned status = 0, flags = 0;
    void *model;
    if (stream) REAL("rtStreamGetCaptureInfo")(stream, &status, &model), REAL("rtStreamGetFlags")(stream, &flags);
    return status || flags & PERSISTENT;
}

static void *context_of(void *stream) {
    stream = NULL;
    REAL("rtCtxGetCurrent")(&stream);
    return stream;
}

static void *_Atomic any_context;

static void *create_event(void *context) {
    void *event = NULL;
    any_context = context;
    return REAL("rtEventCreateExWithFlag")(&event, STREAM_MARK) ? NULL : event;
}

static bool is_done(void *event) {
    int status = 0;
    if (!context_of(NULL)) REAL("rtCtxSetCurrent")(any_context); /* The shim's own thread has none. */
    return REAL("rtEventQueryStatus")(event, &status) || status == RECORDED;
}

static void destroy_event(void *event) { REAL("rtEventDestroy")(event); }

static int record(void *event, void *stream) { return REAL("rtEventRecord")(event, stream); }

static int synchronize(void *stream) { return REAL("rtStreamSynchronize")(stream); }

const struct streams streams = {is_capturing, context_of, record, synchronize, {create_event, is_done, destroy_event}};

static word run_to_end(struct args *args) {
    ticket entered = queue_enter();
    if (!entered) return NO_DEVICE;
    word result = forward(args);
    queue_leave(entered);
    return result;
}

static word tear_down(struct args *args) {
    markers_forget();
    return forward(args);
}

static word allocate(struct args *args) { return memory_allocate(args, 0, args->at[1], NULL); }

static word allocate_typed(struct args *args) {
    return (args->at[2] & TYPE_BITS) == HOST_MEMORY ? forward(args) : allocate(args);
}

static word allocate_physical(struct args *args) {
    const int *side = (int *)args->at[2];
    return side && *side != ON_DEVICE ? forward(args) : allocate(args);
}

static word free_by_pointer(struct args *args) {
    args->at[1] = args->at[0] ? *(word *)args->at[0] : 0;
    return memory_free(args, 1);
}

static word report(struct args *args, int free) {
    word result = forward(args);
    if (!(int)result) memory_clamp((uint64_t *)args->at[free + 1], (uint64_t *)args->at[free]);
    return result;
}

/* The number is that of the stream's word. */
#define LAUNCH(name, stream) WRAP(name, launch, stream, NULL)

LAUNCH(rtModelExecute, 1)
LAUNCH(rtModelExecuteAsync, 1)
LAUNCH(rtModelExecuteSync, 1)
LAUNCH(rtsModelExecuteAsync, 1)
LAUNCH(rtFftsTaskLaunch, 1)
LAUNCH(rtFftsTaskLaunchWithFlag, 1)
LAUNCH(rtFftsPlusTaskLaunch, 1)
LAUNCH(rtFftsPlusTaskLaunchWithFlag, 1)
LAUNCH(rtMultipleTaskInfoLaunch, 1)
LAUNCH(rtFusionLaunch, 1)
LAUNCH(rtsLaunchRandomNumTask, 1)
LAUNCH(rtsLaunchReduceAsyncTask, 1)
LAUNCH(aclmdlRIExecuteAsyncImpl, 1)
LAUNCH(rtsLaunchKernelWithHostArgs, 2)
LAUNCH(rtsLaunchKernelWithConfig, 2)
LAUNCH(rtsLaunchKernelWithDevArgs, 2)
LAUNCH(rtsLaunchCpuKernel, 2)
LAUNCH(rtStarsTaskLaunch, 2)
LAUNCH(rtStarsTaskLaunchWithFlag, 2)
LAUNCH(rtLaunchKernelWithArgsArray, 2)
LAUNCH(rtsMemcpy2DAsync, 2)
LAUNCH(aclrtLaunchKernelWithConfigImpl, 2)
LAUNCH(aclrtLaunchKernelWithHostArgsImpl, 2)
LAUNCH(aclrtLaunchKernelWithArgsArrayImpl, 2)
LAUNCH(rtKernelLaunchEx, 3)
LAUNCH(rtLaunchKernelByFuncHandle, 3)
LAUNCH(rtLaunchKernelByFuncHandleV2, 3)
LAUNCH(rtLaunchKernelByFuncHandleV3, 3)
LAUNCH(rtsMemcpyAsyncWithDesc, 3)
LAUNCH(rtKernelLaunchWithFlag, 4)
LAUNCH(rtKernelLaunchWithFlagV2, 4)
LAUNCH(rtKernelLaunchFwk, 4)
LAUNCH(rtAicpuKernelLaunchWithFlag, 4)
LAUNCH(rtVectorCoreKernelLaunch, 4)
LAUNCH(rtMemcpyAsyncPtr, 4)
LAUNCH(rtMemcpyAsyncPtrV2, 4)
LAUNCH(rtMemsetAsync, 4)
LAUNCH(rtsMemsetAsync, 4)
LAUNCH(rtMemsetD32Async, 4)
LAUNCH(aclrtLaunchKernelImpl, 4)
LAUNCH(rtKernelLaunch, 5)
LAUNCH(rtKernelLaunchWithHandle, 5)
LAUNCH(rtKernelLaunchWithHandleV2, 5)
LAUNCH(rtCpuKernelLaunchWithFlag, 5)
LAUNCH(rtAicpuKernelLaunch, 5)
LAUNCH(rtAicpuKernelLaunchEx, 5)
LAUNCH(rtAicpuKernelLaunchExWithArgs, 5)
LAUNCH(rtVectorCoreKernelLaunchWithHandle, 5)
LAUNCH(rtMemcpyAsync, 5)
LAUNCH(rtMemcpyAsyncWithoutCheckKind, 5)
LAUNCH(rtMemcpyAsyncEx, 5)
LAUNCH(rtMemcpyAsyncWithCfg, 5)
LAUNCH(rtMemcpyAsyncWithCfgV2, 5)
LAUNCH(aclrtLaunchKernelV2Impl, 5)
LAUNCH(rtCpuKernelLaunch, 6)
LAUNCH(rtMemcpyD2DAddrAsync, 6)
LAUNCH(rtsMemcpyAsync, 6)
LAUNCH(rtReduceAsync, 6)
LAUNCH(rtReduceAsyncWithCfg, 6)
LAUNCH(rtReduceAsyncWithCfgV2, 6)
LAUNCH(rtReduceAsyncV2, 6)
LAUNCH(rtLaunchSIMTKernelWithArgsArray, 6)
LAUNCH(rtLaunchSIMTKernelWithHostArgs, 6)
LAUNCH(aclrtLaunchSIMTKernelWithArgsArrayImpl, 6)
LAUNCH(aclrtLaunchSIMTKernelWithHostArgsImpl, 6)
LAUNCH(rtMemcpy2dAsync, 7)
LAUNCH(rtMemcpyAsyncWithOffset, 7)
LAUNCH(rtsMemcpyBatchAsync, 9)
WRAP(rtLaunch, run_to_end)
WRAP(rtsModelExecute, run_to_end)
WRAP(aclmdlRIExecuteImpl, run_to_end)
WRAP(rtMemcpy, run_to_end)
WRAP(rtMemcpyEx, run_to_end)
WRAP(rtMemcpy2d, run_to_end)
WRAP(rtMemset, run_to_end)
WRAP(rtMemsetD32, run_to_end)
WRAP(rtsMemcpy, run_to_end)
WRAP(rtsMemcpy2D, run_to_end)
WRAP(rtsMemcpyBatch, run_to_end)
WRAP(rtsMemset, run_to_end)

WRAP(rtDeviceReset, tear_down)
WRAP(rtDeviceResetForce, tear_down)
WRAP(rtCtxDestroy, tear_down)
WRAP(rtCtxDestroyEx, tear_down)
WRAP(rtMalloc, allocate_typed)
WRAP(rtMallocCached, allocate_typed)
WRAP(rtsMalloc, allocate)
WRAP(rtMemAlloc, allocate)
WRAP(rtMemAllocManaged, allocate)
WRAP(rtDvppMalloc, allocate)
WRAP(rtDvppMallocWithFlag, allocate)
WRAP(rtsMemMallocPhysical, allocate)
WRAP(aclrtMallocImpl, allocate)
WRAP(aclrtMallocAlign32Impl, allocate)
WRAP(aclrtMallocCachedImpl, allocate)
WRAP(rtMallocPhysical, allocate_physical)
WRAP(rtFree, memory_free, 0)
WRAP(rtFreeWithDevSync, memory_free, 0)
WRAP(rtsFree, memory_free, 0)
WRAP(rtMemFreeManaged, memory_free, 0)
WRAP(rtDvppFree, memory_free, 0)
WRAP(rtFreePhysical, memory_free, 0)
WRAP(aclrtFreeImpl, memory_free, 0)
WRAP(rtsMemFreePhysical, free_by_pointer)
WRAP(rtMemGetInfo, report, 0)
WRAP(rtMemGetInfoEx, report, 1)
WRAP(rtsMemGetInfo, report, 1)
WRAP(aclrtGetMemInfoImpl, report, 1)

int64_t vnpu_probe(int index, struct device *device) {
    int count = 0, error = REAL("rtGetDeviceCount")(&count);
    if (error || index >= count) return error && error != NO_DEVICE ? -error : count;
    if ((error = REAL("rtSetDevice")(index))) return -error;
    uint64_t free;
    if (REAL("rtMemGetInfoEx")(HBM, &free, &device->memory) || !device->memory)
        REAL("rtMemGetInfo")(&free, &device->memory);
    REAL("rtGetSocVersion")(device->model, (unsigned)sizeof device->model);
    REAL("rtDeviceGetPCIBusId")(index, device->address, (int)sizeof device->address);
    snprintf(device->selector, sizeof device->selector, "%d", index);
    return count;
}
