// Random choices that are the same with every compiler and standard library.
//
// C++ leaves the order of a call's arguments and of most operands open, so two draws never share an
// expression unless a braced list, `?:`, `&&` or `||` orders them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <random>
#include <utility>
#include <vector>

namespace oracle {

class Rng {
 public:
  explicit Rng(uint64_t seed) : engine_(seed) {}

  uint64_t bits() { return engine_(); }
  size_t below(size_t bound) { return bits() % bound; }
  // Both ends included.
  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(below(high - low + 1)); }
  bool percent(int chance) { return between(0, 99) < chance; }

  template <typename Range>
  const auto& pick(const Range& items) {
    return *std::next(std::begin(items), static_cast<std::ptrdiff_t>(below(std::size(items))));
  }
  template <typename T>
  T one_of(std::initializer_list<T> items) {
    return pick(items);
  }

  // Up to `count` of the items, in any order.
  template <typename T>
  std::vector<T> sample(std::vector<T> items, size_t count) {
    if (count > items.size()) count = items.size();
    for (size_t i = 0; i < count; ++i) std::swap(items[i], items[i + below(items.size() - i)]);
    items.resize(count);
    return items;
  }
  template <typename T>
  void shuffle(std::vector<T>& items) {
    items = sample(items, items.size());
  }

 private:
  // The standard fixes this engine's output, though not that of its distributions.
  std::mt19937_64 engine_;
};

}  // namespace oracle
