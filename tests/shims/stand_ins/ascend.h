/* No package has CANN's headers. These calls are as kernel.h, mem.h and event.h in Huawei's hicann/runtime have them.
 */
#include <stddef.h>
#include <stdint.h>

typedef void *rtStream_t;
typedef struct {
    uint32_t x, y, z;
} rtDim3;

int rtKernelLaunch(const void *stub, uint32_t blocks, void *args, uint32_t size, void *shared, rtStream_t stream);
int rtKernelLaunchWithHandleV2(void *handle, uint64_t key, uint32_t blocks, void *args, void *shared, rtStream_t stream,
                               void *config);
int rtKernelLaunchWithFlagV2(const void *stub, uint32_t blocks, void *args, void *shared, rtStream_t stream,
                             uint32_t flags, void *config);
int rtAicpuKernelLaunchExWithArgs(uint32_t type, const char *name, uint32_t blocks, void *args, void *shared,
                                  rtStream_t stream, uint32_t flags);
int rtLaunchKernelByFuncHandleV3(void *function, uint32_t blocks, void *args, rtStream_t stream, void *config);
int rtsLaunchKernelWithConfig(void *function, uint32_t blocks, rtStream_t stream, void *config, void *args,
                              void *unused);
int rtLaunchSIMTKernelWithArgsArray(void *function, rtDim3 grid, rtDim3 block, size_t buffer, rtStream_t stream,
                                    void *config, void **args);
int rtModelExecute(void *model, rtStream_t stream, uint32_t flags);
int rtMemcpyAsync(void *to, uint64_t room, const void *from, uint64_t count, int kind, rtStream_t stream);
int rtMemsetAsync(void *at, uint64_t room, uint32_t value, uint64_t count, rtStream_t stream);
