/* What a slice's programs and its card share. vnpu/card/gate_page.py is the card's side. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define PAGE_VERSION 1
#define SLOTS 64
#define BUCKETS 528

typedef _Atomic int64_t shared;

/* Only its program writes a slot, so nobody waits for a lock that a dead one holds. The card clears it afterwards. */
struct slot {
    shared waiting, in_flight;
    shared beat;   /* When it last ran. A program that is stopped must not keep the card. */
    shared held;   /* Bytes. */
    shared wanted; /* Bytes that it is about to hold, unless the others' leave no room. */
    shared unused[3];
};

struct page {
    _Atomic int32_t is_open; /* The gate, which is a futex. */
    int32_t unused;
    shared card_beat;
    shared budget;      /* Nanoseconds of work that a program may have in flight. */
    shared least_depth; /* Commands that it may have, however long they are. */
    shared linger;      /* How long the slice keeps its turn with nothing in flight. */
    shared cap;         /* Millionths of the device, for while the card is silent. */
    shared memory;
    shared is_counting; /* The card has started again, and not all programs have said what they hold. */
    shared is_deleted;
    shared busy, busy_until;
    shared unused_too[5];
    struct slot slots[SLOTS];
    /* As in vnpu/card/meter.py. */
    shared failed_calls, memory_refusals, bytes_in, bytes_out, call_microseconds, active, peak;
    shared buckets[BUCKETS];
};

/* The card's one message. It comes with the page and the scheduler's doorbell, unless it is a refusal. */
struct hello {
    int32_t version, slot;
    char platform[24];
    char text[992]; /* Which device it is, or the reason for a refusal. */
};
