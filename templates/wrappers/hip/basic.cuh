#define KERNEL extern "C" __attribute__((global)) void
#define BOUNDS(threads, blocks) __attribute__((amdgpu_flat_work_group_size(threads, threads)))
#define PARAMS const Params

INLINE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }

INLINE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }

INLINE int block_count() { return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(); }

// On this chip a kernel starts only once the one before it has ended.
INLINE void await_previous_kernel() {}
{% for name, scope, barrier in (("block", "workgroup", "s_barrier"), ("warp", "wavefront", "wave_barrier")) %}

INLINE void sync_{{ name }}() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "{{ scope }}");
  __builtin_amdgcn_{{ barrier }}();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "{{ scope }}");
}
{% endfor %}

template <class T> INLINE T shuffle(T x, int lane) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &x, sizeof(T));
  UNROLL for (int& word : words) word = __builtin_amdgcn_ds_bpermute(u32(lane) % {{ target.lanes }} * 4, word);
  __builtin_memcpy(&x, words, sizeof(T));
  return x;
}

template <class T> INLINE T shuffle_xor(T x, int mask) { return shuffle(x, thread_index() ^ mask); }

template <int N, class T> INLINE Vec<T, N> load(const T* at) { return *reinterpret_cast<const Vec<T, N>*>(at); }

template <int N, class T> INLINE void store(T* at, Vec<T, N> x) { *reinterpret_cast<Vec<T, N>*>(at) = x; }

template <class T> INLINE T atomic_add(T* at, T x) { return __hip_atomic_fetch_add(at, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }

// Kernels address shared memory (the LDS) by byte offsets into this.
extern __shared__ __attribute__((aligned(16))) char shared_memory[];

template <class T, int N> INLINE Vec<T, N> load_shared(int at) { return *reinterpret_cast<const Vec<T, N>*>(shared_memory + at); }

template <class T, int N> INLINE void store_shared(int at, Vec<T, N> x) { *reinterpret_cast<Vec<T, N>*>(shared_memory + at) = x; }

INLINE f32 math_abs(f32 x) { return __builtin_fabsf(x); }
