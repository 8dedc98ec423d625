#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdbool.h>

#include "device.h"

hipError_t hipGetDeviceCount(int *count) { return *count = 1, 0; }
hipError_t hipDeviceTotalMem(size_t *total, hipDevice_t device) { return report(NULL, total); }
hipError_t hipGetDeviceProperties(hipDeviceProp_t *about, int device) { return report(NULL, &about->totalGlobalMem); }
hipError_t hipMemGetInfo(size_t *free, size_t *total) { return report(free, total); }
hipError_t hipStreamIsCapturing(hipStream_t own, hipStreamCaptureStatus *status) {
    return *status = queue_of(own)->is_capturing, 0;
}
hipError_t hipStreamSynchronize(hipStream_t stream) { return finish(stream); }
hipError_t hipEventCreateWithFlags(hipEvent_t *made, unsigned flags) {
    return flags == hipEventDisableTiming ? make_queue(made) : 1;
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { return mark(event, stream); }
hipError_t hipEventQuery(hipEvent_t event) { return is_done(event) ? 0 : hipErrorNotReady; }
hipError_t hipMalloc(void **made, size_t size) { return take(made, size, hipErrorOutOfMemory); }
hipError_t hipFree(void *address) { return give_back(address); }
hipError_t hipMalloc3DArray(hipArray **made, const hipChannelFormatDesc *about, hipExtent extent, unsigned flags) {
    return take(made, extent.width * extent.height * extent.depth * about->x / 8, hipErrorOutOfMemory);
}
