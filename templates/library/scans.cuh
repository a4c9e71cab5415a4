template <class T> struct Prefix { T before, total; };

// Of the values of COUNT neighbouring lanes: the sum of those before this lane's, and of all.
template <int COUNT, class T> INLINE Prefix<T> scan_lanes(T x) {
  Prefix<T> sums = {0, x};
  UNROLL for (int mask = 1; mask < COUNT; mask *= 2) {
    const T other = shuffle_xor(sums.total, mask);
    sums.before += thread_index() & mask ? other : T(0);
    sums.total += other;
  }
  return sums;
}

// The same of COUNT neighbouring warps, which have a value each. It uses an element of shared memory for each warp.
template <int COUNT, class T> INLINE Prefix<T> scan_warps(T x, int shared_at) {
  if constexpr (COUNT == 1) return {0, x};
  const int warp = thread_index() / {{ target.lanes }}, first = warp / COUNT * COUNT;
  if (thread_index() % {{ target.lanes }} == 0) store_shared(shared_at + warp * sizeof(T), single(x));
  sync_block();
  Prefix<T> sums = {0, 0};
  UNROLL for (int other = 0; other < COUNT; ++other) {
    sums.before = first + other == warp ? sums.total : sums.before;
    sums.total += load_shared<T, 1>(shared_at + (first + other) * sizeof(T))[0];
  }
  sync_block();
  return sums;
}
