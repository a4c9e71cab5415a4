{# The vendors' sines keep a table on the stack for large angles, which they reach early, and HIP's is not linked. #}
// An angle as a count of quarter turns, of which two bits matter, and the rest, which is at most 1 radian.
template <class T> struct Angle {
  u32 quarters;
  T rest;
};

// Long multiplication by the hexadecimal digits of 2 / pi, from the last that matters up to the product's units.
// The product's digits go from -8 to 7, so that a rest near 0 does not cancel.
template <class T> INLINE Angle<T> huge_angle(T x) {
  constexpr int BITS = sizeof(T) == 4 ? 24 : 53;
  const char* const digits = "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1921c"
                             "fe1deb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ffde05980f"
                             "ef2f118b5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d08";
  const s64 bits = bit_cast<s64>(f64(x));
  const int exponent = int(bits >> 52 & 2047) - 1022 - BITS, units = exponent >> 2;
  const s64 whole = ((bits & (1ll << 52) - 1) | 1ll << 52) >> 53 - BITS << (exponent & 3);
  s64 carry = 0;
  int digit = 0;
  T fraction = 0;
  NO_UNROLL for (int place = units + 11 * int(sizeof(T)) / 2; place >= units; --place) {
    const int letter = place > 0 ? digits[place - 1] : '0';
    fraction = (fraction + digit) * T(0.0625);
    carry += whole * (letter - (letter < 'a' ? '0' : 'a' - 10)) + 8;
    digit = int(carry & 15) - 8, carry >>= 4;
  }
  return {u32(x < 0 ? -digit : digit), fraction * T(x < 0 ? -1.5707963267948966 : 1.5707963267948966)};
}

// Takes off multiples of pi / 2 in three parts. Adding ROUNDER leaves their count in the last bits.
template <class T> INLINE Angle<T> angle_of(T x) {
  constexpr bool SINGLE = sizeof(T) == 4;
  constexpr T ROUNDER = SINGLE ? 0x1.8p23 : 0x1.8p52, LIMIT = SINGLE ? 0x1p22 : 0x1p48;
  if (__builtin_expect((x < 0 ? -x : x) >= LIMIT, false) && x - x == 0) return huge_angle(x);
  const T rounded = math_fma(x, T(0.6366197723675814), ROUNDER), count = rounded - ROUNDER;
  T rest = math_fma(-count, T(SINGLE ? 0x1.921fb6p+0 : 0x1.921fb54442d18p+0), x);
  rest = math_fma(-count, T(SINGLE ? -0x1.777a5cp-25 : 0x1.1a62633145c07p-54), rest);
  rest = math_fma(-count, T(SINGLE ? -0x1.ee59dap-50 : -0x1.f1976b7ed8fbcp-110), rest);
  if constexpr (SINGLE) return {bit_cast<u32>(rounded), rest};
  else return {u32(bit_cast<u64>(rounded)), rest};
}

// Taylor's series from the power FROM on, over that power's x^FROM.
template <int FROM, class T> INLINE T circular_series(T square, f64 coefficient) {
  if constexpr (FROM > (sizeof(T) == 4 ? 8 : 16)) return T(coefficient);
  else return math_fma(circular_series<FROM + 2>(square, coefficient * (-1.0 / ((FROM + 1) * (FROM + 2)))), square, T(coefficient));
}

template <class T> INLINE T sine_of(Angle<T> angle, u32 more_quarters) {
  const u32 quarters = angle.quarters + more_quarters;
  const T x = angle.rest, square = x * x;
  const T sine = math_fma(circular_series<3>(square, -1.0 / 6), square * x, x), cosine = circular_series<0>(square, 1);
  const T size = quarters & 1 ? cosine : sine;
  return quarters & 2 ? -size : size;
}

template <class T> INLINE T math_sin(T x) { return x == 0 ? x : sine_of(angle_of(x), 0); }

template <class T> INLINE T math_cos(T x) { return sine_of(angle_of(x), 1); }
