// Conversions for any row of the dtype table.
#include <algorithm>
#include <cmath>

#include "numbers.h"

namespace emu {

namespace {

double power_of_two(int exponent) { return bit_cast<double>(uint64_t(exponent + 1023) << 52); }

// The FNUZ formats are those whose bias is one more than IEEE's. Their NaN has the code of -0.
bool has_unsigned_zero(const Format& format) { return format.exponent_bias == 1 << (format.bits - format.mantissa_bits - 2); }

}  // namespace

float widen(const Format& format, unsigned bits) {
  const unsigned sign = 1u << (format.bits - 1), one = 1u << format.mantissa_bits;
  if (bits == sign && has_unsigned_zero(format)) return NAN;
  const int exponent = (bits & (sign - 1)) >> format.mantissa_bits, fraction = bits & (one - 1);
  double value = (exponent ? one + fraction : 2 * fraction) * power_of_two(exponent - format.exponent_bias - format.mantissa_bits);
  if (value > format.largest) value = fraction ? NAN : INFINITY;
  return bits & sign ? -value : value;
}

unsigned narrow(const Format& format, float value) {
  const unsigned sign = 1u << (format.bits - 1);
  if (value != value) return has_unsigned_zero(format) ? sign : sign - 1;
  // One step past the largest value is infinity's code.
  const double size = std::min<double>(std::fabs(value), format.saturates ? format.largest : power_of_two(format.exponent_bias + 1));
  const int exponent = std::max(int(bit_cast<uint64_t>(size) >> 52) - 1023, 1 - format.exponent_bias);
  const unsigned steps = std::lrint(size * power_of_two(format.mantissa_bits - exponent));
  const unsigned code = ((exponent + format.exponent_bias - 1) << format.mantissa_bits) + steps;
  return std::signbit(value) && (code || !has_unsigned_zero(format)) ? sign | code : code;
}

// A NaN just loses its low bits, as on the card.
float round_to_tf32(float value, bool ties_to_even) {
  const uint32_t bits = bit_cast<uint32_t>(value), half = ties_to_even ? 0xFFF + (bits >> 13 & 1) : 0x1000;
  return bit_cast<float>((value != value ? bits : bits + half) & ~0x1FFFu);
}

const float* every_value(const Format& format) {
  static std::vector<float> tables[2][11][2];
  std::vector<float>& table = tables[format.bits / 16][format.mantissa_bits][has_unsigned_zero(format)];
  for (unsigned bits = table.size(); bits < 1u << format.bits; ++bits) table.push_back(widen(format, bits));
  return table.data();
}

}  // namespace emu
