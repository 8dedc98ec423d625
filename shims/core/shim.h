/* All that a platform's file needs of the core. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef uintptr_t word;

/* Each platform defines one. */
extern const struct platform {
    const char *name;
    const char *libraries[3]; /* How the names of the vendor's libraries begin. */
    int out_of_memory, failure;
    void (*refresh)(void); /* If set, called ten times a second. */
} platform;

struct device {
    uint64_t memory; /* 0 if the platform does not say. */
    char model[256];
    char address[32];   /* On the PCI bus, if that is known. */
    char selector[320]; /* What slice_device() is to give. */
};

/* Each platform defines this too, for `card-create`. It returns the number of devices, or minus the driver's error. */
EXPORT int64_t vnpu_probe(int index, struct device *device);

/* calls.c: calls are passed on as the registers and stack words that they came in, so no vendor's header is needed. */

struct call {
    const char *name;
    void *real;
};

struct args {
    struct call *call;
    word at[18];
    double floats[8];
};

#define PARAMETERS                                                                                                  \
    word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m, word n, \
        word o, word p, word q, word r, double s, double t, double u, double v, double w, double x, double y, double z
#define ARGS_OF(call)                                                                            \
    {                                                                                            \
        call, {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r}, { s, t, u, v, w, x, y, z } \
    }

extern _Thread_local bool is_inside; /* What a vendor's library calls of itself has been counted already. */

/* Export `name`, as `handler(args, ...)`. */
#define WRAP(name, handler, ...)                     \
    EXPORT word name(PARAMETERS) {                   \
        static struct call call = {#name, NULL};     \
        struct args args = ARGS_OF(&call);           \
        if (is_inside) return forward(&args);        \
        is_inside = true;                            \
        word result = handler(&args, ##__VA_ARGS__); \
        is_inside = false;                           \
        return result;                               \
    }

typedef int (*function)();
/* The vendor's own function. One that it lacks gives `platform.failure`. */
#define REAL(name)                              \
    ({                                          \
        static struct call call = {name, NULL}; \
        vendor_function(&call);                 \
    })
function vendor_function(struct call *call);
word forward(struct args *args);

/* slice.c */

bool slice_attach(void); /* False, once the reason has been printed, if this program may not use the device. */
const char *slice_device(void);
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* queue.c: XSched's queue at level 1, except that the caller waits, so that no argument has to be kept. */

typedef int64_t ticket; /* 0 is a refusal. */
ticket queue_enter(void);
ticket queue_enter_running(void); /* For a command that has started without passing the gate. */
void queue_leave(ticket entered);
void queue_cancel(void); /* In place of queue_leave, if nothing was launched. */

/* markers.c: for platforms that tell of a command's end only when they are asked. */

struct marker_kind {
    void *(*create)(void *owner);
    bool (*is_done)(void *event); /* True after an error too. */
    void (*destroy)(void *event);
};

void *marker_take(const struct marker_kind *kind, void *owner);
/* It leaves the queue when the event is done, and the event goes back to its owner's spares. */
void marker_watch(const struct marker_kind *kind, void *owner, void *event, void *stream, ticket entered);
void markers_forget(void); /* Before anything that events rest on is destroyed. */

/* memory.c */

bool memory_reserve(uint64_t size);
void memory_force(uint64_t size); /* For what the driver has taken already. */
void memory_release(uint64_t size);
void memory_clamp(uint64_t *total, uint64_t *free); /* From the device's figures to the slice's. */
uint64_t product(uint64_t a, uint64_t b);           /* It stops short of overflowing. */
bool memory_record(word handle, uint64_t size, void *owner);
void memory_forget(word handle);
void memory_release_all(void *owner);
/* Handlers. `handle` says which argument is the handle, or points to where the new one goes. */
word memory_allocate(struct args *args, int handle, uint64_t size, void *owner);
word memory_free(struct args *args, int handle);
word destroy_owner(struct args *args); /* A context or device, whose events and memory go with it. */

/* table.c: by handle, for any thread. */

struct entry {
    struct entry *next;
    word key;
    uint64_t size;
    void *data;
};

struct table {
    struct entry *buckets[1 << 12];
    struct table *next_used;
    bool is_used;
};

bool table_put(struct table *table, word key, uint64_t size, void *data);
bool table_get(struct table *table, word key, struct entry *found);
bool table_take(struct table *table, word key, struct entry *found);
uint64_t table_drop(struct table *table, void *data); /* All that have this data. It returns the sum of their sizes. */
