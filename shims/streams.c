#include "streams.h"

word launch_on(struct args *args, void *stream) {
    /* A captured launch runs nothing, and an event or a wait would spoil the capture. Its graph is gated instead. */
    if (streams.is_capturing(stream)) return forward(args);
    ticket entered = queue_enter();
    if (!entered) return platform.failure;
    word result = forward(args);
    if ((int)result) {
        queue_cancel();
        return result;
    }
    void *owner = streams.owner_of(stream), *event = marker_take(&streams.events, owner);
    if (event && !streams.record(event, stream)) {
        marker_watch(&streams.events, owner, event, stream, entered);
        return result;
    }
    if (event) streams.events.destroy(event);
    streams.synchronize(stream);
    queue_leave(entered);
    return result;
}

word launch(struct args *args, int stream, void *default_stream) {
    return launch_on(args, stream != NO_STREAM && args->at[stream] ? (void *)args->at[stream] : default_stream);
}
