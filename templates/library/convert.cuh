{% for dtype in narrow_floats if not target.converts(dtype) %}
{% set dropped, rebias = 23 - dtype.mantissa_bits, 127 - dtype.exponent_bias %}
{% if dtype.bits == 16 %}
INLINE f32 from_{{ dtype }}({{ dtype }} x) { return bit_cast<f32>(u32(x) << 16); }

INLINE u32 code_{{ dtype }}(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7FFF : bits + 0x7FFF + (bits >> 16 & 1) >> 16;
}
{% else %}
{% set tiniest = 1 - dtype.exponent_bias - dtype.mantissa_bits %}
INLINE f32 from_{{ dtype }}({{ dtype }} x) {
  const u32 code = u32(x) & 0x7F;
  f32 size = code < {{ 2 ** dtype.mantissa_bits }} ? code * 0x1p{{ tiniest }}f : bit_cast<f32>((code << {{ dropped }}) + ({{ rebias }} << 23));
{% if dtype.unsigned_zero %}
  if (u32(x) == 0x80) size = bit_cast<f32>(0x7FC00000);
{% else %}
  // Infinity has no fraction, and NaN has one.
  if (size > {{ dtype.largest }}f) size = bit_cast<f32>(bit_cast<u32>(size) | 0x7F800000);
{% endif %}
  return u32(x) & 0x80 ? -size : size;
}

// To nearest even, saturating.
INLINE u32 code_{{ dtype }}(f32 x) {
  if (x != x) return {{ "0x80" if dtype.unsigned_zero else "0x7F" }};
  const f32 unlimited = x < 0 ? -x : x, size = unlimited < {{ dtype.largest }}f ? unlimited : {{ dtype.largest }}f;
  const u32 bits = bit_cast<u32>(size) - ({{ rebias }} << 23), sign = bit_cast<u32>(x) >> 24 & 0x80;
  const u32 code = size < 0x1p{{ 1 - dtype.exponent_bias }}f ? u32(math_rint(size * 0x1p{{ -tiniest }}f)) : bits + {{ "0x%X" % (2 ** (dropped - 1) - 1) }} + (bits >> {{ dropped }} & 1) >> {{ dropped }};
  return {{ "code ? sign | code : 0" if dtype.unsigned_zero else "sign | code" }};
}
{% endif %}

INLINE u32 pack_{{ dtype }}(f32 low, f32 high) { return code_{{ dtype }}(low) | code_{{ dtype }}(high) << {{ dtype.bits }}; }

{% endfor %}
// Towards zero, with the last bit set if anything was lost. Rounding that to a narrower float is rounding just once.
template <class T> INLINE f32 to_odd_f32(T x) {
  f32 near = f32(x);
  if constexpr (T(0.5) == 0) near = near < f32(1ull << 8 * sizeof(T) - 1) ? near : bit_cast<f32>(bit_cast<u32>(near) - 1);
  const T back = T(near);
  return back == x || x != x ? near : bit_cast<f32>(bit_cast<u32>(near) - (x > 0 ? back > x : back < x) | 1);
}

{% for dtype in narrow_floats %}
{% if dtype.name == "f16" and target.has("wgmma") %}
// By the high half: ptxas serialises wgmma where a sum is rounded into the low half and widened again.
// A `Vec` is only stored, and does without the shift, which would make a branch of each guarded store.
INLINE f16 to_f16(f32 x) { return f16(pack_f16(0.0f, x) >> 16); }
{% else %}
INLINE {{ dtype }} to_{{ dtype }}(f32 x) { return {{ dtype }}(pack_{{ dtype }}(x, 0.0f)); }
{% endif %}
template <int N> INLINE Vec<{{ dtype }}, N> to_{{ dtype }}(Vec<f32, N> x) {
  Vec<{{ dtype }}, N> y = {};
  if constexpr (N == 1) y.set(0, {{ dtype }}(pack_{{ dtype }}(x[0], 0.0f)));
  else UNROLL for (int i = 0; i < N; i += 2) y.words[i / y.PER_WORD] |= pack_{{ dtype }}(x[i], x[i + 1]) << i % y.PER_WORD * y.BITS;
  return y;
}

{% endfor %}
