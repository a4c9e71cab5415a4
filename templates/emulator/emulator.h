// What the emulator's wrappers call. It includes no library header, so that a kernel compiles quickly.
#pragma once

namespace emu {

enum class Kind { Float, Signed, Unsigned, Bool };

struct Format {
  Kind kind;
  int bits, mantissa_bits, exponent_bias;
  double largest;
  bool saturates;
};

struct Fragment {
  Format format;
  int count;
  int (*row)(int lane, int e);
  int (*column)(int lane, int e);
  mutable int known_places;  // the emulator keeps the answers of those two here
  mutable short places[2048];
};

struct MatrixShape {
  int m, n, k;
  Fragment a, b, d;
  bool flushes;  // subnormal operands and sums become zero
};

struct WarpgroupShape {
  int n;
  Format a, b, d;
  bool a_transposed, b_transposed;
};

// threads.cpp
int thread_index();
int block_index();
int block_count();
void await_previous_kernel();
void barrier(int id, int threads, bool wait);  // 0 threads: all of the block's
void cluster_arrive(bool releases = true);  // false: it orders no access to memory
void cluster_wait();
void set_registers(int count);
void sync_warp();
void shuffle(void* to, const void* from, int bytes, int lane);

// memory.cpp
void* global(const void* at, long bytes, int alignment, bool write);
void* shared(int at, int bytes, int alignment, bool write);
const void* remote_shared(int at, int bytes, int alignment, int rank);
void async_proxy_fence();
void copy_async(int to, const void* from, int bytes, bool exists);
void copy_commit();
void copy_wait(int pending);

// numbers.cpp
float widen(const Format& format, unsigned bits);
unsigned narrow(const Format& format, float value);
float round_to_tf32(float value, bool ties_to_even = false);  // else away from zero

// matrix.cpp
void load_matrices(unsigned* words, int row, bool transposed);
void store_matrices(const unsigned* words, int row, bool transposed);
void mma(const MatrixShape& shape, void* d, const void* a, const void* b);
void wgmma(const WarpgroupShape& shape, void* d, const unsigned* a_words, unsigned long long a, unsigned long long b, bool add);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

// tma.cpp
void mbarrier_init(int at, int arrivals);
void mbarrier_wait(int at, int parity);
void mbarrier_arrive(int at, int rank, int expected_bytes);  // rank -1: this block
void send_cluster(int at, const unsigned* words, int barrier, int rank);
void tma_prefetch(const void* map, const int* at, int rank);
void tma_load(int to, const void* map, int barrier, const int* at, int rank, const unsigned short* tap, int multicast);
void tma_store(const void* map, int from, const int* at, int rank);
void tma_store_commit();
void tma_store_wait(int pending);

}  // namespace emu
