#define KERNEL extern "C" __global__ void
#define BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#define PARAMS const __grid_constant__ Params

#define IN_CLUSTERS(blocks) __cluster_dims__(blocks, 1, 1)

INLINE int thread_index() { return threadIdx.x; }

INLINE int block_index() { return blockIdx.x; }

INLINE int block_count() { return gridDim.x; }

// A kernel may start while the one before it ends. It touches no global memory until this returns.
INLINE void await_previous_kernel() {
{% if target.has("dependent_launch") %}
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
{% endif %}
}

INLINE void sync_block() { __syncthreads(); }

INLINE void sync_warp() { __syncwarp(); }

INLINE void sync_group(int barrier, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory"); }

INLINE void arrive_group(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" :: "r"(barrier), "r"(threads) : "memory"); }

template <class T> INLINE T shuffle_xor(T x, int mask) { return __shfl_xor_sync(~0u, x, mask); }

template <class T> INLINE T shuffle(T x, int lane) { return __shfl_sync(~0u, x, lane); }

template <int N, class T> INLINE Vec<T, N> load(const T* at) { return *reinterpret_cast<const Vec<T, N>*>(at); }

template <int N, class T> INLINE void store(T* at, Vec<T, N> x) { *reinterpret_cast<Vec<T, N>*>(at) = x; }

template <class T> INLINE T atomic_add(T* at, T x) { return atomicAdd(at, x); }

// Kernels address shared memory by byte offsets into this.
extern __shared__ __align__(1024) char shared_memory[];

INLINE u32 shared_address(int offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }

template <class T, int N> INLINE Vec<T, N> load_shared(int at) { return *reinterpret_cast<const Vec<T, N>*>(shared_memory + at); }

template <class T, int N> INLINE void store_shared(int at, Vec<T, N> x) { *reinterpret_cast<Vec<T, N>*>(shared_memory + at) = x; }

// Copies 4, 8 or 16 bytes, or writes that many zeros without reading.
template <int BYTES, bool KEEP_IN_L1 = false> INLINE void copy_async(int to, const void* from, bool exists) {
  if constexpr (BYTES == 16 && !KEEP_IN_L1)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" :: "r"(shared_address(to)), "l"(from), "r"(exists ? BYTES : 0), "n"(BYTES) : "memory");
}

INLINE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void copy_wait() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
{% for name, flag in (("load_matrices", ""), ("load_matrices_transposed", ".trans")) %}

// Four 8x8 matrices of 16-bit elements; lanes 8i to 8i + 7 give the rows of the i-th.
INLINE Vec<u32, 4> {{ name }}(int row) {
  Vec<u32, 4> x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{{ flag }}.shared.b16 { %0, %1, %2, %3 }, [%4];"
               : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3]) : "r"(shared_address(row)) : "memory");
  return x;
}
{% endfor %}

INLINE f32 math_abs(f32 x) { return fabsf(x); }
