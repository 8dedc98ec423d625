/* Finding the vendor's functions, for the shim and for a program that opens the vendor's library by itself.
 *
 * dlsym on a library skips what was preloaded. So such a program is given a handle instead: an empty library that
 * depends on the shim and then on the one that it opened. dlsym itself is left alone, since a hook breaks other code.
 */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

#define MOST_LIBRARIES 8

static void *system_dlopen(const char *path, int mode) {
    static void *(*_Atomic next)(const char *, int);
    if (!next) next = dlsym(RTLD_NEXT, "dlopen");
    return next(path, mode);
}

static struct link_map *library_at(const void *address) {
    struct link_map *library = NULL;
    dladdr1(address, &(Dl_info){0}, (void **)&library, RTLD_DL_LINKMAP);
    return library;
}

/* What follows the stem of one of the vendor's libraries in a file's name, or NULL. */
static const char *after_stem(const char *name) {
    for (const char *const *stem = platform.libraries; *stem; stem++)
        if (!strncmp(name, *stem, strlen(*stem))) return name + strlen(*stem);
    return NULL;
}

struct paths {
    int count;
    const char *of[MOST_LIBRARIES];
};

static int note_if_vendors(struct dl_phdr_info *loaded, size_t size, void *found_paths) {
    (void)size;
    struct paths *found = found_paths;
    const char *name = basename(loaded->dlpi_name);
    if (after_stem(name + (strncmp(name, "real-", 5) ? 0 : 5))) found->of[found->count++] = loaded->dlpi_name;
    return found->count == MOST_LIBRARIES;
}

/* By name among what is loaded: RTLD_NEXT misses a library that came with a Python module, as most do. */
void *find_vendors(const char *name) {
    struct paths found = {0};
    dl_iterate_phdr(note_if_vendors, &found);
    for (int n = 0; n < found.count; n++) {
        void *library = system_dlopen(found.of[n], RTLD_LAZY | RTLD_NOLOAD);
        void *symbol = library ? dlsym(library, name) : NULL;
        if (symbol && library_at(symbol) != library_at(&platform)) return symbol; /* Its library is kept open. */
        if (library) dlclose(library);
    }
    dlerror();
    return NULL;
}

static bool is_vendors(const char *path) {
    const char *rest = after_stem(basename(path));
    return rest && (!*rest || *rest == '.');
}

static Dl_serinfo *search_path(struct link_map *library) {
    Dl_serinfo size, *path = NULL;
    if (library && !dlinfo(library, RTLD_DI_SERINFOSIZE, &size) && (path = malloc(size.dls_size))) {
        *path = size;
        dlinfo(library, RTLD_DI_SERINFO, path);
    }
    return path;
}

/* The linker would look in the caller's RUNPATH, and now sees only the shim. Both their paths end with the system's. */
static void *open_for(const void *caller, const char *name, int mode) {
    if (strchr(name, '/')) return system_dlopen(name, mode);
    Dl_serinfo *its = search_path(library_at(caller)), *own = search_path(library_at(&platform));
    unsigned count = its && own ? its->dls_cnt : 0, own_count = own ? own->dls_cnt : 0;
    while (count && own_count && !strcmp(its->dls_serpath[count - 1].dls_name, own->dls_serpath[--own_count].dls_name))
        count--;
    void *library = system_dlopen(name, mode | RTLD_NOLOAD);
    for (unsigned n = 0; n < count && !library; n++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", its->dls_serpath[n].dls_name, name);
        library = system_dlopen(path, mode);
    }
    free(its);
    free(own);
    return library ?: system_dlopen(name, mode);
}

static const char *soname_of(const struct link_map *library) {
    word strings = 0, name = 0;
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == DT_STRTAB) strings = entry->d_un.d_ptr;
        if (entry->d_tag == DT_SONAME) name = entry->d_un.d_val;
    }
    return name ? (char *)(strings + name) : basename(library->l_name);
}

__attribute__((noinline)) static void *open_handle(const void *caller, const char *name, int mode) {
    struct link_map *library = open_for(caller, name, mode);
    if (!library || !is_vendors(soname_of(library))) return library;
    const char *shim = library_at(&platform)->l_name;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*shandle-%s", (int)(basename(shim) - shim), shim, soname_of(library));
    void *handle = system_dlopen(path, mode & ~RTLD_NOLOAD);
    if (!handle) complain("A program cannot be held to its slice with %s. Update vnpu.", soname_of(library));
    return handle;
}

/* Any other library is opened by tail calls, so that the linker still sees who asked, and expands that one's $ORIGIN. */
EXPORT void *dlopen(const char *path, int mode) {
    if (path && is_vendors(path) && !strchr(path, '$')) return open_handle(__builtin_return_address(0), path, mode);
    return system_dlopen(path, mode);
}
