// Private daemons, and clients of the `counter` program.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "agentgpu/agentgpu.hpp"
#include "shm/mapping.hpp"
#include "shm/status.hpp"

namespace agentgpu::test {

// For what should happen at once. No test measures speed by it.
inline constexpr std::chrono::seconds kPatience{60};

bool eventually(const std::function<bool()>& condition);

// A socket's path in a folder of its own.
class Place {
 public:
  Place();
  Place(const Place&) = delete;
  Place& operator=(const Place&) = delete;
  ~Place();

  [[nodiscard]] std::string socket() const { return folder_ + "/socket"; }
  [[nodiscard]] std::string log() const { return folder_ + "/log"; }
  [[nodiscard]] bool answers() const;
  [[nodiscard]] shm::Mapped<const shm::StatusPage> status() const;
  [[nodiscard]] uint32_t clients() const;

 private:
  std::string folder_;
};

// The real agentgpud.
class Daemon {
 public:
  enum class Start { kAndWait, kWithoutIoUring, kOnly };

  explicit Daemon(const Place& place, std::vector<std::string> flags = {"--engine", "cpu"},
                  Start start = Start::kAndWait);
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  // Checks that it stops cleanly, which is also when a sanitizer reports.
  ~Daemon();

  // Sends the signal, if not 0, and waits. Returns the exit code, or 128 plus the fatal signal.
  int end(int signal);

  [[nodiscard]] std::string log() const;
  [[nodiscard]] double cpu_seconds() const;
  [[nodiscard]] size_t descriptors() const;
  [[nodiscard]] size_t ring_mappings() const;

 private:
  const Place& place_;
  pid_t pid_;
};

// A client with one session of `counter`.
class Counter {
 public:
  Counter(const Place& place, const std::string& key, int64_t ring_ms = INT64_MAX);

  [[nodiscard]] Input add_one() const { return event(session, add_, one_); }
  // One round trip, checked.
  void step();
  Decision next();

  Client client;
  Session session;
  int64_t total = 0;

 private:
  Name add_;
  std::vector<Value> one_;
};

// Runs `body` in a forked child, which exits with what it returns.
pid_t spawn(const std::function<int()>& body);
int wait_for(pid_t child);

}  // namespace agentgpu::test
