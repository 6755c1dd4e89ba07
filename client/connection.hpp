// The client's end of the socket. Failures throw agentgpu::Error.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shm/descriptor.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::client {

class Connection {
 public:
  struct Reply {
    std::string body;
    std::vector<shm::Descriptor> descriptors;
  };

  explicit Connection(std::string_view chosen_socket);

  Reply ask(shm::MessageKind request, shm::MessageKind expected, std::string_view body = {});

  // Reads the bells that have come. Returns false if the daemon has hung up.
  bool drain();

  [[nodiscard]] int fd() const { return socket_.get(); }

 private:
  void receive(void* data, size_t bytes, std::vector<shm::Descriptor>& descriptors);

  std::string path_;
  shm::Descriptor socket_;
};

}  // namespace agentgpu::client
