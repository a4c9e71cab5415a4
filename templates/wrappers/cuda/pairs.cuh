// Each nibble of the selector, all under 8, names one of the bytes of x and then y.
INLINE u32 permute_bytes(u32 x, u32 y, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(selector));
  return x;
}

// One instruction, where the compiler would take one for each constant.
INLINE u32 mask_and_flip(u32 x, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(x) : "r"(mask), "r"(flips));
  return x;
}
{% for half in ("f16", "bf16") %}
{% for name in ("add", "subtract", "multiply") %}

INLINE u32 {{ name }}_{{ half }}x2(u32 x, u32 y) {
  asm("{{ name[:3] }}.rn.{{ half }}x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}
{% endfor %}
{% endfor %}

// Of bytes 0 and 2.
INLINE u32 f16x2_of_f8e4m3(u32 codes) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"(u16(permute_bytes(codes, 0, 0x20))));
  return codes;
}
