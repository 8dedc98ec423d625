#include "vpi.h"

#include "device.h"

float sigmas[2];

int vpiGetVersion(void) { return 3020400; }
int vpiEventCreate(uint64_t flags, void **made) { return make_queue(made); }
int vpiEventRecord(void *event, VPIStream stream) { return mark(event, stream); }
int vpiEventQuery(void *event, int *state) { return *state = is_done(event), 0; }
int vpiArrayTypeGetSize(int type) { return 4; }
int vpiArrayCreate(int32_t capacity, int type, uint64_t flags, void **made) { return take(made, 4ULL * capacity, 11); }
void vpiArrayDestroy(void *array) { give_back(array); }
int vpiSubmitGaussianFilter(VPIStream stream, uint64_t backend, void *input, void *output, int32_t width,
                            int32_t height, float sigma_x, float sigma_y, int border) {
    sigmas[0] = sigma_x, sigmas[1] = sigma_y;
    return border == 3 ? run(stream) : 2;
}
