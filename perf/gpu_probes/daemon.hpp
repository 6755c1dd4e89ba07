// The agentgpud beside this program, on the CUDA engine, with one client.
#pragma once

#include <optional>
#include <string>

#include "agentgpu/agentgpu.hpp"
#include "ctl/harness/process.hpp"
#include "shm/mapping.hpp"
#include "shm/status.hpp"

namespace agentgpu::probes {

enum class Parking { kWhenQuiet, kNever };

class Daemon {
 public:
  // Returns once the engine has answered. The socket goes in `folder`.
  Daemon(const ctl::harness::TemporaryFolder& folder, Parking parking);

  // Sends an input through the engine and spins for its decision.
  void round_trip();
  void await_parked() const;
  [[nodiscard]] bool is_parked() const;
  [[nodiscard]] uint64_t launches() const;

  // Each returns once the process is gone.
  void stop();
  void kill() { process_.reset(); }

 private:
  bool try_to_connect();
  [[noreturn]] void fail(const std::string& what) const;

  std::string socket_;
  std::string log_;
  std::optional<ctl::harness::Child> process_;
  std::optional<Client> client_;
  shm::Mapped<shm::StatusPage> status_;
};

}  // namespace agentgpu::probes
