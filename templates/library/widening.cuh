{# Two narrow numbers as a pair of 16-bit floats. Their codes start at bits 0 and 16, and the other bits may be anything. #}
// The sign and the three other bits go where they make a number that is too small by a power of two.
INLINE u32 f16x2_of_f4e2m1(u32 codes) { return multiply_f16x2(mask_and_flip(codes << 9, 0x0E000E00, codes << 12 & 0x80008000), 0x74007400); }

// One product by 2^12 + 2^6 moves both the sign and the three other bits. That number is too small by 2^126.
INLINE u32 bf16x2_of_f4e2m1(u32 codes) { return multiply_bf16x2((codes & 0x000F000F) * 0x1040 & 0x81C081C0, 0x7E807E80); }

INLINE u32 f16x2_of_f8e5m2(u32 codes) { return codes << 8 & 0xFF00FF00; }
{% for name in ("f8e4m3", "f8e5m2") %}

INLINE u32 bf16x2_of_{{ name }}(u32 codes) {
  const u32 pair = f16x2_of_{{ name }}(codes);
  return pack_bf16(from_f16(f16(pair & 0xFFFF)), from_f16(f16(pair >> 16)));
}
{% endfor %}

// 128 plus the low seven bits, less 128 or 256.
INLINE u32 bf16x2_of_s8(u32 codes) {
  return subtract_bf16x2(mask_and_flip(codes, 0x007F007F, 0x43004300), mask_and_flip(codes, 0x00800080, 0x43004300));
}

// N elements of 4 bits as they were loaded. Nothing waits for the load until one of them is used.
template <class T, int N> struct Nibbles {
  Vec<u8, (N + 1) / 2> bytes;
  int first;
  METHOD T operator[](int i) const { return low_nibble<T>(bytes.words[i / 8] >> (first + i % 8) * 4); }
};
template <int N, class T> INLINE auto load_nibbles(Packed<T> at) { return Nibbles<T, N>{load<(N + 1) / 2>(at.byte), N == 1 ? at.half : 0}; }
