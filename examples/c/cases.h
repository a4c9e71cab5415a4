/* The calls that the example makes, each with what it should give. */
#include <cuda_runtime_api.h>
#include <kernels.h>

enum { MAX_TENSORS = 4 };
typedef enum { F16, BF16 } Format;

typedef struct {
  int64_t elements;
  int exponent; /* an input's random values lie within +-2^exponent */
} Tensor;

/* A problem. Its last tensor is the output. */
typedef struct Case {
  char name[96];
  Format format;
  int64_t size[8];
  int count;
  Tensor tensor[MAX_TENSORS];
  size_t workspace_bytes;
  kernels_status (*call)(const struct Case*, void* const* device, void* workspace, cudaStream_t stream);
  double (*expected)(const struct Case*, uint16_t* const* host, int64_t element);
} Case;

double decode(Format format, uint16_t bits);
void check_status(kernels_status status);

Case ffn_up(int64_t m, int64_t n, int64_t k);
Case conv_bias_clamp(int64_t n, int64_t side, int64_t channels, int64_t stride);
Case split_heads(int64_t b, int64_t s, int64_t h, int64_t d);
Case attention_weights(int64_t b, int64_t i, int64_t j);
Case rms_norm(int64_t t, int64_t d);
