/* Events that were put behind commands, and are asked whether they are done. */
#include <stdlib.h>

#include "core.h"

#define DRAIN_TIMEOUT (10 * SECOND)

struct marker {
    struct marker *next;
    const struct marker_kind *kind;
    void *owner, *event, *stream;
    ticket entered;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct marker *pending, **last = &pending, *spare;
static bool is_exiting;

int __cxa_atexit(void (*)(void *), void *, void *);

void markers_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pending = spare = NULL, last = &pending;
}

static void note_exit(void *unused) {
    (void)unused;
    pthread_mutex_lock(&lock);
    is_exiting = true;
    pthread_mutex_unlock(&lock);
}

/* Registered after the vendor's own handlers, so that it runs before those take its library apart. */
static void expect_exit(void) {
    static atomic_flag is_expected;
    if (!atomic_flag_test_and_set(&is_expected)) __cxa_atexit(note_exit, NULL, NULL);
}

void while_vendor_lives(void (*call)(void)) {
    expect_exit();
    pthread_mutex_lock(&lock);
    if (!is_exiting) call();
    pthread_mutex_unlock(&lock);
}

void *marker_take(const struct marker_kind *kind, void *owner) {
    pthread_mutex_lock(&lock);
    struct marker **link = &spare;
    while (*link && ((*link)->kind != kind || (*link)->owner != owner)) link = &(*link)->next;
    struct marker *found = *link;
    if (found) *link = found->next;
    pthread_mutex_unlock(&lock);
    void *event = found ? found->event : kind->create(owner);
    free(found);
    return event;
}

void marker_watch(const struct marker_kind *kind, void *owner, void *event, void *stream, ticket entered) {
    struct marker *marker = malloc(sizeof *marker);
    if (!marker) return queue_leave(entered);
    *marker = (struct marker){NULL, kind, owner, event, stream, entered};
    expect_exit();
    pthread_mutex_lock(&lock);
    *last = marker, last = &marker->next;
    pthread_mutex_unlock(&lock);
}

static void collect(bool gives_up) {
    struct marker **link = &pending, *unfinished = NULL;
    for (struct marker *marker; (marker = *link);) {
        bool is_behind = unfinished && unfinished->stream == marker->stream;
        if (gives_up || (!is_behind && marker->kind->is_done(marker->event))) {
            queue_leave(marker->entered);
            *link = marker->next, marker->next = spare, spare = marker;
        } else {
            unfinished = marker, link = &marker->next;
        }
    }
    last = link;
}

bool markers_poll(void) {
    pthread_mutex_lock(&lock);
    collect(is_exiting);
    bool has_any = pending;
    pthread_mutex_unlock(&lock);
    return has_any;
}

void markers_forget(void) {
    for (int64_t deadline = now() + DRAIN_TIMEOUT; markers_poll() && now() < deadline;) pause_for(100 * MICROSECOND);
    pthread_mutex_lock(&lock);
    collect(true);
    for (struct marker *marker; (marker = spare); free(marker)) {
        spare = marker->next;
        if (!is_exiting) marker->kind->destroy(marker->event);
    }
    pthread_mutex_unlock(&lock);
}
