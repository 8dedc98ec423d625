/* Finding the vendor's functions. dlsym itself is left alone, since hooking it breaks unrelated code. */
#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

#define MOST_LIBRARIES 8

_Thread_local bool is_inside;

struct paths {
    int count;
    const char *of[MOST_LIBRARIES];
};

static int note_if_vendors(struct dl_phdr_info *loaded, size_t size, void *found_paths);

static int lacking(void) { return platform.failure; }

static bool is_ours(void *symbol) {
    Dl_info its, own;
    return dladdr(symbol, &its) && dladdr(&platform, &own) && its.dli_fbase == own.dli_fbase;
}

/* By name among what is loaded: RTLD_NEXT misses a library that came with a Python module, as most do. */
static void *find(const char *name) {
    struct paths found = {0};
    dl_iterate_phdr(note_if_vendors, &found);
    for (int n = 0; n < found.count; n++) {
        void *library = dlopen(found.of[n], RTLD_LAZY | RTLD_NOLOAD);
        void *symbol = library ? dlsym(library, name) : NULL;
        if (symbol && !is_ours(symbol)) return symbol; /* The library is kept, so that this stays valid. */
        if (library) dlclose(library);
    }
    dlerror();
    return NULL;
}

static int note_if_vendors(struct dl_phdr_info *loaded, size_t size, void *found_paths) {
    (void)size;
    struct paths *found = found_paths;
    const char *slash = strrchr(loaded->dlpi_name, '/'), *name = slash ? slash + 1 : loaded->dlpi_name;
    name += strncmp(name, "real-", 5) ? 0 : 5;
    for (const char *const *stem = platform.libraries; *stem && found->count < MOST_LIBRARIES; stem++)
        if (!strncmp(name, *stem, strlen(*stem))) found->of[found->count++] = loaded->dlpi_name;
    return 0;
}

function vendor_function(struct call *call) {
    void *real = __atomic_load_n(&call->real, __ATOMIC_RELAXED);
    if (!real) __atomic_store_n(&call->real, real = find(call->name), __ATOMIC_RELAXED);
    return real ? (function)real : lacking;
}

word forward(struct args *args) {
    word *a = args->at;
    double *f = args->floats;
    word (*real)(PARAMETERS) = (void *)vendor_function(args->call);
    return real(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15],
                a[16], a[17], f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7]);
}
