INLINE void atomic_max(s32* at, s32 x) { atomicMax(at, x); }
