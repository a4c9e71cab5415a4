INLINE u32 permute_bytes(u32 x, u32 y, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32((u64(y) << 32 | x) >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return result;
}

INLINE u32 mask_and_flip(u32 x, u32 mask, u32 flips) { return (x & mask) ^ flips; }
{% for half in ("f16", "bf16") %}
{% for name, symbol in (("add", "+"), ("subtract", "-"), ("multiply", "*")) %}

INLINE u32 {{ name }}_{{ half }}x2(u32 x, u32 y) {
  const auto one = [&](int at) { return emu::widen(format_{{ half }}, x >> at & 0xFFFF) {{ symbol }} emu::widen(format_{{ half }}, y >> at & 0xFFFF); };
  return emu::narrow(format_{{ half }}, one(0)) | emu::narrow(format_{{ half }}, one(16)) << 16;
}
{% endfor %}
{% endfor %}

INLINE u32 f16x2_of_f8e4m3(u32 codes) {
  const auto one = [&](int at) { return emu::narrow(format_f16, emu::widen(format_f8e4m3, codes >> at & 0xFF)); };
  return one(0) | one(16) << 16;
}
