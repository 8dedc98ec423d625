/* CUDA's streams and events, which cuDLA uses too. */
#include "gpu_memory.h"

enum { NOT_READY = 600, DISABLE_TIMING = 2, RELAXED = 2 };

int exchange_capture_mode(int *mode) { return REAL("cuThreadExchangeStreamCaptureMode")(mode); }

static bool is_capturing(void *stream) {
    int status = 0;
    return REAL("cuStreamIsCapturing")(stream, &status) || status;
}

static void *context_of(void *stream) {
    void *context = NULL;
    REAL("cuStreamGetCtx")(stream, &context);
    return context;
}

static void *create_event(void *context) {
    void *event = NULL;
    if (REAL("cuCtxPushCurrent_v2")(context)) return NULL;
    REAL("cuEventCreate")(&event, DISABLE_TIMING);
    REAL("cuCtxPopCurrent_v2")(&context);
    return event;
}

static bool is_done(void *event) {
    int mode = RELAXED; /* Else asking would spoil another thread's capture. */
    exchange_capture_mode(&mode);
    int result = REAL("cuEventQuery")(event);
    exchange_capture_mode(&mode);
    return result != NOT_READY;
}

static void destroy_event(void *event) { REAL("cuEventDestroy_v2")(event); }

static int record(void *event, void *stream) { return REAL("cuEventRecord")(event, stream); }

static int synchronize(void *stream) { return REAL("cuStreamSynchronize")(stream); }

const struct streams streams = {is_capturing, context_of, record, synchronize, {create_event, is_done, destroy_event}};
