// An entry of a sort is a position and then its key. Entries go by key, and those of equal keys by position.
template <class Key> INLINE Vec<Key, 2> entry_of(Key key, s32 place) { return { {place, key} }; }

template <class Key> INLINE Vec<Key, 2> entry_past_all() { return entry_of(Key(~0ull >> 65 - 8 * sizeof(Key)), 0x7FFFFFFF); }

template <class Key> INLINE bool sorts_before(Vec<Key, 2> a, Vec<Key, 2> b) {
  if constexpr (sizeof(Key) == 4) return s64(u64(a[1]) << 32 | u32(a[0])) < s64(u64(b[1]) << 32 | u32(b[0]));
  else return a[1] < b[1] | a[1] == b[1] & a[0] < b[0];
}

// The larger a value, the lower its key. NaN is the largest, and -0 equals 0.
template <class Key, class T> INLINE Key falling_key(T x) {
  if constexpr (T(0.5) == 0) return ~x;
  else {
    constexpr Key MOST = ~0ull >> 65 - 8 * sizeof(Key);
    const Key bits = bit_cast<Key>(x + T(0));
    return x != x ? ~MOST : ~bits ^ (bits >> 8 * sizeof(Key) - 1 & MOST);
  }
}

// A bitonic sort of one entry from each thread of the block. It returns the one whose rank is the thread's index, and
// uses an entry for each thread at the start of shared memory.
template <int THREADS, class Key> INLINE Vec<Key, 2> sort_threads(Vec<Key, 2> entry) {
  const int thread = thread_index();
  UNROLL for (int size = 2; size <= THREADS; size *= 2)
    UNROLL for (int gap = size / 2; gap > 0; gap /= 2) {
      Vec<Key, 2> other;
      if (gap < {{ target.lanes }}) other = entry_of(shuffle_xor(entry[1], gap), shuffle_xor(s32(entry[0]), gap));
      else {
        store_shared(thread * sizeof(entry), entry);
        sync_block();
        other = load_shared<Key, 2>((thread ^ gap) * sizeof(entry));
        sync_block();
      }
      entry = sorts_before(other, entry) == (!(thread & gap) == !(thread & size)) ? other : entry;
    }
  return entry;
}

// The same, more slowly, of any power of two of entries at the start of shared memory. It ends with a barrier.
template <int THREADS, class Key> INLINE void sort_shared(int count) {
  constexpr int BYTES = 2 * sizeof(Key);
  for (int size = 2; size <= count; size *= 2)
    for (int gap = size / 2; gap > 0; gap /= 2) {
      NO_UNROLL for (int pair = thread_index(); pair < count / 2; pair += THREADS) {
        const int low = 2 * pair - (pair & gap - 1);
        const auto a = load_shared<Key, 2>(low * BYTES), b = load_shared<Key, 2>((low + gap) * BYTES);
        if (sorts_before(b, a) == !(low & size)) store_shared(low * BYTES, b), store_shared((low + gap) * BYTES, a);
      }
      sync_block();
    }
}
