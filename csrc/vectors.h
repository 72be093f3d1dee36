// Choosing vector instructions at run time. Only x86-64 has a choice: NEON is always there on aarch64.
#pragma once

#include <cstddef>
#include <type_traits>

#include "formats.h"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(HSDP_PORTABLE_ONLY)
#define HSDP_AVX2 __attribute__((target("avx2,f16c"), flatten))
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace hsdp {

// The loops, with one element a step for the compiler to vectorise.
struct Portable {
  // Rounds twice, after the cast and after the product, like `from.to(dtype).mul_(scale)`.
  template <class To, class From>
  static void scale(typename To::Stored* to, const typename From::Stored* from, size_t count, float factor) {
    for (size_t i = 0; i < count; ++i) {
      float value = From::widen(from[i]);
      if constexpr (!std::is_same_v<To, From>) value = To::widen(To::narrow(value));
      to[i] = To::narrow(value * factor);
    }
  }

  template <class To, class From>
  static void add(typename To::Stored* to, const typename From::Stored* from, size_t count) {
    for (size_t i = 0; i < count; ++i) to[i] = To::narrow(To::widen(to[i]) + From::widen(from[i]));
  }
};

#ifdef HSDP_AVX2
// Compilers do not find x86's fp16 conversions, which are several times faster than the portable ones.
// So loops between fp16 and itself or fp32 take eight elements a step here, and leave the rest to Portable.
struct Avx2 {
  template <class To, class From>
  static constexpr bool kNeedsF16c = (std::is_same_v<To, Float16> || std::is_same_v<From, Float16>) &&
                                     !std::is_same_v<To, BFloat16> && !std::is_same_v<From, BFloat16>;

  HSDP_AVX2 static __m256 load(const float* from) { return _mm256_loadu_ps(from); }
  HSDP_AVX2 static __m256 load(const uint16_t* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  HSDP_AVX2 static void store(float* to, __m256 values) { _mm256_storeu_ps(to, values); }
  HSDP_AVX2 static void store(uint16_t* to, __m256 values) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  template <class To, class From>
  HSDP_AVX2 static void scale(typename To::Stored* to, const typename From::Stored* from, size_t count,
                              float factor) {
    size_t i = 0;
    if constexpr (kNeedsF16c<To, From>) {
      for (; i + 8 <= count; i += 8) {
        __m256 values = load(from + i);
        if constexpr (std::is_same_v<From, Float32>) {
          store(to + i, values);
          values = load(to + i);
        }
        store(to + i, _mm256_mul_ps(values, _mm256_set1_ps(factor)));
      }
    }
    Portable::scale<To, From>(to + i, from + i, count - i, factor);
  }

  template <class To, class From>
  HSDP_AVX2 static void add(typename To::Stored* to, const typename From::Stored* from, size_t count) {
    size_t i = 0;
    if constexpr (kNeedsF16c<To, From>) {
      for (; i + 8 <= count; i += 8) store(to + i, _mm256_add_ps(load(to + i), load(from + i)));
    }
    Portable::add<To, From>(to + i, from + i, count - i);
  }

  static bool available() {
    unsigned a, b, features, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &features, &d) && (features & bit_F16C);
  }
};
#endif

// Calls `visit` with the fastest loops that this processor can run.
template <class Visit>
inline void with_loops(Visit visit) {
#ifdef HSDP_AVX2
  static const bool has_avx2 = Avx2::available();
  if (has_avx2) return visit(Avx2{});
#endif
  visit(Portable{});
}

}  // namespace hsdp
