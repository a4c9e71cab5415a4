// COUNT values in shared memory from byte START on, of which the first has the number `first`. A run of WIDTH that
// takes more than 16 bytes lies in several planes, so that neighbouring threads read neighbouring banks.
template <class T, int START, int COUNT, int WIDTH> struct SharedTable {
  static constexpr int PART = WIDTH * sizeof(T) > 16 ? 16 / sizeof(T) : WIDTH, PLANES = WIDTH / PART;
  int first;
  METHOD int offset(u32 run, u32 i) const { return START + (i / PART * (COUNT / PLANES) + run * PART + i % PART) * sizeof(T); }
  METHOD int offset(int entry) const { return offset(u32(entry - first) / WIDTH, u32(entry - first) % WIDTH); }
  METHOD void write(int entry, Vec<T, 1> x) const { store_shared(offset(entry), x); }
  METHOD Vec<T, WIDTH> read(int entry) const {
    Vec<T, PART> parts[PLANES];
    UNROLL for (int k = 0; k < PLANES; ++k) parts[k] = load_shared<T, PART>(offset(u32(entry - first) / WIDTH, k * PART));
    Vec<T, WIDTH> y = {};
    UNROLL for (int i = 0; i < WIDTH; ++i) y.set(i, parts[i / PART][i % PART]);
    return y;
  }
  template <int N> METHOD Vec<T, N> read(Vec<s32, N> entries) const {
    Vec<T, N> y = {};
    UNROLL for (int i = 0; i < N; ++i) y.set(i, load_shared<T, 1>(offset(entries[i]))[0]);
    return y;
  }
};
