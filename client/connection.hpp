// The client's end of the socket. Failures throw agentgpu::Error.
#pragma once

#include <cstdint>
#include <ctime>
#include <string>
#include <string_view>
#include <vector>

#include "client/fork.hpp"
#include "shm/descriptor.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::client {

// A daemon that is this slow to answer counts as absent.
inline constexpr int64_t kReplyTimeoutNs = 10'000'000'000;
inline constexpr int64_t kNeverNs = INT64_MAX;

inline timespec timespec_of(int64_t ns) { return {ns / 1'000'000'000, ns % 1'000'000'000}; }

// Returns whether `fd` is readable, as soon as it is or at `until_ns`. With -1 it only sleeps.
bool await_readable(int fd, int64_t until_ns);

// For connecting again, when the process may be in another folder.
std::string lasting_path(const std::string& socket);

class Connection {
 public:
  struct Reply {
    std::string body;
    std::vector<shm::Descriptor> descriptors;
  };
  // What to do when the socket would block.
  enum class Mode { kBlocking, kNonBlocking };

  explicit Connection(std::string_view chosen_socket, Mode mode = Mode::kBlocking);

  Reply ask(shm::MessageKind request, shm::MessageKind expected, std::string_view body = {});

  // The two halves of `ask`.
  void send(shm::MessageKind request, std::string_view body = {});
  Reply receive(shm::MessageKind expected);

  // Reads the bells that have come. Returns false if the daemon has hung up.
  bool drain();
  // Leaves the bells, which an event loop may be about to sleep for.
  [[nodiscard]] bool has_hung_up() const;

  [[nodiscard]] int fd() const { return socket_.fd(); }

 private:
  void receive(void* data, size_t bytes, std::vector<shm::Descriptor>& descriptors);

  std::string path_;
  Uninherited socket_;
};

}  // namespace agentgpu::client
