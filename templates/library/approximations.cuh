{# HIP source is compiled with no device library, so it brings its own functions. Each is within 8 roundoffs. #}
{% if target.dialect == "hip" %}
template <class T> INLINE T math_rsqrt(T x) { return 1 / math_sqrt(x); }

// To nearest even, saturating; NaN gives 0.
template <class T> INLINE s32 round_to_s32(T x) { return x != x ? 0 : x >= T(2147483647) ? 2147483647 : s32(math_rint(x < T(-0x1p31) ? T(-0x1p31) : x)); }

INLINE s64 round_to_s64(f64 x) { return x != x ? 0 : x >= 0x1p63 ? s64(~0ull >> 1) : s64(math_rint(x < -0x1p63 ? -0x1p63 : x)); }

// The coefficients start with that of the highest power.
template <class T, class... Rest> INLINE T polynomial(T x, f64 first, Rest... rest) {
  T sum = T(first);
  ((sum = sum * x + T(rest)), ...);
  return sum;
}

// exp(x) - 1 for |x| <= 1/2, by Taylor's series.
template <class T> INLINE T small_expm1(T x) {
  T sum = 1;
  UNROLL for (int n = sizeof(T) == 4 ? 8 : 15; n > 2; --n) sum = 1 + x * T(1.0 / n) * sum;
  return x + x * x * T(0.5) * sum;
}

// The first part has 32 bits, so that its product with an exponent is exact.
constexpr f64 LN2_HIGH = 0x1.62e42feep-1;
constexpr f64 LN2_LOW = 0x1.a39ef35793c76p-33;

// exp(high + low), where low is small.
INLINE f64 exp_of_sum(f64 high, f64 low) {
  if (!(__builtin_fabs(high) < 750)) return high < 0 ? 0 : high * __builtin_inf();
  const f64 n = math_rint(high * 1.4426950408889634);
  return __builtin_ldexp(1 + small_expm1((high - n * LN2_HIGH) + (low - n * LN2_LOW)), int(n));
}

INLINE f64 math_exp(f64 x) { return exp_of_sum(x, 0); }

INLINE f64 math_exp2(f64 x) {
  if (!(__builtin_fabs(x) < 1100)) return x < 0 ? 0 : x * __builtin_inf();
  const f64 n = math_rint(x);
  return __builtin_ldexp(1 + small_expm1((x - n) * 0.6931471805599453), int(n));
}

INLINE f64 fast_exp(f64 x) { return math_exp(x); }

// log x as the result plus `low`, which pow needs. With x = 2^n m and s = (m - 1) / (m + 1), it is n log 2 + 2 atanh s.
INLINE f64 log_in_parts(f64 x, f64& low) {
  low = 0;
  if (!(x > 0 && x < __builtin_inf())) return x == 0 ? -__builtin_inf() : x > 0 ? x : __builtin_nan("");
  const bool subnormal = x < 0x1p-1022;
  const s64 bits = bit_cast<s64>(subnormal ? x * 0x1p54 : x), binade = bits - bit_cast<s64>(0.7071067811865476) >> 52;
  const f64 n = int(binade) - (subnormal ? 54 : 0), f = bit_cast<f64>(bits - binade * (1ll << 52)) - 1, s = f / (f + 2);
  const f64 lost = __builtin_fma(-s, f, f - 2 * s) / (f + 2), high = n * LN2_HIGH + 2 * s;
  f64 series = 0;
  UNROLL for (int power = 25; power > 1; power -= 2) series = (series + 1.0 / power) * (s * s);
  const f64 rest = (2 * s - (high - n * LN2_HIGH)) + n * LN2_LOW + 2 * (s * series + lost * (1 + s * s)), sum = high + rest;
  low = rest - (sum - high);
  return sum;
}

INLINE f64 math_log(f64 x) {
  f64 low;
  return log_in_parts(x, low);
}

// 1 / log 2 has two parts as well, so that a power of two gives a whole number.
INLINE f64 math_log2(f64 x) {
  f64 low;
  const f64 high = log_in_parts(x, low);
  return high - high != 0 ? high : __builtin_fma(high, 1.4426950408889634, low * 1.4426950408889634 + high * 2.0355273740931033e-17);
}

template <class T> INLINE T math_pow(T x, T y) {
  const bool whole = math_rint(y) == y, odd = whole && math_rint(y / 2) != y / 2, infinite = x - x != 0;
  if (y == 0 || x == 1 || (x == -1 && whole)) return odd ? x : 1;
  if (x < 0 && !whole && !infinite) return T(__builtin_nan(""));
  f64 low;
  const f64 high = log_in_parts(__builtin_fabs(x), low), product = y * high;
  const f64 size = exp_of_sum(product, __builtin_fma(y, high, -product) + y * low);
  return T(odd ? __builtin_copysign(size, x) : size);
}

template <class T> INLINE T math_expm1(T x) { return x > T(-0.5) && x < T(0.5) ? small_expm1(x) : math_exp(x) - 1; }

// The quotient makes up for what rounding takes from 1 + x.
template <class T> INLINE T math_log1p(T x) {
  const T rounded = 1 + x;
  return rounded == 1 ? x : rounded == x ? math_log(x) : math_log(rounded) * (x / (rounded - 1));
}

template <class T> INLINE T math_tanh(T x) {
  const T e = math_expm1(x < 0 ? 2 * x : -2 * x);
  return (x < 0 ? e : -e) / (e + 2);
}

// Chebyshev fits: of erf(x) / x in x^2 below 1, and of erfc(x) exp(x^2) in (x - 2) / (x + 2) up to where erf rounds to 1.
INLINE f32 math_erf(f32 x) {
  const f32 size = __builtin_fabsf(x);
  if (size < 1)
    return x * polynomial(x * x, 7.87587506e-5, -8.01686429e-4, 5.18908742e-3, -2.68542120e-2, 0.112835947, -0.376126267, 1.12837917);
  const f32 scaled = polynomial(1 - 4 * fast_reciprocal(size + 2), 6.83736679e-3, 3.59267070e-3, -7.89719523e-2, 0.241664025, -0.427185888, 0.255395640);
  return __builtin_copysignf(1 - fast_exp(-x * x) * scaled, x);
}
INLINE f64 math_erf(f64 x) {
  const f64 size = __builtin_fabs(x);
  if (size < 1)
    return x * polynomial(x * x, -7.795898827002142e-10, 1.3720064546777686e-8, -1.6208483801871705e-7, 1.6447424703317362e-6,
                          -1.492473690741966e-5, 1.2055294904839707e-4, -8.548325975389692e-4, 5.2239776071164225e-3,
                          -2.686617064323777e-2, 0.11283791670945006, -0.37612638903183543, 1.1283791670955126);
  const f64 scaled = polynomial(1 - 4 / (size + 2), -2.22812957637235e-7, 4.146302183268488e-6, 1.859427387429402e-6, -1.4166339069117108e-5,
                                -2.7640727821912852e-5, 2.7560352756678313e-5, 1.7436477257256738e-4, 4.355265359817883e-5,
                                -9.819771114740715e-4, -8.471431229415333e-4, 6.997461739200575e-3, 3.7328924016564484e-3,
                                -7.897858101571269e-2, 0.24165819424248763, -0.4271858474139585, 0.2553956763105057);
  return __builtin_copysign(1 - math_exp(-x * x) * scaled, x);
}
{% endif %}
