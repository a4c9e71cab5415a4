// What is at an address, or else `otherwise`. A branch would keep the compiler from sharing work between such loads.
template <int N, class T> INLINE Vec<T, N> load_if(bool exists, const T* at, Vec<T, N> otherwise) {
  constexpr int BYTES = sizeof(Vec<T, N>);
  if constexpr (BYTES == 1) return exists ? load<N>(at) : otherwise;
  else if constexpr (BYTES == 2) {
    u16 x = bit_cast<u16>(otherwise);
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.b16 %0, [%2]; }" : "+h"(x) : "r"(u32(exists)), "l"(at));
    return bit_cast<Vec<T, N>>(x);
  } else {
    auto x = bit_cast<Vec<u32, BYTES / 4>>(otherwise);
    UNROLL for (int w = 0; w < BYTES / 4; w += 4) {
      u32* const to = x.words + w;
      const u32* const from = reinterpret_cast<const u32*>(at) + w;
      if constexpr (BYTES == 4)
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.b32 %0, [%2]; }" : "+r"(to[0]) : "r"(u32(exists)), "l"(from));
      else if constexpr (BYTES == 8)
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.v2.b32 { %0, %1 }, [%3]; }"
                     : "+r"(to[0]), "+r"(to[1]) : "r"(u32(exists)), "l"(from));
      else
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.b32 { %0, %1, %2, %3 }, [%5]; }"
                     : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3]) : "r"(u32(exists)), "l"(from));
    }
    return bit_cast<Vec<T, N>>(x);
  }
}
