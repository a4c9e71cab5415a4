template <class T> INLINE T maximum(T x, T y) { return x > y || x != x ? x : y; }

template <class T> INLINE T minimum(T x, T y) { return x < y || x != x ? x : y; }

template <class T> INLINE T magnitude(T x) { return x <= 0 ? T(0) - x : x; }

// The share of a standard normal distribution below x, within 2^-22. The logarithm of its tail is nearly a parabola.
INLINE f32 normal_cdf(f32 x) {
  const f32 a = math_abs(x), high = ((-8e-7f * a + 2.47938224e-5f) * a - 6.70956564e-4f) * a + 7.75995851e-3f;
  const f32 tail = power_of_two((((high * a - 5.29534742e-2f) * a - 0.45907408f) * a - 1.15111768f) * a - 1);
  return x > 0 ? 1 - tail : tail;
}
INLINE f64 normal_cdf(f64 x) { return 0.5 * (1 + math_erf(x * 0.70710678118654752)); }
{% for function in functions %}

template <class T> INLINE {{ "bool" if function.kind == "test" else "T" }} {{ function.c_name }}(T {{ function.params.split() | join(", T ") }}) { return {{ function.device }}; }
{% endfor %}
