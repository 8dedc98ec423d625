/* No package has VPI's headers. These calls are as those of VPI 2 have them. */
#include <stdint.h>

typedef void *VPIStream;

int vpiSubmitRescale(VPIStream stream, uint64_t backend, void *input, void *output, int method, int border,
                     uint64_t flags);
int vpiSubmitConvertImageFormat(VPIStream stream, uint64_t backend, void *input, void *output, const void *settings);
