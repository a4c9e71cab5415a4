/* Written by kgen export, format 1. The next export replaces it. */
/* GPU kernels for sm_90a.
 *
 * Each function queues its work on a stream of the current device, and returns at once. It may be called from any
 * thread and captured in a graph. The first call with a new kind of sizes loads a binary, and is slower.
 *
 * Tensors are device pointers, laid out in the order in which their dimensions are written, slowest first, and
 * aligned to one element. An output must not overlap another tensor.
 *
 * The workspace is device memory that is aligned to 256 bytes and that nothing else uses until the work has ended. It
 * may hold anything, and may be NULL where the function's `_workspace_size` gives 0.
 */
#ifndef KERNELS_H
#define KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  KERNELS_OK = 0,
  KERNELS_INVALID_SIZE = 1,       /* a size is negative or over 2^48, or the sizes do not fit together */
  KERNELS_INVALID_POINTER = 2,    /* a tensor that has elements is NULL, or is not aligned to one */
  KERNELS_OVERLAP = 3,            /* an output overlaps another tensor or the workspace */
  KERNELS_INVALID_WORKSPACE = 4,  /* it is too small, NULL or not aligned */
  KERNELS_UNSUPPORTED_SIZE = 5,   /* the sizes are past the limits of every kernel here */
  KERNELS_UNSUPPORTED_DEVICE = 6, /* the library has no binary for the current device */
  KERNELS_DEVICE_ERROR = 7        /* a call to the GPU's runtime or driver failed */
} kernels_status;

const char* kernels_status_text(kernels_status status);

/* A cudaStream_t, without its header. NULL is the default stream. */
struct CUstream_st;

/*
 * kernel affine {
 *   x: f32[m, k]
 *   w: f32[n, k]
 *   alpha: f32 = 2
 *   out y: f32[m stride ld, n] = alpha * matmul(x, w)
 * }
 *
 * alpha: the spec's default is 2.0
 */
kernels_status kernels_affine(
    const void* x, const void* w, void* y,
    int64_t m, int64_t k, int64_t n, int64_t ld,
    float alpha,
    void* workspace, size_t workspace_bytes, struct CUstream_st* stream);
kernels_status kernels_affine_workspace_size(
    int64_t m, int64_t k, int64_t n, int64_t ld,
    size_t* workspace_bytes);

/*
 * kernel slide {
 *   x: f32[n, w, c]
 *   f: f32[k, s, c]
 *   out y: f32[n, q, k] = conv(x, f)
 * }
 */
kernels_status kernels_slide(
    const void* x, const void* f, void* y,
    int64_t n, int64_t w, int64_t c, int64_t k,
    int64_t s, int64_t stride_w, int64_t dilation_w, int64_t pad_before_w,
    int64_t pad_after_w,
    void* workspace, size_t workspace_bytes, struct CUstream_st* stream);
kernels_status kernels_slide_workspace_size(
    int64_t n, int64_t w, int64_t c, int64_t k,
    int64_t s, int64_t stride_w, int64_t dilation_w, int64_t pad_before_w,
    int64_t pad_after_w,
    size_t* workspace_bytes);

/*
 * kernel largest {
 *   x: f32[t, d]
 *   out value: f32[t] = max(x over d)
 *   out place: s32[t] = argmax(x over d)
 * }
 */
kernels_status kernels_largest(
    const void* x, void* value, void* place,
    int64_t t, int64_t d,
    void* workspace, size_t workspace_bytes, struct CUstream_st* stream);
kernels_status kernels_largest_workspace_size(
    int64_t t, int64_t d,
    size_t* workspace_bytes);

#ifdef __cplusplus
}
#endif
#endif
