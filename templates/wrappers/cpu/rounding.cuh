template <class T> INLINE T unfused_difference(T x, T y) { return x - y; }
