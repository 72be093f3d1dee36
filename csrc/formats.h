// Floating-point formats. Narrowing rounds to the nearest value, ties to even, as torch does.
// The conversions select instead of branching, so that loops over them vectorise.
#pragma once

#include <cstdint>
#include <cstring>

namespace hsdp {

template <class To, class From>
inline To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Drops the lowest `Count` bits. A carry out of the fraction raises the exponent, as it should.
template <int Count>
inline uint32_t round_off(uint32_t bits) {
  return (bits + ((1u << (Count - 1)) - 1) + ((bits >> Count) & 1)) >> Count;
}

struct Float32 {
  using Stored = float;
  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static float widen(uint16_t bits) { return same_bits<float>(uint32_t{bits} << 16); }
  static uint16_t narrow(float value) {
    return static_cast<uint16_t>(value != value ? 0x7fc0u : round_off<16>(same_bits<uint32_t>(value)));
  }
};

#if defined(__aarch64__) && defined(__GNUC__)
struct Float16 {
  using Stored = __fp16;
  static float widen(__fp16 value) { return value; }
  static __fp16 narrow(float value) { return static_cast<__fp16>(value); }
};
#else
struct Float16 {
  using Stored = uint16_t;
  static constexpr int32_t kSmallestNormal = 0x0400, kInfinity = 0x7c00, kNaN = 0x7e00;
  static constexpr int32_t kBiasGap = (127 - 15) << 23;

  static float widen(uint16_t bits) {
    const int32_t size = bits & 0x7fff;
    const int32_t normal = (size << 13) + (size >= kInfinity ? 2 * kBiasGap : kBiasGap);
    const int32_t subnormal = same_bits<int32_t>(static_cast<float>(size) * 0x1p-24f);
    const uint32_t sign = (bits & 0x8000u) << 16;
    return same_bits<float>(sign | static_cast<uint32_t>(size < kSmallestNormal ? subnormal : normal));
  }

  static uint16_t narrow(float value) {
    const uint32_t bits = same_bits<uint32_t>(value);
    const int32_t size = static_cast<int32_t>(bits & 0x7fffffff);
    const int32_t normal = static_cast<int32_t>(round_off<13>(static_cast<uint32_t>(size - kBiasGap)));
    // Floats just above 0.5 are 2^-24 apart, like fp16's subnormals, so the addition does the rounding.
    const int32_t subnormal = same_bits<int32_t>(same_bits<float>(size) + 0.5f) - same_bits<int32_t>(0.5f);
    int32_t result = size < same_bits<int32_t>(0x1p-14f) ? subnormal : normal;
    result = result > kInfinity ? kInfinity : result;
    result = value != value ? kNaN : result;
    return static_cast<uint16_t>(((bits >> 16) & 0x8000) | static_cast<uint32_t>(result));
  }
};
#endif

enum class Format { kFloat32, kBFloat16, kFloat16, kOther };

// Calls `visit` with the struct above that `format` names, which must not be kOther.
template <class Visit>
inline auto with_format(Format format, Visit visit) {
  if (format == Format::kFloat32) return visit(Float32{});
  if (format == Format::kBFloat16) return visit(BFloat16{});
  return visit(Float16{});
}

}  // namespace hsdp
