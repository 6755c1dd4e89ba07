// The C client and its names, made safe for Python's threads and forks. A connection shares it with its
// decisions, which need the names after it has gone.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::python {

namespace nb = nanobind;

// How many forks lie between the first process and this one.
uint32_t fork_count();

// The GIL keeps the client to one thread. For the few calls that block, a flag takes its place.
class Link {
 public:
  explicit Link(const std::string& socket);

  // Throws after a disconnect. Others may run before it returns; from then on the client is the caller's
  // until Python code runs, as it may when a container is allocated.
  agentgpu_client* enter() {
    if (!client_ || is_lent_ || forks_ != fork_count()) [[unlikely]] {
      recover();
    }
    return client_->get();
  }

  // Gives the client up for good. Empty if that was done before.
  std::optional<Client> take();
  [[nodiscard]] bool is_open() const { return client_.has_value(); }

  // Throws if no loaded program uses the name. Others may run meanwhile.
  Name number_of(nb::handle text, const char* what);

  // After `enter`: makes `text_of` work for this name.
  void learn(Name name) {
    if (name >= texts_.size() || !texts_[name].is_valid()) [[unlikely]] {
      learn_new(name);
    }
  }
  // None for 0.
  [[nodiscard]] nb::object text_of(Name name) const { return texts_[name]; }
  [[nodiscard]] std::optional<Name> learned_number_of(nb::handle text) const;

 private:
  void recover();
  void await_return();
  void learn_new(Name name);
  template <typename Call>
  auto without_gil(Call call);

  std::optional<Client> client_;
  std::atomic<bool> is_lent_ = false;  // To a thread that has released the GIL.
  uint32_t lent_at_forks_ = 0;
  uint32_t forks_ = fork_count();
  nb::dict numbers_;
  std::vector<nb::object> texts_{nb::none()};  // By name. Null unless it has been learned.
};

}  // namespace agentgpu::python
