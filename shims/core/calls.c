/* Passing a call on to the vendor's library. */
#include "core.h"

_Thread_local bool is_inside;

static int lacking(void) { return platform.failure; }

function vendor_function(struct call *call) {
    void *real = __atomic_load_n(&call->real, __ATOMIC_RELAXED);
    if (!real) __atomic_store_n(&call->real, real = find_vendors(call->name), __ATOMIC_RELAXED);
    return real ? (function)real : lacking;
}

word forward(struct args *args) {
    word *a = args->at;
    double *f = args->floats;
    word (*real)(PARAMETERS) = (void *)vendor_function(args->call);
    return real(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15],
                a[16], a[17], f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7]);
}
