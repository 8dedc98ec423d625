/* NVIDIA's cuDLA, in the mode in which its tasks go on CUDA's streams. */
#include <stdio.h>

#include "streams.h"

enum { NO_RESOURCES = 2, INVALID_DEVICE = 8, UNSUPPORTED = 13, STANDALONE = 1 };

const struct platform platform = {"cudla", {"libcudla.so", "libcuda.so"}, NO_RESOURCES, INVALID_DEVICE, NULL};

static word create_device(struct args *args) {
    const char *own = slice_device();
    if (!own) return INVALID_DEVICE;
    if (args->at[2] & STANDALONE) {
        complain("cuDLA's standalone mode cannot be held to a slice. Use CUDLA_CUDA_DLA.");
        return UNSUPPORTED;
    }
    args->at[0] = *own - '0'; /* Whichever it names, a program gets its slice's. */
    return forward(args);
}

static word take_in(struct args *args) { return memory_allocate(args, 3, args->at[2], (void *)args->at[0]); }

WRAP(cudlaCreateDevice, create_device)
WRAP(cudlaDestroyDevice, destroy_owner)
WRAP(cudlaSubmitTask, launch, 3, NULL)
WRAP(cudlaMemRegister, take_in)
WRAP(cudlaMemUnregister, memory_free, 1)
WRAP(cudlaModuleLoadFromMemory, take_in)
WRAP(cudlaModuleUnload, memory_free, 0)

int64_t vnpu_probe(int index, struct device *device) {
    uint64_t count = 0;
    int error = REAL("cudlaDeviceGetCount")(&count);
    snprintf(device->model, sizeof device->model, "DLA");
    snprintf(device->selector, sizeof device->selector, "%d", index);
    return error ? -error : (int64_t)count;
}
