// The C++ face of agentgpu_store.h. It owns the handle and throws on errors.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "agentgpu/agentgpu.hpp"
#include "agentgpu/agentgpu_store.h"

namespace agentgpu {

using Answer = agentgpu_answer;
using StoreRequest = agentgpu_request;

// It points at the texts, so they must live until it is submitted.
inline StoreRequest store_request(uint8_t kind, std::string_view key, std::string_view name = {},
                                  std::string_view data = {}, int64_t number = 0) {
  return {key.data(), name.data(), data.data(), key.size(), name.size(), data.size(), number, kind, 0};
}

inline std::string_view name_of(const Answer& answer) { return {answer.name, answer.name_bytes}; }
inline std::string_view data_of(const Answer& answer) {
  return {static_cast<const char*>(answer.data), answer.data_bytes};
}

class Store {
 public:
  explicit Store(const std::string& socket = {}, const agentgpu_client* client = nullptr) {
    agentgpu_store* store = nullptr;
    detail::checked(agentgpu_store_connect(socket.c_str(), client, &store));
    store_.reset(store);
  }

  void submit(std::span<const StoreRequest> requests) {
    detail::checked(agentgpu_store_submit(get(), requests.data(), requests.size()));
  }

  // None if the batch is not done in time. The answers are valid until the next submit.
  std::optional<std::span<const Answer>> wait(std::chrono::milliseconds timeout) {
    agentgpu_answers found{};
    if (detail::checked(agentgpu_store_wait(get(), static_cast<int>(timeout.count()), &found)) == 0)
      return {};
    return std::span(found.answers, found.count);
  }

  // Both, with no limit on time.
  std::span<const Answer> carry_out(std::span<const StoreRequest> requests) {
    submit(requests);
    return wait(std::chrono::milliseconds(-1)).value_or(std::span<const Answer>());
  }

  [[nodiscard]] int fd() const { return agentgpu_store_fd(get()); }
  [[nodiscard]] agentgpu_store* get() const { return store_.get(); }

 private:
  struct Disconnect {
    void operator()(agentgpu_store* store) const { agentgpu_store_disconnect(store); }
  };
  std::unique_ptr<agentgpu_store, Disconnect> store_;
};

}  // namespace agentgpu
