// Stands in for libcuda.so.1: it prints each launch, and a tensor map holds its own arguments as plain numbers.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef struct { int id, pad; int value[16]; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; void* stream; Attribute* attributes; unsigned count; } Config;
typedef struct { uint64_t address; uint32_t rank, extents[5], strides[4], box[5]; int32_t window[9]; } Map;

static int version(int* out) { return *out = 13020, 0; }

static int describe(Map* map, unsigned rank, void* address, const uint64_t* extents, const uint64_t* strides) {
  memset(map, 0, 128);
  map->address = (uint64_t)address, map->rank = rank;
  for (unsigned i = 0; i < rank; ++i) map->extents[i] = extents[i];
  for (unsigned i = 0; i + 1 < rank; ++i) map->strides[i] = strides[i];
  return 0;
}

static int tiled(Map* map, int type, unsigned rank, void* address, uint64_t* extents, uint64_t* strides, uint32_t* box) {
  describe(map, rank, address, extents, strides);
  memcpy(map->box, box, 4 * rank);
  return 0;
}

static int im2col(Map* map, int type, unsigned rank, void* address, uint64_t* extents, uint64_t* strides, int* lower,
                  int* upper, unsigned channels, unsigned pixels, uint32_t* steps) {
  describe(map, rank, address, extents, strides);
  map->box[0] = channels, map->box[1] = pixels;
  for (unsigned i = 0; i + 2 < rank; ++i) map->window[i] = lower[i], map->window[3 + i] = upper[i], map->window[6 + i] = steps[i + 1];
  return 0;
}

static int move(Map* map, void* address) { return map->address = (uint64_t)address, 0; }

// A function's handle is the size of its parameters.
static int launch(const Config* config, void* function, unsigned char** params) {
  printf("%u %u %u %zu %d ", config->grid[0], config->block[0], config->shared, (size_t)config->stream,
         config->count ? config->attributes->value[0] : 0);
  for (size_t i = 0; i < (size_t)function; ++i) printf("%02x", params[0][i]);
  return puts("") < 0 || fflush(stdout);
}

int cuGetProcAddress_v2(const char* name, void** out) {
  const char* names[] = {"cuDriverGetVersion", "cuTensorMapEncodeTiled", "cuTensorMapEncodeIm2col", "cuTensorMapReplaceAddress", "cuLaunchKernelEx"};
  void* functions[] = {version, tiled, im2col, move, launch};
  *out = 0;
  for (int i = 0; i < 5; ++i)
    if (!strcmp(name, names[i])) *out = functions[i];
  return 0;
}
