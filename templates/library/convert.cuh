{% for dtype in narrow_floats %}
INLINE {{ dtype }} to_{{ dtype }}(f32 x) { return {{ dtype }}(pack_{{ dtype }}(x, 0.0f)); }
template <int N> INLINE Vec<{{ dtype }}, N> to_{{ dtype }}(Vec<f32, N> x) {
  Vec<{{ dtype }}, N> y = {};
  if constexpr (N == 1) y.set(0, to_{{ dtype }}(x[0]));
  else UNROLL for (int i = 0; i < N; i += 2) y.words[i / y.PER_WORD] |= pack_{{ dtype }}(x[i], x[i + 1]) << i % y.PER_WORD * y.BITS;
  return y;
}

{% endfor %}
