/* What the kernels' files, the dispatcher and the GPU's backend share. */
#ifndef KGEN_RUNTIME_H
#define KGEN_RUNTIME_H

#include "{{ library }}.h"

/* Several exported libraries may be linked into one program. */
{% for function in ("dispatch", "workspace_size", "current_device", "encode", "launch") %}
#define kgen_{{ function }} kgen_{{ library }}_{{ function }}
{% endfor %}

typedef {{ library }}_status kgen_status;
#define KGEN(status) {{ library | upper }}_##status
#define KGEN_TRY(call)                       \
  do {                                       \
    const kgen_status status_ = (call);      \
    if (status_ != KGEN(OK)) return status_; \
  } while (0)

enum { KGEN_MAX_DEVICES = 32, KGEN_MAX_RANK = 24, KGEN_WORKSPACE_ALIGNMENT = 256 };
#define KGEN_MAX_ELEMENTS ((int64_t)1 << 48)

typedef struct {
  int index, sm_count;
  char architecture[16]; /* sm_90, gfx942 */
} kgen_device;

typedef struct {
  int64_t* size; /* those that were passed, then those that follow from them */
  const void* const* tensor;
  const void* const* scalar;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
  kgen_device device;
} kgen_call;

typedef struct {
  int bits, is_output, rank;
  int64_t extents[KGEN_MAX_RANK], strides[KGEN_MAX_RANK];
} kgen_layout;

/* One way to compute a kernel, and the calls for which it is right. */
typedef struct {
  const char* architecture;
  bool (*fits)(const kgen_call*);
  bool (*aligned)(const kgen_call*); /* NULL if any addresses will do */
  int64_t (*workspace_bytes)(const kgen_call*);
  kgen_status (*run)(const kgen_call*);
} kgen_plan;

/* A call goes to the lowest tier that has a plan for it, and there to the plan that was made for the nearest sizes. */
typedef struct {
  const kgen_plan* plan;
  int tier;
  const int64_t* size;
} kgen_variant;

typedef struct {
  int size_count, tensor_count, variant_count;
  bool (*describe)(kgen_call* call, kgen_layout* layouts); /* false if the sizes do not fit together */
  const kgen_variant* variants;
} kgen_kernel;

/* `layouts` is room for one of each tensor. */
kgen_status kgen_dispatch(const kgen_kernel* kernel, kgen_call* call, kgen_layout* layouts);
kgen_status kgen_workspace_size(const kgen_kernel* kernel, kgen_call* call, kgen_layout* layouts, size_t* bytes);

/* The backend. */

typedef struct {
  const unsigned char* image;
  const char* name;
  int threads, shared_bytes;
  bool overlaps; /* it waits for the kernel before it by itself, so it may start early */
  void* _Atomic loaded[KGEN_MAX_DEVICES];
} kgen_function;

typedef struct {
  _Alignas(64) unsigned char opaque[128];
} kgen_tensor_map;

/* Axes are fastest first, and the first has no stride. */
typedef struct {
  void* base;
  int element_bytes, is_tf32, rank, swizzle_bytes, is_im2col;
  int64_t extents[5], strides_bytes[4], box[5], lower[3], upper[3], steps[3];
} kgen_map_shape;

kgen_status kgen_current_device(kgen_device* device);
kgen_status kgen_encode(kgen_tensor_map* map, const kgen_map_shape* shape);
kgen_status kgen_launch(kgen_function* function, const kgen_call* call, int64_t blocks, void* params);

/* The arithmetic of plans. Division rounds down. A plan that divides by 0 has a condition that fails. */
static inline int64_t kgen_div(int64_t a, int64_t b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
static inline int64_t kgen_mod(int64_t a, int64_t b) { return a - kgen_div(a, b) * b; }
static inline int64_t kgen_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t kgen_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t kgen_low_bits(const void* pointer) { return (int64_t)((uintptr_t)pointer % 16); }
static inline void* kgen_at(const void* base, int64_t bytes) { return (void*)((uintptr_t)base + (uintptr_t)bytes); }

/* Stops at 2^56, which is past every limit, and far enough from overflow to be added up. */
static inline int64_t kgen_times(int64_t a, int64_t b) {
  const double product = (double)a * (double)b, limit = (double)((int64_t)1 << 56);
  return product > limit ? (int64_t)limit : product < -limit ? -(int64_t)limit : a * b;
}

#endif
