/* Stands in for a GPU under an exported library: each launch and tensor map goes to a function of the test's. */
#include <string.h>

#include "runtime.h"

char architecture[16] = "sm_90";
void (*on_launch)(const unsigned char* image, const char* name, int64_t blocks, int threads, int shared, void* params);
void (*on_encode)(void* map, const kgen_map_shape* shape);

kgen_status kgen_current_device(kgen_device* device) {
  *device = (kgen_device){.sm_count = 132};
  strcpy(device->architecture, architecture);
  return KGEN(OK);
}

kgen_status kgen_encode(kgen_tensor_map* map, const kgen_map_shape* shape) {
  on_encode(map, shape);
  return KGEN(OK);
}

kgen_status kgen_launch(kgen_function* function, const kgen_call* call, int64_t blocks, void* params) {
  on_launch(function->image, function->name, blocks, function->threads, function->shared_bytes, params);
  return KGEN(OK);
}
