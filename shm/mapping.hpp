// Memory for the structures of this folder. All of it starts as zeros.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "shm/descriptor.hpp"

namespace agentgpu::shm {

enum class Access { kReadOnly, kReadWrite };

// A memfd that nobody can shrink or grow.
Descriptor create_memfd(const char* name, size_t bytes);

// From here on only the mappings that exist can write, and nobody can punch a hole under them.
void seal_writes(const Descriptor& memfd);

// Throws if the file is too short.
std::shared_ptr<void> map_file(const Descriptor& file, size_t bytes, Access access, size_t offset = 0);

// The smallest that a page can be.
inline constexpr size_t kPageBytes = 4096;

// For a call that wants the start of a mapping, of memory that lies less than kPageBytes into it.
inline std::span<char> from_page_start(void* memory, size_t bytes) {
  const size_t offset = reinterpret_cast<uintptr_t>(memory) % kPageBytes;
  return {static_cast<char*>(memory) - offset, offset + bytes};
}

// Memory of this process alone. It takes pages only when touched: huge ones, if it is large.
std::shared_ptr<void> map_private(size_t bytes);

// The address space that `map_private` takes for so many bytes.
size_t reserved_bytes(size_t bytes);

template <typename T>
class Mapped {
 public:
  Mapped() = default;
  Mapped(const Descriptor& file, Access access) : memory_(map_file(file, sizeof(T), access)) {}

  [[nodiscard]] T* get() const { return static_cast<T*>(memory_.get()); }
  T& operator*() const { return *get(); }
  T* operator->() const { return get(); }

 protected:
  explicit Mapped(std::shared_ptr<void> memory) : memory_(std::move(memory)) {}

 private:
  std::shared_ptr<void> memory_;
};

template <typename T>
class Private : public Mapped<T> {
 public:
  Private() : Mapped<T>(map_private(sizeof(T))) {}
};

// One for each shard, side by side. It converts to a span.
template <typename T>
class PerShard {
 public:
  PerShard() = default;
  explicit PerShard(size_t shards) : memory_(map_private(shards * sizeof(T))), size_(shards) {}
  PerShard(const Descriptor& file, size_t shards, size_t offset)
      : memory_(map_file(file, shards * sizeof(T), Access::kReadWrite, offset)), size_(shards) {}

  [[nodiscard]] T* begin() const { return static_cast<T*>(memory_.get()); }
  [[nodiscard]] T* end() const { return begin() + size(); }
  [[nodiscard]] size_t size() const { return empty() ? 0 : size_; }
  [[nodiscard]] bool empty() const { return memory_ == nullptr; }
  [[nodiscard]] size_t bytes() const { return size() * sizeof(T); }
  T& operator[](size_t shard) const { return begin()[shard]; }

 private:
  std::shared_ptr<void> memory_;
  size_t size_ = 0;
};

}  // namespace agentgpu::shm
