/* NVIDIA's VPI. A slice has all of its engines at once, and their memory is the host's. */
#include <stdio.h>

#include "streams.h"

enum { DEVICE_ERROR = 8, NO_MEMORY = 11, SIGNALLED = 1 };
#define DISABLE_TIMESTAMP (1ULL << 63)

const struct platform platform = {"vpi", {"libnvvpi.so"}, NO_MEMORY, DEVICE_ERROR, NULL};

static bool is_capturing(void *stream) { return !stream; }

static void *context_of(void *stream) {
    stream = NULL;
    REAL("vpiContextGetCurrent")(&stream);
    return stream;
}

static void *create_event(void *context) {
    return REAL("vpiEventCreate")(DISABLE_TIMESTAMP, &context) ? NULL : context;
}

static bool is_done(void *event) {
    int state = 0;
    return REAL("vpiEventQuery")(event, &state) || state == SIGNALLED;
}

static void destroy_event(void *event) { REAL("vpiEventDestroy")(event); }

static int record(void *event, void *stream) { return REAL("vpiEventRecord")(event, stream); }

static int synchronize(void *stream) { return REAL("vpiStreamSync")(stream); }

const struct streams streams = {is_capturing, context_of, record, synchronize, {create_event, is_done, destroy_event}};

static uint64_t image_size(int width, int height, word format) {
    uint64_t bits = 0;
    for (int plane = REAL("vpiImageFormatGetPlaneCount")(format); plane-- > 0;) {
        int columns = REAL("vpiImageFormatGetPlaneWidth")(format, width, plane);
        int rows = REAL("vpiImageFormatGetPlaneHeight")(format, height, plane);
        bits +=
            product(product(MAX(columns, 0), MAX(rows, 0)), REAL("vpiImageFormatGetPlaneBitsPerPixel")(format, plane));
    }
    return bits / 8;
}

static word create_image(struct args *args) {
    return memory_allocate(args, 4, image_size(args->at[0], args->at[1], args->at[2]), context_of(NULL));
}

static word create_array(struct args *args) {
    uint64_t size = product(MAX((int)args->at[0], 0), REAL("vpiArrayTypeGetSize")((int)args->at[1]));
    return memory_allocate(args, 3, size, context_of(NULL));
}

static word create_pyramid(struct args *args) {
    union {
        double held;
        float value;
    } scale = {args->floats[0]};
    uint64_t size = 0;
    float width = (int)args->at[0], height = (int)args->at[1];
    for (int level = 0; level < MIN((int)args->at[3], 32); level++, width *= scale.value, height *= scale.value)
        size += image_size(width, height, args->at[2]);
    return memory_allocate(args, 5, size, context_of(NULL));
}

/* These return nothing. */
static word destroy(struct args *args) {
    memory_forget(args->at[0]);
    return forward(args);
}

static word destroy_context(struct args *args) {
    markers_forget();
    memory_release_all((void *)args->at[0]);
    return forward(args);
}

WRAP(vpiImageCreate, create_image)
WRAP(vpiArrayCreate, create_array)
WRAP(vpiPyramidCreate, create_pyramid)
WRAP(vpiImageDestroy, destroy)
WRAP(vpiArrayDestroy, destroy)
WRAP(vpiPyramidDestroy, destroy)
WRAP(vpiContextDestroy, destroy_context)

#define SUBMIT(name) WRAP(vpiSubmit##name, launch, 0, NULL)
SUBMIT(AprilTagDetector)
SUBMIT(AprilTagPoseEstimation)
SUBMIT(BackgroundSubtractor)
SUBMIT(BilateralFilter)
SUBMIT(BoxFilter)
SUBMIT(BruteForceMatcher)
SUBMIT(CannyEdgeDetector)
SUBMIT(ConvertImageFormat)
SUBMIT(ConvertImageFormatPyramid)
SUBMIT(Convolution)
SUBMIT(CropScalerBatch)
SUBMIT(DCFTrackerLocalizeBatch)
SUBMIT(DCFTrackerUpdateBatch)
SUBMIT(Dilate)
SUBMIT(DynamicRemap)
SUBMIT(EqualizeHist)
SUBMIT(Erode)
SUBMIT(ExtractColorNameFeatures)
SUBMIT(ExtractHOGFeatures)
SUBMIT(FASTCornerDetector)
SUBMIT(FFT)
SUBMIT(GaussianFilter)
SUBMIT(GaussianPyramidGenerator)
SUBMIT(HarrisCornerDetector)
SUBMIT(Histogram)
SUBMIT(IFFT)
SUBMIT(ImageFlip)
SUBMIT(ImageStats)
SUBMIT(KLTFeatureTracker)
SUBMIT(LaplacianPyramidGenerator)
SUBMIT(MedianFilter)
SUBMIT(MinMaxLoc)
SUBMIT(MixChannels)
SUBMIT(ORBDescriptorExtractor)
SUBMIT(ORBFeatureDetector)
SUBMIT(OpticalFlowDense)
SUBMIT(OpticalFlowDensePyramid)
SUBMIT(OpticalFlowPyrLK)
SUBMIT(PerspectiveWarp)
SUBMIT(RecursiveGaussianFilter)
SUBMIT(Remap)
SUBMIT(Rescale)
SUBMIT(SeparableConvolution)
SUBMIT(StereoDisparityEstimator)
SUBMIT(TemplateMatching)
SUBMIT(TemporalNoiseReduction)
SUBMIT(TransformEstimator)

int64_t vnpu_probe(int index, struct device *device) {
    int version = REAL("vpiGetVersion")();
    snprintf(device->model, sizeof device->model, "VPI %d.%d", version / 1000000, version / 10000 % 100);
    snprintf(device->selector, sizeof device->selector, "%d", index);
    return 1;
}
