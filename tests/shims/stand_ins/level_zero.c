#include <level_zero/ze_api.h>

#include "device.h"

ze_result_t zeInit(ze_init_flags_t flags) { return 0; }
ze_result_t zeDriverGet(uint32_t *count, ze_driver_handle_t *drivers) { return *count = 1, 0; }
ze_result_t zeDeviceGet(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *devices) {
    return *count = 1, 0;
}
ze_result_t zeDeviceGetMemoryProperties(ze_device_handle_t device, uint32_t *count,
                                        ze_device_memory_properties_t *each) {
    return *count = 1, report(NULL, &each->totalSize);
}
ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
                                         const ze_command_queue_desc_t *about, ze_command_list_handle_t *made) {
    return make_queue(made);
}
ze_result_t zeCommandQueueCreate(ze_context_handle_t context, ze_device_handle_t device,
                                 const ze_command_queue_desc_t *about, ze_command_queue_handle_t *made) {
    return make_queue(made);
}
ze_result_t zeCommandListCreate(ze_context_handle_t context, ze_device_handle_t device,
                                const ze_command_list_desc_t *about, ze_command_list_handle_t *made) {
    return about->stype == ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC ? make_queue(made) : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}
ze_result_t zeCommandListClose(ze_command_list_handle_t list) { return 0; }
ze_result_t zeCommandQueueExecuteCommandLists(ze_command_queue_handle_t own, uint32_t count,
                                              ze_command_list_handle_t *lists, ze_fence_handle_t fence) {
    if (!lists) run(own); /* The shim's own list is empty. */
    return fence ? mark(fence, own) : 0;
}
ze_result_t zeFenceCreate(ze_command_queue_handle_t own, const ze_fence_desc_t *about, ze_fence_handle_t *made) {
    return about->stype == ZE_STRUCTURE_TYPE_FENCE_DESC ? make_queue(made) : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}
ze_result_t zeFenceQueryStatus(ze_fence_handle_t fence) { return is_done(fence) ? 0 : ZE_RESULT_NOT_READY; }
ze_result_t zeEventPoolCreate(ze_context_handle_t context, const ze_event_pool_desc_t *about, uint32_t count,
                              ze_device_handle_t *devices, ze_event_pool_handle_t *made) {
    return about->flags == ZE_EVENT_POOL_FLAG_HOST_VISIBLE && about->count ? 0 : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}
ze_result_t zeEventCreate(ze_event_pool_handle_t own, const ze_event_desc_t *about, ze_event_handle_t *made) {
    return about->signal == ZE_EVENT_SCOPE_FLAG_HOST ? make_queue(made) : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}
ze_result_t zeEventQueryStatus(ze_event_handle_t event) { return is_done(event) ? 0 : ZE_RESULT_NOT_READY; }
ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t list, ze_event_handle_t event, uint32_t count,
                                       ze_event_handle_t *awaited) {
    return mark(event, list);
}
ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *about, size_t size,
                             size_t alignment, ze_device_handle_t device, void **made) {
    return take(made, size, ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY);
}
ze_result_t zeMemFree(ze_context_handle_t context, void *address) { return give_back(address); }
