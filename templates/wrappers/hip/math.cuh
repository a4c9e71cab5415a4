{# The functions that have no instruction are in library/approximations.cuh, where the emulator runs them too. #}
{% include "wrappers/builtin_math.j2" %}
// Within 2 ulp of the exponential of a number within 1 ulp of x. Subnormal results are 0.
INLINE f32 fast_exp(f32 x) { return __builtin_amdgcn_exp2f(x * 1.44269504f); }

// Within 1 ulp. Subnormal arguments and results are 0.
INLINE f32 fast_reciprocal(f32 x) { return __builtin_amdgcn_rcpf(x); }
INLINE f64 fast_reciprocal(f64 x) { return 1 / x; }

INLINE f32 from_f16(f16 x) { return bit_cast<_Float16>(x); }

INLINE u32 pack_f16(f32 low, f32 high) { return bit_cast<u16>(_Float16(low)) | u32(bit_cast<u16>(_Float16(high))) << 16; }
{% for dtype in narrow_floats if dtype.bits == 8 and target.converts(dtype) %}
{% set kind = "fp8" if dtype.mantissa_bits == 3 else "bf8" %}

INLINE f32 from_{{ dtype }}({{ dtype }} x) { return __builtin_amdgcn_cvt_f32_{{ kind }}(int(x), 0); }

// The instruction does not saturate.
INLINE u32 pack_{{ dtype }}(f32 low, f32 high) {
  const auto limit = [](f32 x) { return x != x ? x : __builtin_amdgcn_fmed3f(x, {{ dtype.lowest }}f, {{ dtype.largest }}f); };
  return u16(__builtin_amdgcn_cvt_pk_{{ kind }}_f32(limit(low), limit(high), 0, false));
}
{% endfor %}
