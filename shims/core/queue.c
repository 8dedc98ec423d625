/* Launches wait here for the slice's turn, and for room among the commands in flight.
 *
 * The scheduler opens the gate and shuts it. A program rings for it when it starts to wait, when its last command ends
 * behind a shut gate, and when it gives its turn back. While the gate is open, a launch makes no system call.
 */
#include "core.h"

#define MOST_DEPTH 64
#define BEAT (100 * MILLISECOND)
#define SILENCE (2 * SECOND)     /* After which the card counts as dead. */
#define PATIENCE SECOND          /* With commands that may be waiting for one that has yet to be launched. */
#define BURST (20 * MILLISECOND) /* What a program saves up while it paces itself. */
#define FINE (50 * MICROSECOND)

/* All under slice.lock. */
static struct {
    int64_t busy_since, progressed_at;
    int64_t estimate; /* Of a command's length. */
    int64_t slack;    /* Commands beyond the bound. */
    int64_t paced_at, paced_busy, credit;
    bool is_full;
    _Atomic int32_t completions;
} own;

void queue_after_fork(void) { own = (__typeof__(own)){0}; }

/* The slice is busy while any of its programs has work in flight, and time in which several have counts once. */
static void charge(int64_t time) {
    struct page *page = slice.page;
    int64_t until = page->busy_until;
    while (until < time && !atomic_compare_exchange_weak(&page->busy_until, &until, time)) continue;
    page->busy += MAX(time - MAX(until, own.busy_since), 0);
}

static void count_call(int64_t nanoseconds) {
    int64_t microseconds = MIN(MAX(nanoseconds / MICROSECOND, 0), (1LL << 36) - 1);
    int shift = MAX(64 - __builtin_clzll(microseconds | 1) - 5, 0);
    slice.page->call_microseconds += microseconds;
    slice.page->buckets[(shift << 4) + (microseconds >> shift)]++;
}

static bool card_is_silent(int64_t time) { return slice.has_hung_up || time - slice.page->card_beat > SILENCE; }

/* Without a scheduler a program neither hangs nor takes the device: it keeps to the cap that it was last told. */
static bool is_within_cap(int64_t time) {
    int64_t busy = slice.page->busy, elapsed = time - own.paced_at;
    if (elapsed < SILENCE) own.credit += elapsed * slice.page->cap / 1000000 - MAX(busy - own.paced_busy, 0);
    own.credit = MIN(own.credit, BURST), own.paced_at = time, own.paced_busy = busy;
    return own.credit >= 0;
}

static int64_t bound(void) {
    int64_t depth = own.estimate ? MIN(slice.page->budget / own.estimate, MOST_DEPTH) : 0;
    return MAX(depth, slice.page->least_depth);
}

static bool has_room(int64_t time) {
    int64_t depth = bound();
    if (slice.slot->in_flight >= depth + own.slack && time - own.progressed_at > MAX(PATIENCE, 4 * own.estimate))
        own.slack = 4 * own.slack + 1, own.progressed_at = time;
    return slice.slot->in_flight < depth + own.slack;
}

static void count_in(int64_t time) {
    slice.slot->beat = time;
    if (slice.slot->in_flight++ == 0) own.busy_since = own.progressed_at = time;
}

/* It counts itself in and then looks, while the scheduler shuts and then counts. So one of them sees the other. */
static bool pass_gate(int64_t time) {
    if (card_is_silent(time)) return is_within_cap(time) && (count_in(time), true);
    if (!slice.page->is_open) return false;
    count_in(time);
    if (slice.page->is_open) return true;
    slice.slot->in_flight--;
    slice_ring();
    return false;
}

static void wait_for_room(int64_t time) {
    int32_t seen = own.completions;
    int64_t pause = MIN(own.estimate / 16, MILLISECOND);
    bool is_slow = time - own.progressed_at > 4 * FINE;
    own.is_full = true;
    pthread_mutex_unlock(&slice.lock);
    if (!markers_poll())
        futex_wait(&own.completions, seen, BEAT);
    else if (pause > FINE / 16 || is_slow) /* A sleep would outlast many short commands. */
        futex_wait(&own.completions, seen, MAX(pause, MICROSECOND));
    pthread_mutex_lock(&slice.lock);
}

static void wait_for_turn(int64_t time) {
    struct page *page = slice.page;
    bool is_pacing = card_is_silent(time);
    pthread_mutex_unlock(&slice.lock);
    is_pacing ? pause_for(MILLISECOND) : futex_wait(&page->is_open, 0, BEAT);
    pthread_mutex_lock(&slice.lock);
}

ticket queue_enter(void) {
    if (!slice_attach()) return 0;
    int64_t asked = now(), time = asked;
    bool is_waiting = false, has_rung = false;
    pthread_mutex_lock(&slice.lock);
    for (bool is_room; !((is_room = has_room(time)) && pass_gate(time)); time = now()) {
        if (!slice_attach()) {
            asked = 0;
            break;
        }
        slice.slot->beat = time;
        if (!is_waiting) slice.slot->waiting++;
        is_waiting = true;
        if (is_room && !has_rung) slice_ring();
        has_rung = is_room;
        is_room ? wait_for_turn(time) : wait_for_room(time);
    }
    slice.slot->waiting -= is_waiting;
    pthread_mutex_unlock(&slice.lock);
    return asked;
}

ticket queue_enter_running(void) {
    int64_t time = now();
    pthread_mutex_lock(&slice.lock);
    count_in(time);
    if (!slice.page->is_open) slice_ring();
    pthread_mutex_unlock(&slice.lock);
    return time;
}

static void count_out(ticket entered) {
    pthread_mutex_lock(&slice.lock);
    int64_t time = now();
    charge(time);
    if (entered) {
        /* It rises at once and falls slowly, so that a long command among short ones sets the bound. */
        int64_t length = MAX(time - own.progressed_at, 1);
        own.estimate = MAX(length, own.estimate - (own.estimate - length) / 8);
        own.progressed_at = time, own.slack = 0;
        count_call(time - entered);
    }
    if (--slice.slot->in_flight == 0 && !slice.page->is_open) slice_ring();
    own.completions++;
    /* Waking a launcher costs more than a short command does, so it is woken to launch several. */
    bool is_awaited = own.is_full && slice.slot->in_flight <= bound() / 2 + own.slack;
    own.is_full &= !is_awaited;
    pthread_mutex_unlock(&slice.lock);
    if (is_awaited) futex_wake(&own.completions);
}

void queue_leave(ticket entered) { count_out(entered); }

void queue_cancel(void) { count_out(0); }

static bool slice_is_idle(struct page *page, int64_t time) {
    for (struct slot *slot = page->slots; slot < page->slots + SLOTS; slot++)
        if ((slot->waiting || slot->in_flight) && time - slot->beat < 3 * BEAT) return false;
    return time - page->busy_until >= page->linger;
}

/* Returns how long the watcher may sleep. */
static int64_t tend(struct page *page, bool has_markers) {
    int64_t time = slice.slot->beat = now();
    if (slice.slot->in_flight) {
        charge(time);
    } else if (page->is_open && slice_is_idle(page, time)) {
        page->is_open = false;
        slice_ring();
    }
    bool is_wanted = !page->is_open || page->linger <= MILLISECOND;
    if (has_markers) return is_wanted ? MIN(MAX(own.estimate / 16, FINE), MILLISECOND) : MILLISECOND;
    int64_t work_left = MAX(own.progressed_at + slice.slot->in_flight * own.estimate - time, 0);
    if (page->is_open) return MAX(MIN(work_left + page->linger, 10 * MILLISECOND), FINE);
    return slice.slot->in_flight || card_is_silent(time) ? MILLISECOND : BEAT;
}

void *queue_watch(void *unused) {
    (void)unused;
    is_inside = true;
    for (int64_t checked_at = now();;) {
        struct page *page = slice.page;
        bool has_markers = markers_poll();
        int32_t was_open = page->is_open;
        pthread_mutex_lock(&slice.lock);
        int64_t pause = tend(page, has_markers);
        pthread_mutex_unlock(&slice.lock);
        futex_wait(&page->is_open, was_open, pause);
        if (now() - checked_at >= BEAT) {
            slice_keep_attached();
            if (platform.refresh) while_vendor_lives(platform.refresh);
            checked_at = now();
        }
    }
    return NULL;
}
