// x / d for both under 2^31, given 2^62 / d + 1.
INLINE int divide(int x, s64 inverse) {
  return int(u64(u32(x)) * u32(inverse >> 32) + (u64(u32(x)) * u32(inverse) >> 32) >> 30);
}

template <class T> INLINE Vec<T, 1> single(T x) {
  Vec<T, 1> y = {};
  y.set(0, x);
  return y;
}

template <int N, class T> INLINE Vec<T, N> repeat(Vec<T, 1> x) {
  Vec<T, N> y = {};
  UNROLL for (int i = 0; i < N; ++i) y.set(i, x[0]);
  return y;
}

template <int N, class T, class Step> INLINE Vec<T, N> count_up(T first, Step step) {
  Vec<T, N> y;
  UNROLL for (int i = 0; i < N; ++i) y.set(i, T(first + i * step));
  return y;
}

template <class Position, class Limit> INLINE bool is_inside(Position at, Limit limit) {
  if constexpr (sizeof(Position) == 4 && sizeof(Limit) == 4) return u32(at) < u32(limit);
  else return u64(s64(at)) < u64(limit);
}

// The elements of x at these places.
template <int... PLACES, class T, int N> INLINE auto arranged(Vec<T, N> x) {
  Vec<T, sizeof...(PLACES)> y = {};
  int i = 0;
  (y.set(i++, x[PLACES]), ...);
  return y;
}

template <class T> INLINE T op_select(bool c, T x, T y) { return c ? x : y; }

// One of the two is all zero bits.
template <class T> INLINE T op_join(T x, T y) {
  using Bytes = Vec<u8, sizeof(T)>;
  Bytes joined = bit_cast<Bytes>(x);
  UNROLL for (int i = 0; i < int(sizeof(T)) / Bytes::PER_WORD; ++i) joined.words[i] |= bit_cast<Bytes>(y).words[i];
  return bit_cast<T>(joined);
}

template <int N, class T, class Stride> INLINE Vec<T, N> gather(const T* first, Stride stride) {
  Vec<T, N> y = {};
  UNROLL for (int i = 0; i < N; ++i) y.set(i, load<1>(first + i * stride)[0]);
  return y;
}

template <int N, class T, class Stride> INLINE void scatter(T* first, Stride stride, Vec<T, N> x) {
  UNROLL for (int i = 0; i < N; ++i) store(first + i * stride, single(x[i]));
}

template <class T, int N> INLINE void accumulate(Vec<T, N>& sum, Vec<T, N> x) {
  UNROLL for (int i = 0; i < N; ++i) sum.words[i] += x[i];
}
