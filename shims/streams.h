/* For platforms that launch on streams, and have events to put behind a launch. */
#pragma once

#include "core/shim.h"

#define NO_STREAM (-1) /* In place of an argument's number, for a call that uses the default stream. */

/* Each such platform defines one. */
extern const struct streams {
    bool (*is_capturing)(void *stream); /* True too if that cannot be told. */
    void *(*owner_of)(void *stream);    /* Streams with one owner can use the same events. */
    int (*record)(void *event, void *stream);
    int (*synchronize)(void *stream);
    struct marker_kind events;
} streams;

word launch_on(struct args *args, void *stream);
/* `stream` says which argument it is. A null one means `default_stream`. */
word launch(struct args *args, int stream, void *default_stream);
