// The real scheduler with one program and some clients, all driven from one thread: in this process on a
// virtual clock, or in a private daemon on the real one.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "agentgpu/agentgpu.hpp"
#include "shm/policy.hpp"

namespace agentgpu::ctl::harness {

// A live client takes a descriptor, of which the usual limit is 1,024.
inline constexpr uint32_t kClientsMax = 256;

// A scheduler that is silent for this long, beyond its deadline, has lost an input.
inline constexpr int64_t kSilenceNsMax = 30'000'000'000;

struct Setup {
  std::string file;  // Names the program in an error.
  std::string program;
  uint32_t sessions = 1;
  uint32_t clients = 1;
  shm::Policy policy = shm::kDefaultPolicy;
};

class Harness {
 public:
  virtual ~Harness() = default;

  [[nodiscard]] virtual bool is_virtual() const = 0;
  [[nodiscard]] virtual std::string engine() const = 0;
  [[nodiscard]] virtual std::string engine_reason() const = 0;
  virtual Name name(const std::string& text) = 0;

  // As `Client`'s. Neither waits.
  virtual size_t submit(uint32_t client, std::span<const Input> inputs) = 0;
  virtual std::span<Decision> poll(uint32_t client, std::span<Decision> buffer) = 0;

  [[nodiscard]] virtual int64_t now_ns() const = 0;
  // Returns by `until_ns`, and as soon as there may be a decision to read. It may also return for nothing.
  virtual void wait(int64_t until_ns) = 0;

  // It holds every event whose decision has been read.
  virtual shm::Ledger::Entries ledger() = 0;
  // Of the process that the scheduler is in, over all its threads.
  [[nodiscard]] virtual int64_t cpu_ns() const = 0;
  // Throws if the scheduler doesn't end cleanly.
  virtual void stop() = 0;
};

// The clock starts at 0 and moves only in `wait`. The scheduler runs in `poll`, so it sees all that was
// submitted at an instant before it acts on what is due then.
std::unique_ptr<Harness> make_virtual(const Setup& setup);

// Submits inputs that don't wait for a cohort, and reads their decisions into `answers`, in the order that
// they come. It spins, so as to add no wake-up to a timing. Notices are dropped.
void exchange(Harness& harness, uint32_t client, std::span<const Input> inputs, std::span<Decision> answers);

}  // namespace agentgpu::ctl::harness
