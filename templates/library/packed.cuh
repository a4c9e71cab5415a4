template <class T> INLINE T low_nibble(u32 bits) { return T(int(T(-1)) < 0 ? s32(bits << 28) >> 28 : bits & 15); }

// The last bit of 1.5 * 2^23 counts 1. NVIDIA's conversion of a narrow integer is eight times as slow as an addition.
INLINE f32 from_nibble(s32 x) { return bit_cast<f32>(0x4B400000 + x) - 0x1.8p23f; }

// Points to a 4-bit element. Two share a byte, the first in the low bits.
template <class T> struct Packed {
  const u8* byte;
  int half;
  template <class Offset> METHOD Packed operator+(Offset count) const { return {byte + (half + count >> 1), int(half + count & 1)}; }
};
template <class T> INLINE auto packed(const T* first) { return Packed<T>{reinterpret_cast<const u8*>(first), 0}; }

// More than one element start at a whole byte.
template <int N, class T> INLINE Vec<T, N> load_packed(Packed<T> at) {
  const auto bytes = load<(N + 1) / 2>(at.byte);
  Vec<T, N> y = {};
  UNROLL for (int i = 0; i < N; ++i) y.set(i, low_nibble<T>(bytes.words[i / 8] >> (N == 1 ? at.half : i % 8) * 4));
  return y;
}

template <int N, class T, class Stride> INLINE Vec<T, N> gather_packed(Packed<T> first, Stride stride) {
  Vec<T, N> y = {};
  UNROLL for (int i = 0; i < N; ++i) y.set(i, load_packed<1>(first + i * stride)[0]);
  return y;
}
