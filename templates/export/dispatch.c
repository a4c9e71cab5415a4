/* Checks a call, and picks the plan for it. */
#include <string.h>

#include "runtime.h"

const char* {{ library }}_status_text(kgen_status status) {
  switch (status) {
    case KGEN(OK): return "success";
    case KGEN(INVALID_SIZE): return "a size is out of range, or the sizes do not fit together";
    case KGEN(INVALID_POINTER): return "a pointer is null, or is not aligned to one element";
    case KGEN(OVERLAP): return "an output overlaps another tensor or the workspace";
    case KGEN(INVALID_WORKSPACE): return "the workspace is too small, null, or not aligned to 256 bytes";
    case KGEN(UNSUPPORTED_SIZE): return "the sizes are past the limits of every kernel in the library";
    case KGEN(UNSUPPORTED_DEVICE): return "the library has binaries only for {{ targets | join(", ") }}";
    case KGEN(DEVICE_ERROR): return "a call to the GPU's runtime or driver failed";
  }
  return "not a status";
}

/* Elements from the first to the last, gaps included. */
static int64_t span_of(const kgen_layout* layout) {
  int64_t span = 1;
  for (int axis = 0; axis < layout->rank; ++axis) {
    if (layout->extents[axis] == 0) return 0;
    span += kgen_times(layout->extents[axis] - 1, layout->strides[axis]);
  }
  return span;
}

static uintptr_t bytes_of(const kgen_layout* layout) { return (uintptr_t)((span_of(layout) * layout->bits + 7) / 8); }

/* Whether an axis steps by no more than the finer ones reach. */
static bool overlaps_itself(const kgen_layout* layout) {
  for (int axis = 0; axis < layout->rank; ++axis) {
    int64_t reach = 0;
    for (int other = 0; other < layout->rank; ++other) {
      if (other != axis && layout->strides[other] <= layout->strides[axis])
        reach += kgen_times(layout->extents[other] - 1, layout->strides[other]);
    }
    if (layout->extents[axis] > 1 && layout->strides[axis] <= reach) return true;
  }
  return false;
}

static kgen_status check_sizes(const kgen_kernel* kernel, kgen_call* call, kgen_layout* layouts) {
  for (int i = 0; i < kernel->size_count; ++i) {
    if (call->size[i] < 0 || call->size[i] > KGEN_MAX_ELEMENTS) return KGEN(INVALID_SIZE);
  }
  if (!kernel->describe(call, layouts)) return KGEN(INVALID_SIZE);
  for (int i = 0; i < kernel->tensor_count; ++i) {
    const int64_t span = span_of(&layouts[i]);
    if (span > KGEN_MAX_ELEMENTS) return KGEN(INVALID_SIZE);
    if (span && layouts[i].is_output && overlaps_itself(&layouts[i])) return KGEN(INVALID_SIZE);
  }
  return KGEN(OK);
}

static bool overlap(const void* a, uintptr_t a_bytes, const void* b, uintptr_t b_bytes) {
  return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

static kgen_status check_tensors(const kgen_kernel* kernel, const kgen_call* call, const kgen_layout* layouts) {
  for (int i = 0; i < kernel->tensor_count; ++i) {
    const uintptr_t address = (uintptr_t)call->tensor[i], bytes = bytes_of(&layouts[i]);
    if ((bytes && !address) || address % (uintptr_t)((layouts[i].bits + 7) / 8)) return KGEN(INVALID_POINTER);
    for (int other = 0; other < i; ++other) {
      if ((layouts[i].is_output || layouts[other].is_output) &&
          overlap(call->tensor[i], bytes, call->tensor[other], bytes_of(&layouts[other])))
        return KGEN(OVERLAP);
    }
  }
  return KGEN(OK);
}

/* Lower is better. Each size adds less than 1, so tiers stay apart. */
static double rank_of(const kgen_kernel* kernel, const kgen_variant* variant, const kgen_call* call) {
  double rank = (double)variant->tier * (kernel->size_count + 1);
  for (int i = 0; i < kernel->size_count; ++i) {
    const double a = (double)call->size[i], b = (double)variant->size[i];
    rank += (a > b ? a - b : b - a) / (a + b + 1);
  }
  return rank;
}

static bool is_for_device(const kgen_variant* variant, const kgen_call* call) {
  const char* architecture = call->device.architecture;
{% for chip, target in borrowed.items() %}
  if (strcmp(architecture, "{{ chip }}") == 0) architecture = "{{ target }}"; /* it runs the same binaries */
{% endfor %}
  return strcmp(variant->plan->architecture, architecture) == 0;
}

/* A call with no tensors gets the best of the variants that would take any addresses. */
static kgen_status choose(const kgen_kernel* kernel, kgen_call* call, const kgen_variant** chosen) {
  KGEN_TRY(kgen_current_device(&call->device));
  kgen_status status = KGEN(UNSUPPORTED_DEVICE);
  double best = 0;
  for (const kgen_variant* variant = kernel->variants; variant < kernel->variants + kernel->variant_count; ++variant) {
    if (!is_for_device(variant, call)) continue;
    if (status != KGEN(OK)) status = KGEN(UNSUPPORTED_SIZE);
    const kgen_plan* plan = variant->plan;
    const double rank = rank_of(kernel, variant, call);
    if (status == KGEN(OK) && rank >= best) continue;
    if (plan->fits(call) && (!plan->aligned || (call->tensor && plan->aligned(call)))) {
      *chosen = variant;
      best = rank;
      status = KGEN(OK);
    }
  }
  return status;
}

kgen_status kgen_dispatch(const kgen_kernel* kernel, kgen_call* call, kgen_layout* layouts) {
  KGEN_TRY(check_sizes(kernel, call, layouts));
  KGEN_TRY(check_tensors(kernel, call, layouts));
  const kgen_variant* variant = NULL;
  KGEN_TRY(choose(kernel, call, &variant));
  const uintptr_t needed = (uintptr_t)variant->plan->workspace_bytes(call), address = (uintptr_t)call->workspace;
  if (needed && (!address || address % KGEN_WORKSPACE_ALIGNMENT || call->workspace_bytes < needed))
    return KGEN(INVALID_WORKSPACE);
  for (int i = 0; i < kernel->tensor_count; ++i) {
    if (overlap(call->workspace, needed, call->tensor[i], bytes_of(&layouts[i]))) return KGEN(OVERLAP);
  }
  return variant->plan->run(call);
}

/* The most that any variant needs which a call with these sizes could get, wherever its tensors lie. */
kgen_status kgen_workspace_size(const kgen_kernel* kernel, kgen_call* call, kgen_layout* layouts, size_t* bytes) {
  if (!bytes) return KGEN(INVALID_POINTER);
  KGEN_TRY(check_sizes(kernel, call, layouts));
  const kgen_variant* last = NULL;
  kgen_status status = choose(kernel, call, &last);
  if (status != KGEN(OK) && status != KGEN(UNSUPPORTED_SIZE)) return status;
  *bytes = 0;
  for (const kgen_variant* variant = kernel->variants; variant < kernel->variants + kernel->variant_count; ++variant) {
    if (last && rank_of(kernel, variant, call) > rank_of(kernel, last, call)) continue;
    if (is_for_device(variant, call) && variant->plan->fits(call)) {
      *bytes = (size_t)kgen_max((int64_t)*bytes, variant->plan->workspace_bytes(call));
      status = KGEN(OK);
    }
  }
  return status;
}
