// A connection to the payload store, which never blocks once it is made. Failures throw agentgpu::Error.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "agentgpu/agentgpu.hpp"
#include "client/batch.hpp"
#include "client/connection.hpp"
#include "client/reconnector.hpp"
#include "client/waker.hpp"

namespace agentgpu::client {

class Store {
 public:
  // With a `client_id` of 0 it ends with its daemon.
  Store(const std::string& socket, uint64_t client_id, ReconnectTimeout timeout);

  [[nodiscard]] const shm::StoreInfo& info() const { return info_; }
  [[nodiscard]] bool is_in_cluster() const { return info_.folder_device == shm::StoreInfo::kCluster; }
  [[nodiscard]] int fd() const { return waker_.fd(); }

  void submit(std::span<const agentgpu_request> requests);
  // Returns whether the batch is done.
  bool wait(int64_t until_ns);
  std::span<const agentgpu_answer> answers() { return batch_.answers(); }

 private:
  void require_usable() const;
  void advance();
  bool reconnect();
  bool exchange();
  bool send_frame();
  void begin_frame();
  void lose_daemon(const std::string& cause);

  uint32_t forks_ = forks;
  std::string socket_;
  shm::StoreBody identity_;
  ReconnectTimeout timeout_;
  std::optional<Connection> connection_;
  shm::StoreInfo info_{};
  Waker waker_;

  // While the daemon is away. A connection is then one that waits for its reply to kStore.
  std::optional<int64_t> lost_ns_;
  std::string loss_;
  std::optional<Error> closure_;

  Batch batch_;
  std::string frame_;
  size_t sent_ = 0;
  std::string reply_;
};

}  // namespace agentgpu::client
