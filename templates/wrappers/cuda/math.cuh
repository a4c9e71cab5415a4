{% for name in ("rint", "trunc", "floor", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p", "tanh", "erf") %}
INLINE f32 math_{{ name }}(f32 x) { return {{ name }}f(x); }
INLINE f64 math_{{ name }}(f64 x) { return {{ name }}(x); }

{% endfor %}
// In f64 the library misses some powers of two by an ulp, which would mislead floor and ceil.
INLINE f32 math_log2(f32 x) { return log2f(x); }
INLINE f64 math_log2(f64 x) {
  const f64 y = log2(x);
  return bit_cast<u64>(x) << 12 ? y : rint(y);
}

INLINE f32 math_fma(f32 x, f32 y, f32 z) { return fmaf(x, y, z); }
INLINE f64 math_fma(f64 x, f64 y, f64 z) { return fma(x, y, z); }

INLINE f32 math_pow(f32 x, f32 y) { return powf(x, y); }
INLINE f64 math_pow(f64 x, f64 y) { return pow(x, y); }

// Within 2 ulp of the exponential of a number within 1 ulp of x. Subnormal results are 0.
INLINE f32 fast_exp(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}
INLINE f64 fast_exp(f64 x) { return exp(x); }

// Within 1 ulp. Subnormal arguments and results are 0.
INLINE f32 fast_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE f64 fast_reciprocal(f64 x) { return 1 / x; }
{% for name, op in (("maximum", "max"), ("minimum", "min")) %}

INLINE f32 {{ name }}(f32 x, f32 y) {
  asm("{{ op }}.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
{% endfor %}

// To nearest even, saturating; NaN gives 0.
INLINE s32 round_to_s32(f32 x) { return __float2int_rn(x); }
INLINE s32 round_to_s32(f64 x) { return x != x ? 0 : __double2int_rn(x); }

INLINE s64 round_to_s64(f64 x) { return x != x ? 0 : __double2ll_rn(x); }

INLINE f32 round_to_tf32(f32 x) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

INLINE f32 from_f16(f16 x) {
  f32 y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(u16(x)));
  return y;
}

INLINE f32 from_bf16(bf16 x) { return __uint_as_float(u32(x) << 16); }
{% for name in ("f16", "bf16") %}

INLINE u32 pack_{{ name }}(f32 low, f32 high) {
  u32 pair;
  asm("cvt.rn.{{ name }}x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
{% endfor %}

// Gives the largest finite value in place of an infinity.
INLINE u32 pack_finite_bf16(f32 low, f32 high) {
  u32 pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
{% for dtype in narrow_floats if dtype.bits == 8 and target.converts(dtype) %}

INLINE f32 from_{{ dtype }}({{ dtype }} x) {
  u32 pair;
  asm("cvt.rn.f16x2.{{ ptx_types[dtype] }}x2 %0, %1;" : "=r"(pair) : "h"(u16(x)));
  return from_f16(f16(pair));
}

INLINE u32 pack_{{ dtype }}(f32 low, f32 high) {
  u16 pair;
  asm("cvt.rn.satfinite.{{ ptx_types[dtype] }}x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}
{% endfor %}
