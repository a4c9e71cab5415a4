/* Calls an export of specs/examples at listed and unlisted sizes, checks the results, and times the calls as
 * `kgen build` does: operands rotated past L2, several launches in a graph, the median of five replays. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cases.h"

enum { MAX_SETS = 16, SAMPLES = 500, REPLAYS = 5, MAX_LAUNCHES = 32, GRAPH_US = 3000, ROTATED_BYTES = 150000000 };

typedef struct {
  int sets;
  uint16_t* host[MAX_TENSORS];
  void* device[MAX_SETS][MAX_TENSORS + 1]; /* the workspace comes last */
} Operands;

static cudaStream_t stream;

static void require(bool holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "%s\n", otherwise);
  exit(1);
}

void check_status(kernels_status status) { require(status == KERNELS_OK, kernels_status_text(status)); }
static void check_cuda(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

static uint32_t random_bits(void) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (uint32_t)(state >> 32);
}

/* Any sign and mantissa, in one of the four binades under 2^exponent. */
static uint16_t random_value(Format format, int exponent) {
  const uint32_t bits = random_bits(), mantissa_bits = format == F16 ? 10 : 7;
  const uint32_t biased = (uint32_t)(exponent - 1 + (format == F16 ? 15 : 127)) - (bits >> 30);
  return (uint16_t)((bits & (0x8000 | ((1u << mantissa_bits) - 1))) | biased << mantissa_bits);
}

static Operands make_operands(const Case* c) {
  Operands operands = {0};
  int64_t total = 0;
  for (int t = 0; t < c->count; ++t) total += 2 * c->tensor[t].elements;
  operands.sets = (int)fmin(MAX_SETS, ceil((double)ROTATED_BYTES / total));
  for (int t = 0; t < c->count; ++t) {
    const size_t bytes = 2 * c->tensor[t].elements;
    require((operands.host[t] = malloc(bytes)), "out of memory");
    for (int64_t i = 0; i < c->tensor[t].elements; ++i) /* the output starts as NaN */
      operands.host[t][i] = t < c->count - 1 ? random_value(c->format, c->tensor[t].exponent) : 0xffff;
    for (int set = 0; set < operands.sets; ++set) {
      check_cuda(cudaMalloc(&operands.device[set][t], bytes));
      check_cuda(cudaMemcpy(operands.device[set][t], operands.host[t], bytes, cudaMemcpyHostToDevice));
    }
  }
  for (int set = 0; set < operands.sets; ++set)
    check_cuda(cudaMalloc(&operands.device[set][MAX_TENSORS], c->workspace_bytes));
  return operands;
}

static void free_operands(Operands* operands) {
  for (int t = 0; t < MAX_TENSORS; ++t) free(operands->host[t]);
  for (int set = 0; set < operands->sets; ++set)
    for (int t = 0; t <= MAX_TENSORS; ++t) check_cuda(cudaFree(operands->device[set][t]));
}

static void call(const Case* c, const Operands* operands, int index) {
  void* const* set = operands->device[index % operands->sets];
  check_status(c->call(c, set, set[MAX_TENSORS], stream));
}

/* Every element must have been written. The first, the last and some at random are compared with the host's. */
static bool is_right(const Case* c, const Operands* operands) {
  const int out = c->count - 1;
  const int64_t elements = c->tensor[out].elements;
  call(c, operands, 0);
  check_cuda(cudaMemcpy(operands->host[out], operands->device[0][out], 2 * elements, cudaMemcpyDeviceToHost));
  for (int64_t i = 0; i < elements; ++i)
    if (operands->host[out][i] == 0xffff) return false;
  const double step = c->format == F16 ? 0x1p-10 : 0x1p-7;
  for (int sample = 0; sample < SAMPLES; ++sample) {
    const int64_t i = sample < 2 ? sample * (elements - 1) : random_bits() % elements;
    const double expected = c->expected(c, operands->host, i);
    if (!(fabs(decode(c->format, operands->host[out][i]) - expected) <= step * fabs(expected) + 2e-5)) return false;
  }
  return true;
}

static int ascending(const void* a, const void* b) { return (*(float*)a > *(float*)b) - (*(float*)a < *(float*)b); }

static double time_us(const Case* c, const Operands* operands, int launches) {
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaEvent_t start, end;
  check_cuda(cudaEventCreate(&start));
  check_cuda(cudaEventCreate(&end));
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < launches; ++i) call(c, operands, i);
  check_cuda(cudaStreamEndCapture(stream, &graph));
  check_cuda(cudaGraphInstantiate(&replay, graph, 0));
  float ms[1 + REPLAYS]; /* the first warms up */
  for (int i = 0; i <= REPLAYS; ++i) {
    check_cuda(cudaEventRecord(start, stream));
    check_cuda(cudaGraphLaunch(replay, stream));
    check_cuda(cudaEventRecord(end, stream));
    check_cuda(cudaEventSynchronize(end));
    check_cuda(cudaEventElapsedTime(&ms[i], start, end));
  }
  check_cuda(cudaGraphExecDestroy(replay));
  check_cuda(cudaGraphDestroy(graph));
  check_cuda(cudaEventDestroy(start));
  check_cuda(cudaEventDestroy(end));
  qsort(ms + 1, REPLAYS, sizeof *ms, ascending);
  return ms[1 + REPLAYS / 2] * 1e3 / launches;
}

int main(void) {
  check_cuda(cudaStreamCreate(&stream));
  const Case cases[] = {
      /* The sizes that specs/examples lists. */
      ffn_up(24576, 4096, 1024), ffn_up(32, 4096, 1024), conv_bias_clamp(64, 56, 64, 1), conv_bias_clamp(64, 56, 128, 2),
      split_heads(8, 2048, 32, 128), attention_weights(1024, 384, 384), rms_norm(16384, 4096),
      /* Others. */
      ffn_up(3000, 1536, 768), ffn_up(77, 333, 129), conv_bias_clamp(3, 19, 5, 3), split_heads(3, 197, 12, 63),
      attention_weights(7, 50, 1001), rms_norm(5, 100003),
  };
  int wrong = 0;
  for (const Case* c = cases; c < cases + sizeof cases / sizeof *cases; ++c) {
    Operands operands = make_operands(c);
    const bool right = is_right(c, &operands);
    const int launches = (int)fmax(operands.sets, fmin(MAX_LAUNCHES, GRAPH_US / time_us(c, &operands, 1) + 1));
    printf("%-76s %-5s %8.2f us\n", c->name, right ? "right" : "WRONG", time_us(c, &operands, launches));
    wrong += !right;
    free_operands(&operands);
  }
  return wrong != 0;
}
