#include "emulator.h"

#define KERNEL extern "C" __attribute__((visibility("default"))) void
#define BOUNDS(threads, blocks)
#define PARAMS const Params&
#define IN_CLUSTERS(blocks)
{% for name in ("thread_index", "block_index", "block_count") %}

INLINE int {{ name }}() { return emu::{{ name }}(); }
{% endfor %}

INLINE void await_previous_kernel() { emu::await_previous_kernel(); }

INLINE void sync_block() { emu::barrier(0, 0, true); }

INLINE void sync_warp() { emu::sync_warp(); }

INLINE void sync_group(int barrier, int threads) { emu::barrier(barrier, threads, true); }

INLINE void arrive_group(int barrier, int threads) { emu::barrier(barrier, threads, false); }

template <class T> INLINE T shuffle(T x, int lane) {
  T y;
  emu::shuffle(&y, &x, sizeof(T), lane);
  return y;
}

template <class T> INLINE T shuffle_xor(T x, int mask) { return shuffle(x, emu::thread_index() ^ mask); }

template <int N, class T> INLINE Vec<T, N> load(const T* at) {
  return *static_cast<const Vec<T, N>*>(emu::global(at, sizeof(Vec<T, N>), alignof(Vec<T, N>), false));
}

template <int N, class T> INLINE void store(T* at, Vec<T, N> x) {
  *static_cast<Vec<T, N>*>(emu::global(at, sizeof(x), alignof(Vec<T, N>), true)) = x;
}

template <class T> INLINE T atomic_add(T* at, T x) {
  T& sum = *static_cast<T*>(emu::global(at, sizeof(T), sizeof(T), true));
  const T before = sum;
  sum += x;
  return before;
}

template <class T, int N> INLINE Vec<T, N> load_shared(int at) {
  return *static_cast<const Vec<T, N>*>(emu::shared(at, sizeof(Vec<T, N>), alignof(Vec<T, N>), false));
}

template <class T, int N> INLINE void store_shared(int at, Vec<T, N> x) {
  *static_cast<Vec<T, N>*>(emu::shared(at, sizeof(x), alignof(Vec<T, N>), true)) = x;
}

template <int BYTES, bool KEEP_IN_L1 = false> INLINE void copy_async(int to, const void* from, bool exists) { emu::copy_async(to, from, BYTES, exists); }

INLINE void copy_commit() { emu::copy_commit(); }

template <int PENDING> INLINE void copy_wait() { emu::copy_wait(PENDING); }
{% for name, flag in (("load_matrices", "false"), ("load_matrices_transposed", "true")) %}

INLINE Vec<u32, 4> {{ name }}(int row) {
  Vec<u32, 4> x;
  emu::load_matrices(x.words, row, {{ flag }});
  return x;
}
{% endfor %}

INLINE f32 math_abs(f32 x) { return __builtin_fabsf(x); }

INLINE u32 shared_address(int offset) { return offset; }
