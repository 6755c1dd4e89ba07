// Owners of what a command must not leave behind.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>

namespace agentgpu::ctl::harness {

// While it lives, a signal to stop is held back. `sleep` throws on seeing one, the destructors clean
// up, and the signal then ends the process as it would have.
class HeldSignals {
 public:
  HeldSignals();
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals() { release(); }

  // Returns early if a child ends.
  void sleep(std::chrono::milliseconds duration) const;
  void release() const;

 private:
  sigset_t held_{};
  sigset_t before_{};
};

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] std::string file(const char* name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

// A forked process. It is killed if it outlives this object or this process.
class Child {
 public:
  // `body` gives the exit code, and must not throw.
  explicit Child(const std::function<int()>& body);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  void terminate() const;
  // Over all its threads.
  [[nodiscard]] int64_t cpu_ns() const;
  bool has_ended();
  // These two are for a child that has ended.
  [[nodiscard]] bool succeeded() const { return wait_status_ == 0; }
  [[nodiscard]] std::string ending() const;

 private:
  pid_t pid_ = 0;
  std::optional<int> wait_status_;
};

}  // namespace agentgpu::ctl::harness
