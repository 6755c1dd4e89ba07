// Reads a daemon's status page without its help.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <string>

#include "shm/mapping.hpp"
#include "shm/status.hpp"

namespace agentgpu::ctl {

// Only the daemon's user and root may read the page.
class StatusForbidden : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws `agentgpu::Error` if no daemon lives at the socket, or if its layout is another version's.
shm::Mapped<const shm::StatusPage> map_status_page(const std::string& socket);

// False also if that can't be told from the page. The daemon then refuses what a cluster can't do.
bool is_in_cluster(const std::string& chosen_socket);

// Nothing if the daemon has stopped in the middle of writing it.
std::optional<shm::Ledger::Entries> ledger_of(const shm::StatusPage& page);

template <size_t Bytes>
std::string text_of(const std::array<char, Bytes>& field) {
  return {field.begin(), std::ranges::find(field, '\0')};
}

}  // namespace agentgpu::ctl
