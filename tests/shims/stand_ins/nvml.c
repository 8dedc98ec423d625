#include <nvml.h>
#include <stdio.h>

#define TOTAL (8ULL << 30)

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return 0; }
nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *made) { return *made = (void *)(index + 1UL), 0; }
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned room) {
    unsigned byte = 0xa0 + (unsigned long)device - 1, two = byte * 0x101;
    return snprintf(uuid, room, "GPU-%x%x-%x-%x-%x-%x%x%x", two, two, two, two, two, two, two, two), 0;
}
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    return *memory = (nvmlMemory_t){.total = TOTAL, .free = TOTAL / 2, .used = TOTAL / 2}, 0;
}
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    *memory =
        (nvmlMemory_v2_t){memory->version, .total = TOTAL, .reserved = TOTAL / 4, .free = TOTAL / 2, .used = TOTAL / 4};
    return 0;
}
