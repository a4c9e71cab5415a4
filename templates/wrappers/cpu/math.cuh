{% for dtype in dtypes %}
constexpr emu::Format format_{{ dtype }} = {emu::Kind::{{ dtype.kind | capitalize }}, {{ dtype.bits }}, {{ dtype.mantissa_bits }}, {{ dtype.exponent_bias }}, {{ dtype.largest_float }}, {{ dtype.saturates | lower }}};

{% endfor %}
{% include "wrappers/builtin_math.j2" %}
INLINE f32 flush_subnormal(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? 0 * x : x; }

INLINE f32 fast_exp(f32 x) { return flush_subnormal(__builtin_exp2f(x * 1.44269504f)); }

INLINE f32 fast_reciprocal(f32 x) { return flush_subnormal(1 / flush_subnormal(x)); }
INLINE f64 fast_reciprocal(f64 x) { return 1 / x; }

{# For HIP, library/approximations.cuh has these. #}
{% if target.dialect == "cuda" %}
{% for name in ("exp", "exp2", "log", "log2") %}
INLINE f64 math_{{ name }}(f64 x) { return __builtin_{{ name }}(x); }

{% endfor %}
{% for name in ("expm1", "log1p", "tanh", "erf") %}
INLINE f32 math_{{ name }}(f32 x) { return __builtin_{{ name }}f(x); }
INLINE f64 math_{{ name }}(f64 x) { return __builtin_{{ name }}(x); }

{% endfor %}
template <class T> INLINE T math_rsqrt(T x) { return 1 / math_sqrt(x); }

INLINE f32 math_pow(f32 x, f32 y) { return __builtin_powf(x, y); }
INLINE f64 math_pow(f64 x, f64 y) { return __builtin_pow(x, y); }

INLINE f64 fast_exp(f64 x) { return __builtin_exp(x); }

INLINE s64 round_to_s64(f64 x) { return x != x ? 0 : x >= 0x1p63 ? s64(~0ull >> 1) : x <= -0x1p63 ? s64(1ull << 63) : s64(math_rint(x)); }

INLINE s32 round_to_s32(f64 x) { return s32(round_to_s64(x > 2147483647.0 ? 2147483647.0 : x < -0x1p31 ? -0x1p31 : x)); }

INLINE f32 round_to_tf32(f32 x) { return emu::round_to_tf32(x); }
{% endif %}
{% for dtype in narrow_floats if target.converts(dtype) %}

INLINE f32 from_{{ dtype }}({{ dtype }} x) { return emu::widen(format_{{ dtype }}, u32(x)); }

INLINE u32 pack_{{ dtype }}(f32 low, f32 high) { return emu::narrow(format_{{ dtype }}, low) | emu::narrow(format_{{ dtype }}, high) << {{ dtype.bits }}; }
{% endfor %}

INLINE u32 pack_finite_bf16(f32 low, f32 high) {
  emu::Format finite = format_bf16;
  finite.saturates = true;
  return emu::narrow(finite, low) | emu::narrow(finite, high) << 16;
}
