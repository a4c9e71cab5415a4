/* The backend for AMD's GPUs. They have no tensor maps, so nothing calls kgen_encode. */
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

#define HIP_TRY(call) KGEN_TRY((call) == hipSuccess ? KGEN(OK) : KGEN(DEVICE_ERROR))

kgen_status kgen_current_device(kgen_device* device) {
  static _Thread_local kgen_device known = {.index = -1};
  int index;
  HIP_TRY(hipGetDevice(&index));
  if (index >= KGEN_MAX_DEVICES) return KGEN(UNSUPPORTED_DEVICE);
  if (index != known.index) {
    hipDeviceProp_t properties;
    HIP_TRY(hipGetDeviceProperties(&properties, index));
    known = (kgen_device){.index = index, .sm_count = properties.multiProcessorCount};
    const char* name = properties.gcnArchName; /* such as gfx942:sramecc+:xnack- */
    snprintf(known.architecture, sizeof known.architecture, "%.*s", (int)strcspn(name, ":"), name);
  }
  *device = known;
  return KGEN(OK);
}

/* Two threads may both load a function. One copy then goes unused. */
static kgen_status load(kgen_function* function, int device) {
  hipModule_t module;
  hipFunction_t kernel;
  HIP_TRY(hipModuleLoadData(&module, function->image));
  HIP_TRY(hipModuleGetFunction(&kernel, module, function->name));
  function->loaded[device] = kernel;
  return KGEN(OK);
}

kgen_status kgen_launch(kgen_function* function, const kgen_call* call, int64_t blocks, void* params) {
  if (!function->loaded[call->device.index]) KGEN_TRY(load(function, call->device.index));
  HIP_TRY(hipModuleLaunchKernel(function->loaded[call->device.index], (unsigned)blocks, 1, 1,
                                (unsigned)function->threads, 1, 1, (unsigned)function->shared_bytes, call->stream,
                                &params, NULL));
  return KGEN(OK);
}
