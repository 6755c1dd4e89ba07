// The requests that only agentgpuctl makes. Failures throw agentgpu::Error.
#pragma once

#include <cstdint>
#include <string>

#include "shm/mapping.hpp"
#include "shm/status.hpp"

namespace agentgpu::client {

// A copy with only the clients, programs and queues of the caller's namespace.
shm::Mapped<const shm::StatusPage> own_status_page(const std::string& socket);

// A copy for which the engine was paused, so that the counts of all shards are of one moment.
shm::Mapped<const shm::StatusPage> recounted_status_page(const std::string& socket);

// The text of a loaded program. Version 0 is the current one.
std::string source_of(const std::string& socket, const std::string& program, uint32_t version = 0);

// Returns the version that was current.
uint32_t unload(const std::string& socket, const std::string& program);

void set_draining(const std::string& socket, bool is_draining);

}  // namespace agentgpu::client
