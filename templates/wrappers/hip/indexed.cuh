INLINE void atomic_max(s32* at, s32 x) { __hip_atomic_fetch_max(at, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
