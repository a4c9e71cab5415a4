/* The backend for NVIDIA's GPUs. It links only the CUDA runtime, and asks that for what it needs of the driver. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

#define CUDA_TRY(call) KGEN_TRY((int)(call) == 0 ? KGEN(OK) : KGEN(DEVICE_ERROR))

kgen_status kgen_current_device(kgen_device* device) {
  static _Thread_local kgen_device known = {.index = -1};
  int index, major, minor, sm_count;
  CUDA_TRY(cudaGetDevice(&index));
  if (index >= KGEN_MAX_DEVICES) return KGEN(UNSUPPORTED_DEVICE);
  if (index != known.index) {
    CUDA_TRY(cudaSetDevice(index)); /* a new thread has no context until it asks for one */
    CUDA_TRY(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index));
    CUDA_TRY(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index));
    CUDA_TRY(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, index));
    known = (kgen_device){.index = index, .sm_count = sm_count};
    snprintf(known.architecture, sizeof known.architecture, "sm_%d", 10 * major + minor);
  }
  *device = known;
  return KGEN(OK);
}

/* Two threads may both load a function. One copy then goes unused. */
static kgen_status load(kgen_function* function, int device) {
  cudaLibrary_t library;
  cudaKernel_t kernel;
  CUDA_TRY(cudaLibraryLoadData(&library, function->image, NULL, NULL, 0, NULL, NULL, 0));
  CUDA_TRY(cudaLibraryGetKernel(&kernel, library, function->name));
  CUDA_TRY(cudaKernelSetAttributeForDevice(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, function->shared_bytes,
                                           device));
  function->loaded[device] = kernel;
  return KGEN(OK);
}

kgen_status kgen_launch(kgen_function* function, const kgen_call* call, int64_t blocks, void* params) {
  if (!function->loaded[call->device.index]) KGEN_TRY(load(function, call->device.index));
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                 .val.programmaticStreamSerializationAllowed = 1};
  const cudaLaunchConfig_t config = {.gridDim = {(unsigned)blocks, 1, 1},
                                     .blockDim = {(unsigned)function->threads, 1, 1},
                                     .dynamicSmemBytes = (size_t)function->shared_bytes,
                                     .stream = call->stream,
                                     .attrs = &overlap,
                                     .numAttrs = function->overlaps};
  CUDA_TRY(cudaLaunchKernelExC(&config, function->loaded[call->device.index], &params));
  return KGEN(OK);
}

typedef struct {
  __typeof__(cuTensorMapEncodeTiled)* tiled;
  __typeof__(cuTensorMapEncodeIm2col)* im2col;
  int version;
} driver_calls;

static kgen_status find_driver(driver_calls* driver) {
  CUDA_TRY(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&driver->tiled, 12000, 0, NULL));
  CUDA_TRY(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeIm2col", (void**)&driver->im2col, 12000, 0, NULL));
  if (!driver->tiled || !driver->im2col) return KGEN(DEVICE_ERROR);
  CUDA_TRY(cudaDriverGetVersion(&driver->version));
  return KGEN(OK);
}

kgen_status kgen_encode(kgen_tensor_map* map, const kgen_map_shape* shape) {
  static _Thread_local driver_calls driver;
  if (!driver.version) KGEN_TRY(find_driver(&driver));
  const CUtensorMapDataType type = shape->is_tf32              ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : shape->element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : shape->element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : shape->element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                                               : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const CUtensorMapSwizzle swizzle = shape->swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : shape->swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : shape->swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                                  : CU_TENSOR_MAP_SWIZZLE_NONE;
  cuuint64_t extents[5], strides[4] = {16};
  cuuint32_t box[5], steps[5] = {1, 1, 1, 1, 1};
  int lower[3], upper[3];
  int64_t bytes = shape->extents[0] * shape->element_bytes;
  for (int axis = 0; axis < 5; ++axis) {
    extents[axis] = (cuuint64_t)shape->extents[axis];
    box[axis] = (cuuint32_t)shape->box[axis];
  }
  for (int axis = 1; axis < shape->rank; ++axis) {
    strides[axis - 1] = (cuuint64_t)shape->strides_bytes[axis - 1];
    bytes += (shape->extents[axis] - 1) * shape->strides_bytes[axis - 1];
  }
  for (int axis = 0; shape->is_im2col && axis < shape->rank - 2; ++axis) {
    lower[axis] = (int)shape->lower[axis];
    upper[axis] = (int)shape->upper[axis];
    steps[axis + 1] = (cuuint32_t)shape->steps[axis];
  }
  CUtensorMap encoded;
  const cuuint32_t rank = (cuuint32_t)shape->rank;
  CUDA_TRY(shape->is_im2col
               ? driver.im2col(&encoded, type, rank, shape->base, extents, strides, lower, upper, box[0], box[1], steps,
                               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
               : driver.tiled(&encoded, type, rank, shape->base, extents, strides, box, steps,
                              CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  memcpy(map, &encoded, sizeof *map);
  /* Bit 21 of the second word, which CUTLASS clears for these drivers too. */
  if (bytes < 128 << 10 && driver.version <= 13010) map->opaque[10] &= (unsigned char)~(1 << 5);
  return KGEN(OK);
}
