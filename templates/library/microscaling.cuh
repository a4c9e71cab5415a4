// The three bits of its size are those of an f32 that is 2^126 times too small, subnormals included.
INLINE f32 from_f4e2m1(f4e2m1 x) { return bit_cast<f32>((u32(x) & 8) << 28 | (u32(x) & 7) << 22) * 0x1p126f; }

// Counts the midpoints below the size; ties go to the even code. NaN gives 0.
INLINE f4e2m1 to_f4e2m1(f32 x) {
  const f32 size = x < 0 ? -x : x;
  const u32 code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return f4e2m1(x != x ? 0 : bit_cast<u32>(x) >> 28 & 8 | code);
}

// Code 0 is 2^-127, a subnormal. Code 255 is NaN, as infinity times zero is.
INLINE f32 from_f8e8m0(f8e8m0 x) {
  const u32 bits = u32(x) << 23;
  const f32 power = bit_cast<f32>(bits > 0x400000 ? bits : 0x400000);
  return power * 0.0f + power;
}

// The nearest power of two, with ties upwards. It saturates at both ends.
INLINE f8e8m0 to_f8e8m0(f32 x) {
  return f8e8m0(x != x ? 255 : x < 0x1.8p-127f ? 0 : x > 0x1p127f ? 254 : bit_cast<u32>(x) + 0x400000 >> 23);
}
