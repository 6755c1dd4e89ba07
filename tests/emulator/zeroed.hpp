#pragma once

#include <cstdlib>
#include <memory>
#include <new>

namespace agentgpu::emulator {

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

// An array of zeros. Unlike a vector, a large one takes pages only where it is touched.
template <typename T>
using Zeroed = std::unique_ptr<T[], Free>;

template <typename T>
Zeroed<T> make_zeroed(size_t count) {
  Zeroed<T> items(static_cast<T*>(std::calloc(count, sizeof(T))));
  if (items == nullptr) throw std::bad_alloc();
  return items;
}

}  // namespace agentgpu::emulator
