// Makes the status page's file, and writes its words and texts.
#pragma once

#include <array>
#include <bit>
#include <string>
#include <string_view>

#include "shm/atomics.hpp"
#include "shm/descriptor.hpp"

namespace agentgpu::daemon {

// It has another name until it is published, so that no reader sees it half written.
shm::Descriptor draft_status_file(const std::string& path);
void publish_status_file(const std::string& path);

// Relaxed: these numbers guard no other memory.
template <typename T>
void show(T& word, std::type_identity_t<T> value) {
  shm::store(word, value, std::memory_order_relaxed);
}

template <size_t N>
void write_text(std::array<char, N>& to, std::string_view text) {
  text.copy(to.data(), N - 1);
}

template <size_t N>
void show_label(std::array<uint64_t, N>& label, std::string_view text) {
  std::array<char, 8 * N> bytes{};
  write_text(bytes, text);
  const auto words = std::bit_cast<std::array<uint64_t, N>>(bytes);
  for (size_t i = 0; i < N; ++i) show(label[i], words[i]);
}

}  // namespace agentgpu::daemon
