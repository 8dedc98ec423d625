/* What the core's own files share. */
#pragma once

#include <pthread.h>

#include "page.h"
#include "shim.h"

#define MICROSECOND 1000LL
#define MILLISECOND 1000000LL
#define SECOND 1000000000LL

/* The page is replaced when the card starts again, and then only under `lock`. An old one stays mapped. */
extern struct attachment {
    pthread_mutex_t lock;
    struct page *_Atomic page;
    struct slot *slot;
    _Atomic bool has_hung_up;
} slice;

int64_t now(void);
void pause_for(int64_t nanoseconds);
void futex_wait(_Atomic int32_t *word, int32_t value, int64_t nanoseconds);
void futex_wake(_Atomic int32_t *word);
void *find_vendors(const char *name);
void slice_ring(void);
void slice_keep_attached(void);
void *queue_watch(void *);
bool markers_poll(void);                     /* False if there are none to ask. */
void while_vendor_lives(void (*call)(void)); /* Not once the program has begun to exit. */

/* A child of fork has none of its parent's threads, commands or memory. */
void queue_after_fork(void);
void markers_after_fork(void);
void tables_after_fork(void);
