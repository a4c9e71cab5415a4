template <int N, class T> INLINE Vec<T, N> load_if(bool exists, const T* at, Vec<T, N> otherwise) { return exists ? load<N>(at) : otherwise; }
