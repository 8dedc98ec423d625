/* The ways to allocate that CUDA and HIP have in common. Each is a handler for WRAP. */
#pragma once

#include "streams.h"

#define PER_THREAD ((void *)2) /* The stream that a null one means, in a call's per-thread form. */

struct extent {
    size_t width, height, depth;
};

/* Each of the two defines these. */
void *current_context(void);
int exchange_capture_mode(int *mode);

word allocate(struct args *args);
word allocate_pitched(struct args *args);
word create_array(struct args *args, int dimensions, bool has_levels);
uint64_t array_size(struct extent extent, uint64_t element, unsigned levels, unsigned flags);
word report_memory(struct args *args, int free, int total);

word create_pool(struct args *args);
word destroy_pool(struct args *args);
word allocate_from_pool(struct args *args, int pool, int stream, void *default_stream);
word add_allocation_node(struct args *args);
word launch_graph(struct args *args, void *default_stream);
void refresh_pools(void);

word create_block(struct args *args);
word retain_block(struct args *args);
word release_block(struct args *args);
word map_block(struct args *args);
word unmap_blocks(struct args *args);
