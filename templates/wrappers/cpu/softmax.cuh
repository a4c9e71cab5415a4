INLINE f32 power_of_two(f32 x) { return flush_subnormal(__builtin_exp2f(x)); }

INLINE u32 lanes_where(bool holds) {
  const int lane = thread_index() % {{ target.lanes }};
  u32 bits = lane < 32 ? u32(holds) << lane : 0;
  for (int mask = 1; mask < {{ target.lanes }}; mask *= 2) bits |= shuffle_xor(bits, mask);
  return bits;
}

INLINE int lowest_bit(u32 bits) { return __builtin_ctz(bits); }

INLINE u32 even_bytes_first(u32 x) { return x & 0xFF0000FF | x >> 8 & 0xFF00 | x << 8 & 0xFF0000; }
{% for dtype in narrow_floats if dtype.bits == 8 and target.converts(dtype) %}

INLINE u32 halves_of_{{ dtype }}(u16 codes) { return pack_f16(from_{{ dtype }}({{ dtype }}(codes)), from_{{ dtype }}({{ dtype }}(codes >> 8))); }
{% endfor %}
