// x - y, of x as it was rounded. Fused with a product that made x, the largest of a row less itself would not be 0.
template <class T> INLINE T unfused_difference(T x, T y) {
#pragma clang fp contract(off)
  return x - y;
}
