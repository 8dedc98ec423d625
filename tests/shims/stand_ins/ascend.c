#include "ascend.h"

#include <dlfcn.h>

#include "device.h"

int rtGetDeviceCount(int32_t *count) { return *count = 1, 0; }
int rtSetDevice(int32_t device) { return 0; }
int rtMemGetInfoEx(int type, size_t *free, size_t *total) { return report(free, total); }
int rtEventCreateExWithFlag(void **made, uint32_t flags) { return make_queue(made); }
int rtEventRecord(void *event, rtStream_t stream) { return mark(event, stream); }
int rtEventQueryStatus(void *event, int *status) { return *status = is_done(event), 0; }
int rtMemAlloc(void **made, uint64_t size, int policy, int advice, void *config) { return take(made, size, 207001); }
int rtFree(void *address) { return give_back(address); }

/* The real library's calls reach each other by their exported names, too. */
int rtsMalloc(void **made, uint64_t size, int policy, int advice, void *config) {
    __typeof__(rtMemAlloc) *exported = dlsym(RTLD_DEFAULT, "rtMemAlloc");
    return exported(made, size, policy, advice, config);
}
