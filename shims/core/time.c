/* The clock, and ways to wait. None of them changes errno, which is the program's. */
#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "core.h"

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

void futex_wait(_Atomic int32_t *word, int32_t value, int64_t nanoseconds) {
    int saved = errno;
    syscall(SYS_futex, word, FUTEX_WAIT, value, &(struct timespec){nanoseconds / SECOND, nanoseconds % SECOND});
    errno = saved;
}

void futex_wake(_Atomic int32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT32_MAX); }

void pause_for(int64_t nanoseconds) { futex_wait(&(_Atomic int32_t){0}, 0, nanoseconds); }
