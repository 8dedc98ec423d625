#include <cuda.h>

#include "device.h"

#define ARRAY_BYTES(about) ((about)->Width * (about)->Height * (about)->NumChannels * 4)
static int is_active;
char seen_devices[128];

CUresult cuInit(unsigned flags) { return strcpy(seen_devices, getenv("CUDA_VISIBLE_DEVICES") ?: "all"), 0; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, 0; }
CUresult cuDeviceGetCount(int *count) { return *count = 2, 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, 0; }
CUresult cuDeviceGetName(char *name, int room, CUdevice device) { return strcpy(name, "Stand-in"), 0; }
CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device) { return sprintf(id, "0000:E%d:00.0", device), 0; }
CUresult cuDeviceTotalMem(size_t *total, CUdevice device) { return report(NULL, total); }
CUresult cuMemGetInfo(size_t *free, size_t *total) { return report(free, total); }
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return memset(uuid, 0xa0 + device, sizeof *uuid), 0; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *made, CUdevice device) {
    return *made = (void *)&is_active, is_active = 1, 0;
}
CUresult cuDevicePrimaryCtxReset(CUdevice device) { return memory_in_use = is_active = 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { return *active = is_active, 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (void *)&is_active, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { return 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return 0; }

CUresult cuStreamCreate(CUstream *made, unsigned flags) { return make_queue(made); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { return cuCtxGetCurrent(context); }
CUresult cuStreamSynchronize(CUstream stream) { return finish(stream); }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return queue_of(stream)->is_capturing = 1, 0;
}
CUresult cuStreamIsCapturing(CUstream own, CUstreamCaptureStatus *status) {
    return *status = queue_of(own)->is_capturing, 0;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    queue_of(stream)->is_capturing = 0;
    return queue_of(stream)->is_spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : 0;
}
CUresult cuEventCreate(CUevent *made, unsigned flags) { return make_queue(made); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return mark(event, stream); }
CUresult cuEventQuery(CUevent event) { return is_done(event) ? 0 : CUDA_ERROR_NOT_READY; }
CUresult cuEventDestroy(CUevent event) { return free(event), 0; }

CUresult cuMemAlloc(CUdeviceptr *made, size_t size) { return take(made, size, CUDA_ERROR_OUT_OF_MEMORY); }
CUresult cuMemAllocManaged(CUdeviceptr *made, size_t size, unsigned flags) { return take(made, size, 2); }
CUresult cuMemAllocPitch(CUdeviceptr *made, size_t *pitch, size_t width, size_t height, unsigned element) {
    return take(made, (*pitch = (width + 511) / 512 * 512) * height, CUDA_ERROR_OUT_OF_MEMORY);
}
CUresult cuMemFree(CUdeviceptr address) { return give_back((void *)address); }
CUresult cuArrayCreate(CUarray *made, const CUDA_ARRAY_DESCRIPTOR *about) { return take(made, ARRAY_BYTES(about), 2); }
CUresult cuArray3DCreate(CUarray *made, const CUDA_ARRAY3D_DESCRIPTOR *about) {
    return take(made, ARRAY_BYTES(about) * about->Depth, CUDA_ERROR_OUT_OF_MEMORY);
}
CUresult cuArrayDestroy(CUarray array) { return give_back(array); }
CUresult cuMemCreate(CUmemGenericAllocationHandle *made, size_t size, const CUmemAllocationProp *about,
                     unsigned long long flags) {
    return take(made, about->location.type == CU_MEM_LOCATION_TYPE_DEVICE ? size : 0, CUDA_ERROR_OUT_OF_MEMORY);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return give_back((void *)handle); }
CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    return 0;
}
CUresult cuMemUnmap(CUdeviceptr at, size_t size) { return 0; }

CUresult cuDeviceGetMemPool(CUmemoryPool *own, CUdevice device) { return *own = (void *)&default_pool, 0; }
CUresult cuMemPoolCreate(CUmemoryPool *made, const CUmemPoolProps *about) {
    pool *own = calloc(1, sizeof *own);
    own->is_on_host = about->location.type != CU_MEM_LOCATION_TYPE_DEVICE;
    return *made = (void *)own, 0;
}
CUresult cuMemPoolDestroy(CUmemoryPool own) { return resize((pool *)own, 0), 0; }
CUresult cuMemPoolTrimTo(CUmemoryPool own, size_t least) { return resize((pool *)own, ((pool *)own)->used), 0; }
CUresult cuMemPoolGetAttribute(CUmemoryPool own, CUmemPool_attribute which, void *value) {
    if (which != CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT && which != CU_MEMPOOL_ATTR_USED_MEM_CURRENT) return 1;
    return *(uint64_t *)value =
               which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT ? ((pool *)own)->used : ((pool *)own)->reserved,
                      0;
}
CUresult cuMemAllocAsync(CUdeviceptr *made, size_t size, CUstream stream) {
    return take_from(&default_pool, made, size, stream);
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr *made, size_t size, CUmemoryPool own, CUstream stream) {
    return take_from((pool *)own, made, size, stream);
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return give_back_to_pool((void *)address); }
CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) { return resize(&graph_pool, graph_pool.used), 0; }
CUresult cuDeviceGraphMemTrim(CUdevice device) { return resize(&graph_pool, 0), 0; }
CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute which, void *value) {
    return *(uint64_t *)value = graph_pool.reserved, which != CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT;
}

/* Each version of each call that cudaTypedefs.h has, in their order. */
struct version {
    const char *name;
    int since, is_per_thread;
    void *function;
};
extern struct version versions[];

CUresult cuGetProcAddress(const char *name, void **found, int asked, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    int is_per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    *found = NULL;
    for (int wanted = 0; wanted <= is_per_thread; wanted++)
        for (struct version *each = versions; each->name; each++)
            if (!strcmp(each->name, name) && each->since <= asked && each->is_per_thread == wanted)
                *found = each->function;
    if (status) *status = *found ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}

CUresult first_lookup(const char *name, void **found, int asked, cuuint64_t flags) __asm__("cuGetProcAddress");
CUresult first_lookup(const char *name, void **found, int asked, cuuint64_t flags) {
    return cuGetProcAddress(name, found, asked, flags, NULL);
}

int of_another_signature(void) { return 77; }
