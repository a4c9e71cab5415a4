// Two f32 as three pairs of bf16 that add up to them, the largest first. An infinity goes in the last piece with its
// sign in the first, so that no product of pieces is inf * 0 unless the whole product is.
INLINE void split_in_three(f32 x, f32 y, u32& high, u32& middle, u32& low) {
  const auto is_infinite = [](f32 value) { return math_abs(value) > 3.4028234664e38f; };
  const auto unit = [](f32 value) { return bit_cast<f32>(bit_cast<u32>(value) & 0xBF800000u); };
  f32 rest_x = is_infinite(x) ? unit(x) : x, rest_y = is_infinite(y) ? unit(y) : y;
  high = pack_finite_bf16(rest_x, rest_y);
  rest_x -= bit_cast<f32>(high << 16), rest_y -= bit_cast<f32>(high & 0xFFFF0000u);
  middle = pack_bf16(rest_x, rest_y);
  rest_x -= bit_cast<f32>(middle << 16), rest_y -= bit_cast<f32>(middle & 0xFFFF0000u);
  low = pack_bf16(is_infinite(x) ? x : rest_x, is_infinite(y) ? y : rest_y);
}
