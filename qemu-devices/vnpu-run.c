/* An example driver: runs an ONNX model once on a vNPU, as root in a Linux guest. It polls, and uses no DMA.
 * Build: gcc -std=c11 -O2 -o vnpu-run vnpu-run.c */
#define _DEFAULT_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "vnpu.h"

#ifdef __aarch64__
#define WINDOW_FILE "resource2_wc" /* Device memory would fault on unaligned access. */
#else
#define WINDOW_FILE "resource2" /* On x86-64, write combining would let a count overtake its bytes. */
#endif

enum { WORK_QUEUE = 1, CONTROL_TIMEOUT_SECONDS = 30, POLL_MICROSECONDS = 100, EXIT_USAGE = 2 };
enum direction { SEND, RECEIVE };
struct bytes { char *data; size_t size; };

static const char *address;
static void *registers;
static struct vnpu_window *window;
static bool work_queue_is_open;

static void close_work_queue(void);

static _Noreturn void fail(int status, const char *format, ...)
{
    static int first_status; /* Closing may fail too, and must not hide the cause. */
    if (!first_status) {
        first_status = status;
        va_list arguments;
        va_start(arguments, format);
        fputs("vnpu-run: ", stderr);
        vfprintf(stderr, format, arguments);
        fputc('\n', stderr);
        va_end(arguments);
    }
    close_work_queue();
    exit(first_status);
}

static struct bytes read_all(FILE *file, const char *name)
{
    struct bytes all = {0};
    for (size_t capacity = 65536; file && !ferror(file); capacity *= 2) {
        if (!(all.data = realloc(all.data, capacity))) break;
        all.size += fread(all.data + all.size, 1, capacity - all.size, file);
        if (feof(file)) return all;
    }
    fail(1, "cannot read %s: %s", name, strerror(errno));
}

static int open_attribute(const char *name, int flags)
{
    char path[256];
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s/%s", address, name);
    int descriptor = open(path, flags);
    if (descriptor < 0) fail(1, "cannot open %s: %s", path, strerror(errno));
    return descriptor;
}

/* Returns the number at an index in a sysfs file of hexadecimal numbers. */
static unsigned long long read_attribute(const char *name, int index)
{
    FILE *file = fdopen(open_attribute(name, O_RDONLY), "r");
    unsigned long long value = 0;
    for (int i = 0; i <= index; i++)
        if (!file || fscanf(file, "%llx", &value) != 1) fail(1, "cannot read the %s of %s", name, address);
    fclose(file);
    return value;
}

/* Each row of "resource" has a BAR's first address, last address and flags. */
static uint64_t bar_start(int bar) { return read_attribute("resource", 3 * bar); }
static uint64_t bar_size(int bar) { return read_attribute("resource", 3 * bar + 1) - bar_start(bar) + 1; }

static void *map_bar(const char *name, int bar, size_t size)
{
    size_t offset = bar_start(bar) % sysconf(_SC_PAGESIZE); /* A small BAR need not begin a page. */
    char *page = mmap(NULL, offset + size, PROT_READ | PROT_WRITE, MAP_SHARED, open_attribute(name, O_RDWR), 0);
    if (page == MAP_FAILED) fail(1, "cannot map BAR %d of %s: %s", bar, address, strerror(errno));
    return page + offset;
}

static void attach(void)
{
    char signature[4];
    bool is_ivshmem = read_attribute("vendor", 0) == VNPU_IVSHMEM_VENDOR
        && read_attribute("device", 0) == VNPU_IVSHMEM_DEVICE;
    bool is_vfio_user = read_attribute("class", 0) == VNPU_CLASS
        && pread(open_attribute("config", O_RDONLY), signature, 4, VNPU_SIGNATURE_OFFSET) == 4
        && !memcmp(signature, VNPU_SIGNATURE, 4);
    if (!(is_ivshmem || is_vfio_user) || bar_size(VNPU_WINDOW_BAR) < VNPU_WINDOW_SIZE)
        fail(1, "%s is not a vNPU%s", address, geteuid() ? ", or only root can tell" : "");
    if (write(open_attribute("enable", O_WRONLY), "1", 1) != 1)
        fail(1, "cannot enable %s: %s", address, errno == EBUSY ? "a kernel driver has it" : strerror(errno));
    window = map_bar(WINDOW_FILE, VNPU_WINDOW_BAR, VNPU_WINDOW_SIZE);
    if (memcmp(window->magic, VNPU_WINDOW_MAGIC, sizeof window->magic))
        fail(1, "%s is not a vNPU: BAR 2 does not begin with " VNPU_WINDOW_MAGIC, address);
    if (window->queue_count <= WORK_QUEUE || window->queue_size <= sizeof(struct vnpu_queue) + 1
        || (uint64_t)window->queue_count * window->queue_size > VNPU_WINDOW_SIZE - VNPU_PAGE_SIZE)
        fail(1, "%s reports an impossible layout of queues", address);
    registers = map_bar("resource0", VNPU_REGISTER_BAR, VNPU_DOORBELL_OFFSET + sizeof(uint32_t));
}

static time_t now(void)
{
    struct timespec reading;
    clock_gettime(CLOCK_MONOTONIC, &reading);
    return reading.tv_sec;
}

static void pause_or_time_out(time_t deadline)
{
    if (deadline && now() >= deadline) fail(1, "%s did not answer in %d seconds", address, CONTROL_TIMEOUT_SECONDS);
    usleep(POLL_MICROSECONDS);
}

/* Returns whether the session has the version that was asked for. */
static int ask_for_session(uint64_t version)
{
    uint64_t session = 0;
    while (!session)
        if (getrandom(&session, sizeof session, 0) < 0) fail(1, "cannot get a random number: %s", strerror(errno));
    vnpu_release(&window->version_wanted, version);
    vnpu_release(&window->session_wanted, session);
    vnpu_ring_doorbell(registers);
    time_t deadline = now() + CONTROL_TIMEOUT_SECONDS;
    while (vnpu_acquire(&window->session_granted) != session) pause_or_time_out(deadline);
    return version == 1 || vnpu_acquire(&window->version_granted) == version;
}

static void start_session(void)
{
    uint64_t version = window->newest_version < VNPU_NEWEST_VERSION ? window->newest_version : VNPU_NEWEST_VERSION;
    if (version < window->oldest_version || version < VNPU_OLDEST_VERSION)
        fail(1, "the device speaks versions %u to %u, and this driver %d to %d", window->oldest_version,
             window->newest_version, VNPU_OLDEST_VERSION, VNPU_NEWEST_VERSION);
    /* Twice, since a grant that was already under way may clear the version that is first asked for. */
    if (!ask_for_session(version) && !ask_for_session(version)) fail(1, "the device refused version %d", (int)version);
}

/* Moves bytes through a ring piece by piece, since they may be more than it holds. */
static void transfer(int number, enum direction direction, void *buffer, size_t size)
{
    struct vnpu_queue *queue = (void *)((char *)(window + 1) + (size_t)number * window->queue_size);
    size_t ring_size = (window->queue_size - sizeof *queue) / 2;
    char *ring = (char *)(queue + 1) + (direction == SEND ? 0 : ring_size);
    vnpu_word *our_count = direction == SEND ? &queue->request_produced : &queue->reply_consumed;
    vnpu_word *device_count = direction == SEND ? &queue->request_consumed : &queue->reply_produced;
    /* Work has no deadline: it takes as long as its model needs. */
    time_t deadline = number == VNPU_CONTROL_QUEUE ? now() + CONTROL_TIMEOUT_SECONDS : 0;
    for (char *cursor = buffer; size;) {
        uint64_t closed = vnpu_acquire(&queue->closed); /* First, so that a reply made before closing is seen. */
        uint64_t position = vnpu_acquire(our_count), offset = position % ring_size;
        uint64_t piece = vnpu_acquire(device_count) + (direction == SEND ? ring_size : 0) - position;
        if (piece > ring_size) fail(1, "queue %d has an impossible count", number);
        if (closed && (direction == SEND || !piece))
            fail(1, "the device closed queue %d, for reason %llu", number, (unsigned long long)closed);
        if (!piece) {
            pause_or_time_out(deadline);
            continue;
        }
        if (piece > size) piece = size;
        if (piece > ring_size - offset) piece = ring_size - offset;
        if (direction == SEND) memcpy(ring + offset, cursor, piece);
        else memcpy(cursor, ring + offset, piece);
        vnpu_release(our_count, position + piece);
        vnpu_ring_doorbell(registers);
        cursor += piece;
        size -= piece;
    }
}

/* Returns the closing quote of a JSON string, or the end of the text. */
static const char *string_end(const char *text)
{
    for (text++; *text && *text != '"'; text++)
        if (*text == '\\' && text[1]) text++;
    return text;
}

/* Finds a value by its quoted key and colon. Nested objects and strings may hold the same text, and are skipped. */
static const char *find_field(const char *json, const char *key)
{
    for (int depth = 0; *json; json++) {
        if (depth == 1 && !strncmp(json, key, strlen(key))) return json + strlen(key);
        if (*json == '"' && !*(json = string_end(json))) break;
        depth += (*json == '{') - (*json == '}');
    }
    return NULL;
}

/* Sends a request with at most one part, and copies the parts of its reply to output, if there is one. */
static void call(int queue, char *request, struct bytes part, FILE *output)
{
    static char reply[VNPU_MAX_JSON + 1], chunk[1 << 20];
    struct vnpu_prefix prefix = {.json_length = strlen(request)};
    memcpy(prefix.magic, VNPU_MESSAGE_MAGIC, sizeof prefix.magic);
    transfer(queue, SEND, &prefix, sizeof prefix);
    transfer(queue, SEND, request, prefix.json_length);
    transfer(queue, SEND, part.data, part.size);

    transfer(queue, RECEIVE, &prefix, sizeof prefix);
    if (memcmp(prefix.magic, VNPU_MESSAGE_MAGIC, sizeof prefix.magic) || prefix.json_length > VNPU_MAX_JSON)
        fail(1, "the reply on queue %d is not a message", queue);
    transfer(queue, RECEIVE, reply, prefix.json_length);
    reply[prefix.json_length] = '\0';

    const char *error = find_field(reply, "\"error\":"), *status = find_field(reply, "\"status\":");
    if (error && *error == '"') { /* Its escapes stay, which keeps it on one line. */
        long code = status ? strtol(status, NULL, 10) : 1;
        fail(code >= 1 && code <= 255 ? code : 1, "%.*s", (int)(string_end(error) - error - 1), error + 1);
    }
    const char *lengths = find_field(reply, "\"parts\":");
    if (!lengths || *lengths != '[') fail(1, "the reply on queue %d has no list of parts", queue);
    for (char *end; *lengths == '[' || *lengths == ','; lengths = end) {
        for (uint64_t left = strtoull(lengths + 1, &end, 10), size; left; left -= size) {
            size = left < sizeof chunk ? left : sizeof chunk;
            transfer(queue, RECEIVE, chunk, size);
            if (output && (fwrite(chunk, 1, size, output) != size || fflush(output)))
                fail(1, "cannot write the output: %s", strerror(errno));
        }
    }
}

static void close_work_queue(void)
{
    if (!work_queue_is_open) return;
    work_queue_is_open = false;
    char request[64];
    snprintf(request, sizeof request, "{\"op\":\"close\",\"queue\":%d,\"parts\":[]}", WORK_QUEUE);
    call(VNPU_CONTROL_QUEUE, request, (struct bytes){0}, NULL);
}

static char *escape(const char *text)
{
    char *escaped = calloc(strlen(text) + 1, sizeof "\\u0000"), *end = escaped;
    if (!escaped) fail(1, "out of memory");
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        end += sprintf(end, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    return escaped;
}

/* A shape goes into JSON as it is, and JSON forbids leading zeros. An empty one is a scalar's. */
static bool is_shape(const char *text)
{
    while (*text) {
        size_t digits = strspn(text, "0123456789");
        if (!digits || (digits > 1 && *text == '0')) return false;
        text += digits;
        if (*text == ',' && text[1]) text++;
    }
    return true;
}

int main(int argc, char **argv)
{
    static char request[VNPU_MAX_JSON], run_request[VNPU_MAX_JSON];
    if (argc != 6) fail(EXIT_USAGE, "usage: vnpu-run PCI_ADDRESS MODEL.onnx INPUT_NAME DTYPE SHAPE < input > output");
    address = argv[1];
    if (!*address || address[strspn(address, "0123456789abcdef:.")])
        fail(EXIT_USAGE, "PCI_ADDRESS must look like 0000:01:00.0");
    if (!is_shape(argv[5])) fail(EXIT_USAGE, "SHAPE must look like 1,3,224,224, or be empty for a scalar");
    signal(SIGPIPE, SIG_IGN); /* A reader that leaves early must not leave the model loaded. */

    struct bytes model = read_all(fopen(argv[2], "rb"), argv[2]), input = read_all(stdin, "standard input");
    if (snprintf(run_request, sizeof run_request,
                 "{\"op\":\"run\",\"inputs\":[{\"name\":\"%s\",\"dtype\":\"%s\",\"shape\":[%s]}],\"parts\":[%zu]}",
                 escape(argv[3]), escape(argv[4]), argv[5], input.size) >= VNPU_MAX_JSON)
        fail(EXIT_USAGE, "the arguments are too long");

    attach();
    start_session();
    snprintf(request, sizeof request, "{\"op\":\"open\",\"queue\":%d,\"slice\":null,\"parts\":[]}", WORK_QUEUE);
    call(VNPU_CONTROL_QUEUE, request, (struct bytes){0}, NULL);
    work_queue_is_open = true;
    snprintf(request, sizeof request, "{\"op\":\"load\",\"parts\":[%zu]}", model.size);
    call(WORK_QUEUE, request, model, NULL);
    call(WORK_QUEUE, run_request, input, stdout);
    close_work_queue();
    return 0;
}
