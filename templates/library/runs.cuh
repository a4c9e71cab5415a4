// An index that is not a constant would move the vector from registers to memory, so this tries each in turn.
template <class T, int N> INLINE T element_of(Vec<T, N> x, int index) {
  T element = x[0];
  UNROLL for (int i = 1; i < N; ++i) element = i == index ? x[i] : element;
  return element;
}

template <class T, int N> INLINE void set_element(Vec<T, N>& x, int index, T element) {
  UNROLL for (int i = 0; i < N; ++i)
    if (i == index) x.set(i, element);
}
