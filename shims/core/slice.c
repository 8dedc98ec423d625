/* This process's connection to its slice. The card knows a program by that alone, and frees its slot when it closes. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core.h"

#define DEVICES "/run/vnpu/devices"
#define SOCKET "gate.sock"
#define START_TIMEOUT (10 * SECOND) /* For a card that is starting again. */

enum answer { WELCOME, REFUSAL, SILENCE };

struct attachment slice = {.lock = PTHREAD_MUTEX_INITIALIZER};
static pthread_mutex_t attaching = PTHREAD_MUTEX_INITIALIZER;
static bool is_refused;
static int connection = -1, doorbell = -1;
static char folder[4096], device[sizeof((struct hello *)0)->text];

/* pthread_atfork itself is linked statically, from a library that a shim does without. */
int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);

void complain(const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "vnpu: %s\n", text);
}

/* A container's slice is found without the environment, which a login over SSH loses. */
static bool find_folder(void) {
    const char *named = getenv("VNPU_SLICE") ?: "", *slash = strrchr(named, '/');
    if (slash) return snprintf(folder, sizeof folder, "%.*s", (int)(slash - named), named);
    DIR *devices = opendir(DEVICES);
    bool is_found = false;
    for (struct dirent *each; devices && !is_found && (each = readdir(devices));) {
        snprintf(folder, sizeof folder, DEVICES "/%s/" SOCKET, each->d_name);
        is_found = (!*named || !strcmp(named, each->d_name)) && !access(folder, F_OK);
        *strrchr(folder, '/') = 0;
    }
    if (devices) closedir(devices);
    return is_found;
}

static int dial(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int within = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC), peer = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (snprintf(address.sun_path, sizeof address.sun_path, "%s/" SOCKET, folder) >= (int)sizeof address.sun_path)
        snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/" SOCKET, within);
    struct timeval patience = {.tv_sec = 1};
    setsockopt(peer, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(peer, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (connect(peer, (struct sockaddr *)&address, sizeof address)) {
        close(peer);
        peer = -1;
    }
    close(within);
    return peer;
}

/* It brings along what it has in flight and holds, of which a card that has started again knows nothing. */
static void move_in(struct page *page, struct slot *slot, int peer, int bell) {
    pthread_mutex_lock(&slice.lock);
    if (slice.page) {
        slot->held = slice.slot->held;
        slot->waiting = slice.slot->waiting;
        slot->in_flight = slice.slot->in_flight;
        close(connection);
        close(doorbell);
    }
    slot->beat = now();
    connection = peer, doorbell = bell;
    slice.slot = slot, slice.has_hung_up = false;
    slice.page = page;
    slice_ring();
    pthread_mutex_unlock(&slice.lock);
}

static enum answer greet(struct hello *hello) {
    int peer = dial(), given[2] = {-1, -1};
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof given)];
    } control;
    struct iovec body = {hello, sizeof *hello};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1, .msg_control = &control};
    message.msg_controllen = sizeof control;
    bool is_heard = peer >= 0 && recvmsg(peer, &message, MSG_CMSG_CLOEXEC | MSG_WAITALL) == sizeof *hello;
    if (is_heard && message.msg_controllen >= CMSG_LEN(sizeof given))
        memcpy(given, CMSG_DATA(&control.header), sizeof given);
    hello->text[sizeof hello->text - 1] = hello->platform[sizeof hello->platform - 1] = 0;

    struct page *page = MAP_FAILED;
    if (is_heard && hello->version != PAGE_VERSION)
        snprintf(hello->text, sizeof hello->text, "This shim and its card differ in version. Start the program again.");
    else if (is_heard && strcmp(hello->platform, platform.name))
        snprintf(hello->text, sizeof hello->text, "This program's slice is of %s, not %s.", hello->platform,
                 platform.name);
    else if (given[0] >= 0)
        page = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, given[0], 0);
    close(given[0]);
    if (page == MAP_FAILED) {
        close(peer);
        close(given[1]);
        return is_heard ? REFUSAL : SILENCE;
    }
    if (!slice.page) memcpy(device, hello->text, sizeof device);
    move_in(page, &page->slots[hello->slot], peer, given[1]);
    return WELCOME;
}

static void after_fork(void) {
    if (slice.page) {
        close(connection);
        close(doorbell);
    }
    slice = (struct attachment){.lock = PTHREAD_MUTEX_INITIALIZER};
    attaching = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    queue_after_fork();
    markers_after_fork();
    tables_after_fork();
}

__attribute__((constructor)) static void prepare_for_fork(void) { __register_atfork(NULL, NULL, after_fork, NULL); }

static bool start_watcher(void) {
    sigset_t all, before; /* The program's signals are for its own threads. */
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, queue_watch, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) complain("The shim cannot start its thread: %s.", strerror(error));
    return !error;
}

static bool attach(void) {
    if (!find_folder()) {
        complain("This program has no slice. Run it with `vnpu exec SLICE -- COMMAND`.");
        return false;
    }
    struct hello hello;
    enum answer answer;
    for (int64_t deadline = now() + START_TIMEOUT; (answer = greet(&hello)) == SILENCE; pause_for(SECOND / 10))
        if (now() > deadline || access(folder, F_OK)) {
            complain("The slice at %s does not answer. `vnpu slice-list` starts its card, if it still exists.", folder);
            return false;
        }
    if (answer == REFUSAL) complain("%s", hello.text);
    return answer == WELCOME && start_watcher();
}

bool slice_attach(void) {
    if (!slice.page || is_refused) {
        int saved = errno;
        pthread_mutex_lock(&attaching);
        is_refused = is_refused || (!slice.page && !attach());
        pthread_mutex_unlock(&attaching);
        errno = saved;
    }
    static atomic_flag is_told;
    if (!is_refused && slice.page->is_deleted && !atomic_flag_test_and_set(&is_told))
        complain("This program's slice has been deleted.");
    return !is_refused && !slice.page->is_deleted;
}

const char *slice_device(void) { return slice_attach() ? device : NULL; }

void slice_ring(void) {
    int saved = errno;
    send(doorbell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    errno = saved;
}

void slice_keep_attached(void) {
    struct hello hello;
    if (recv(connection, &hello, 1, MSG_DONTWAIT) == 0) slice.has_hung_up = true;
    if (slice.has_hung_up && !slice.page->is_deleted) greet(&hello);
}
