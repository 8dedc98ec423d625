#include <cudla.h>

#include "device.h"

uint64_t device_given;

cudlaStatus cudlaDeviceGetCount(uint64_t *count) { return *count = 2, 0; }
cudlaStatus cudlaCreateDevice(uint64_t number, cudlaDevHandle *made, uint32_t flags) {
    return device_given = number, 0;
}
cudlaStatus cudlaMemRegister(cudlaDevHandle device, const uint64_t *at, size_t size, uint64_t **made, uint32_t flags) {
    return take(made, size, cudlaErrorOutOfResources);
}
cudlaStatus cudlaMemUnregister(cudlaDevHandle device, const uint64_t *address) { return give_back(address); }

/* What it needs of CUDA, on the same device. */
int cuStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cuCtxPushCurrent_v2(void *context) { return 0; }
int cuEventCreate(void *made) { return make_queue(made); }
int cuEventRecord(void *event, void *stream) { return mark(event, stream); }
int cuEventQuery(void *event) { return is_done(event) ? 0 : 600; }
