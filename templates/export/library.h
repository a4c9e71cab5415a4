{% set NAME = library | upper %}
/* GPU kernels for {{ targets | join(", ") }}.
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
#ifndef {{ NAME }}_H
#define {{ NAME }}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  {{ NAME }}_OK = 0,
  {{ NAME }}_INVALID_SIZE = 1,       /* a size is negative or over 2^48, or the sizes do not fit together */
  {{ NAME }}_INVALID_POINTER = 2,    /* a tensor that has elements is NULL, or is not aligned to one */
  {{ NAME }}_OVERLAP = 3,            /* an output overlaps another tensor or the workspace */
  {{ NAME }}_INVALID_WORKSPACE = 4,  /* it is too small, NULL or not aligned */
  {{ NAME }}_UNSUPPORTED_SIZE = 5,   /* the sizes are past the limits of every kernel here */
  {{ NAME }}_UNSUPPORTED_DEVICE = 6, /* the library has no binary for the current device */
  {{ NAME }}_DEVICE_ERROR = 7        /* a call to the GPU's runtime or driver failed */
} {{ library }}_status;

const char* {{ library }}_status_text({{ library }}_status status);

/* A {{ dialect }}Stream_t, without its header. NULL is the default stream. */
struct {{ "CUstream_st" if dialect == "cuda" else "ihipStream_t" }};
{% for signature in signatures %}

/*
{% for line in signature.declaration %}
 * {{ line }}
{% endfor %}
{% for parameter in signature.parameters if parameter.note %}
{% if loop.first %}
 *
{% endif %}
 * {{ parameter.name }}: {{ parameter.note }}
{% endfor %}
 */
{% from "export/prototypes.j2" import run, measure %}
{{ run(library, signature, dialect) }};
{{ measure(library, signature) }};
{% endfor %}

#ifdef __cplusplus
}
#endif
#endif
