// What a GPU's block keeps in its shared memory while it runs. The addresses are constants, so an access is
// one instruction, and the compiler knows which stores can't change it. For a CPU these are plain.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "device/team.hpp"
#include "shm/assert.hpp"

namespace agentgpu::device {

// For the variables that the kernel declares. The rest of a block's shared memory is for arrays.
inline constexpr uint32_t kSharedVariableBytes = 35 << 10;

// `architecture` is 90 for sm_90.
constexpr uint32_t shared_array_room(uint32_t architecture) {
  const uint32_t kib = architecture == 90 || architecture == 100 ? 227 : architecture == 80 ? 163 : 64;
  return (kib << 10) - kSharedVariableBytes;
}

#ifdef __CUDA_ARCH__
extern __shared__ __align__(16) char shared_arrays[];
#endif

// Tells the compiler so, which then knows that a store to it changes nothing in shared memory.
template <typename T>
AGENTGPU_LANE T& in_device_memory(T& item) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(&item));
#endif
  return item;
}

// Points to device memory, of which the kernel uses a copy. It is the kernel's job to copy it in and out.
template <typename T>
struct SharedCopy {
  AGENTGPU_LANE T& operator*() const {
#ifdef __CUDA_ARCH__
    __shared__ T copy;
    return copy;
#else
    return *original;
#endif
  }
  AGENTGPU_LANE T* operator->() const { return &**this; }

  T* original;
};

// Lanes that read the same member of different items would all wait for the same few banks. So in shared
// memory, items are an odd number of 8-byte words apart.
template <typename T>
inline constexpr uint32_t kSharedStride = sizeof(T) % 16 == 0 ? sizeof(T) + 8 : sizeof(T);

// An array that is at `Offset` among the shared ones if the block has room for it, and otherwise stays in
// device memory. Its items mean nothing at the start of a launch, and need not be adjacent.
template <typename T, size_t Size, uint32_t Offset>
struct SharedArray : std::array<T, Size> {
  static constexpr uint32_t kEnd = (Offset + Size * kSharedStride<T> + 15) / 16 * 16;

#ifdef __CUDA_ARCH__
  static constexpr bool kIsShared = kEnd <= shared_array_room(__CUDA_ARCH__ / 10);

  AGENTGPU_LANE T& operator[](uint32_t i) {
    AGENTGPU_ASSERT(i < Size);
    if constexpr (!kIsShared) return std::array<T, Size>::operator[](i);
    return *reinterpret_cast<T*>(shared_arrays + Offset + i * kSharedStride<T>);
  }
  AGENTGPU_LANE const T& operator[](uint32_t i) const { return const_cast<SharedArray&>(*this)[i]; }

  AGENTGPU_LANE T* data() {
    static_assert(kSharedStride<T> == sizeof(T));
    return &(*this)[0];
  }
#else
  static constexpr bool kIsShared = false;
#endif

  [[nodiscard]] AGENTGPU_LANE uint32_t index_of(const T& item) const {
    const auto bytes = reinterpret_cast<const char*>(&item) - reinterpret_cast<const char*>(&(*this)[0]);
    return static_cast<uint32_t>(bytes) / (kIsShared ? kSharedStride<T> : sizeof(T));
  }
};

// In an array that may be shared.
template <typename T>
AGENTGPU_LANE const T* item_after(const T* item) {
#ifdef __CUDA_ARCH__
  // `__isShared` makes nvcc 13.0 fail here.
  const uintptr_t offset = reinterpret_cast<uintptr_t>(item) - reinterpret_cast<uintptr_t>(shared_arrays);
  if (offset < shared_array_room(__CUDA_ARCH__ / 10))
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(item) + kSharedStride<T>);
#endif
  return item + 1;
}

}  // namespace agentgpu::device
