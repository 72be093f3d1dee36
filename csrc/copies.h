// The fused copies, on raw memory. They know nothing of Python, and their caller has checked every size.
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>
#include <vector>

#include "formats.h"
#include "vectors.h"

namespace hsdp {

// One tensor of a layout, and the layout itself. Counts are in elements; see comm/packing.py.
struct Place {
  size_t numel, chunk, offset, start;
};

struct Layout {
  size_t itemsize, rows, width, used, unpacked_numel;
  std::vector<Place> places;
};

// Contiguous values. A missing gradient is not `present`.
struct Values {
  char* data = nullptr;
  size_t numel = 0;
  Format format = Format::kOther;
  bool present = false;
};

template <class To, class From>
void pack_tensor(const Layout& layout, const Place& place, const Values& tensor, typename To::Stored* message,
                 float scale) {
  const auto* from = reinterpret_cast<const typename From::Stored*>(tensor.data);
  size_t left = tensor.numel;
  for (size_t row = 0; row < layout.rows; ++row) {
    auto* to = message + row * layout.width + place.offset;
    const size_t count = std::min(left, place.chunk);
    if (std::is_same_v<To, From> && scale == 1) {
      std::copy_n(reinterpret_cast<const typename To::Stored*>(from), count, to);
    } else {
      with_loops([&](auto loops) { loops.template scale<To, From>(to, from, count, scale); });
    }
    std::fill(to + count, to + place.chunk, typename To::Stored{});
    from += count;
    left -= count;
  }
}

inline void pack(const Layout& layout, const std::vector<Values>& tensors, const Values& message,
                 float scale) {
  with_format(message.format, [&](auto to_format) {
    using To = decltype(to_format);
    auto* to = reinterpret_cast<typename To::Stored*>(message.data);
    for (size_t i = 0; i < tensors.size(); ++i) {
      with_format(tensors[i].present ? tensors[i].format : message.format, [&](auto from_format) {
        pack_tensor<To, decltype(from_format)>(layout, layout.places[i], tensors[i], to, scale);
      });
    }
    for (size_t row = 0; row < layout.rows; ++row) {
      std::fill_n(to + row * layout.width + layout.used, layout.width - layout.used, typename To::Stored{});
    }
  });
}

inline void unpack(const Layout& layout, const char* message, char* unpacked) {
  const size_t itemsize = layout.itemsize;
  for (const Place& place : layout.places) {
    for (size_t row = 0; row < layout.rows; ++row) {
      std::copy_n(message + (row * layout.width + place.offset) * itemsize, place.chunk * itemsize,
                  unpacked + (place.start + row * place.chunk) * itemsize);
    }
  }
}

template <class To, class From>
void add_block(const Values& total, const Values& part, size_t begin, size_t count) {
  auto* to = reinterpret_cast<typename To::Stored*>(total.data) + begin;
  const auto* from = reinterpret_cast<const typename From::Stored*>(part.data) + begin;
  with_loops([&](auto loops) { loops.template add<To, From>(to, from, count); });
}

// Rounds after each part, like repeated `add_`, but a block of the total stays in cache for all of them.
inline void add(const Values& total, const std::vector<Values>& parts) {
  constexpr size_t kBlock = 16384;
  with_format(total.format, [&](auto to_format) {
    for (size_t begin = 0; begin < total.numel; begin += kBlock) {
      const size_t count = std::min(kBlock, total.numel - begin);
      for (const Values& part : parts) {
        with_format(part.format, [&](auto from_format) {
          add_block<decltype(to_format), decltype(from_format)>(total, part, begin, count);
        });
      }
    }
  });
}

}  // namespace hsdp
