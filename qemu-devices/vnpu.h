/* The vNPU device, for drivers in C11. SPECIFICATION.md says what each part means. */
#ifndef VNPU_H
#define VNPU_H

#include <stdatomic.h>
#include <stdint.h>

#define VNPU_OLDEST_VERSION 1
#define VNPU_NEWEST_VERSION 2

#define VNPU_IVSHMEM_VENDOR 0x1af4
#define VNPU_IVSHMEM_DEVICE 0x1110
#define VNPU_DEFAULT_VENDOR 0x1af4
#define VNPU_DEFAULT_DEVICE 0x10f0
#define VNPU_CLASS 0x120000
#define VNPU_SIGNATURE_OFFSET 0x44 /* In configuration space. */
#define VNPU_SIGNATURE "vNPU"

#define VNPU_REGISTER_BAR 0
#define VNPU_DOORBELL_OFFSET 12
#define VNPU_WINDOW_BAR 2
#define VNPU_WINDOW_SIZE 0x8000000
#define VNPU_WINDOW_MAGIC "vNPU-BAR"
#define VNPU_PAGE_SIZE 4096

#define VNPU_FEATURE_DMA 1
#define VNPU_CONTROL_QUEUE 0
#define VNPU_MAX_LEASES 16
#define VNPU_MIN_DMA_SIZE 0x3000
#define VNPU_MAX_DMA_SIZE 0x4000000

#define VNPU_MESSAGE_MAGIC "vNPU"
#define VNPU_MAX_JSON 0x100000
#define VNPU_MAX_PARTS 65536

#define VNPU_CLOSED_ENDED 1
#define VNPU_CLOSED_BAD_COUNT 2
#define VNPU_CLOSED_DMA_FAULT 3

#define VNPU_STATUS_FAILED 1
#define VNPU_STATUS_BAD_INPUT 2
#define VNPU_STATUS_NOT_FOUND 3
#define VNPU_STATUS_DOES_NOT_FIT 4
#define VNPU_STATUS_NOT_READY 5

typedef _Atomic uint64_t vnpu_word;

/* The first page of the window. */
struct vnpu_window {
    char magic[8];
    uint32_t oldest_version;
    uint32_t newest_version;
    uint32_t queue_count;
    uint32_t queue_size;
    uint64_t memory;
    char name[64];
    uint64_t features;
    uint8_t reserved0[24];
    vnpu_word session_wanted;
    vnpu_word version_wanted;
    uint8_t reserved1[48];
    vnpu_word session_granted;
    vnpu_word version_granted;
    uint8_t reserved2[3888];
};

/* The header of a queue. The two rings follow it. */
struct vnpu_queue {
    vnpu_word request_produced;
    uint8_t reserved0[56];
    vnpu_word request_consumed;
    uint8_t reserved1[56];
    vnpu_word reply_produced;
    uint8_t reserved2[56];
    vnpu_word reply_consumed;
    uint8_t reserved3[56];
    vnpu_word closed;
    uint8_t reserved4[56];
    vnpu_word signals;
    uint8_t reserved5[3768];
};

/* The start of a message. */
struct vnpu_prefix {
    char magic[4];
    uint32_t json_length;
};

static inline uint64_t vnpu_acquire(vnpu_word *word)
{
    return atomic_load_explicit(word, memory_order_acquire);
}

static inline void vnpu_release(vnpu_word *word, uint64_t value)
{
    atomic_store_explicit(word, value, memory_order_release);
}

static inline void vnpu_ring_doorbell(void *registers)
{
    atomic_thread_fence(memory_order_seq_cst);
    *(volatile uint32_t *)((char *)registers + VNPU_DOORBELL_OFFSET) = 0;
}

#endif
