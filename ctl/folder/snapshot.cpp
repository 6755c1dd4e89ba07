#include "ctl/folder/snapshot.hpp"

#include <cstring>
#include <thread>

#include "agentgpu/agentgpu.hpp"
#include "client/admin.hpp"
#include "client/connection.hpp"
#include "ctl/folder/folder.hpp"
#include "ctl/monitor/status_page.hpp"
#include "journal/copy.hpp"
#include "shm/atomics.hpp"
#include "store/old_payloads.hpp"
#include "store/schema.hpp"
#include "store/sqlite.hpp"

namespace agentgpu::ctl {
namespace {

using Reply = client::Connection::Reply;

// Empty if it has none, or if the caller may not know. The daemon then refuses a backup, with the cause.
std::string state_folder_of(const std::string& chosen_socket) try {
  const std::string socket = shm::socket_path(chosen_socket);
  try {
    return text_of(map_status_page(socket)->state_dir);
  } catch (const Error&) {
    client::own_status_page(socket);  // A socket unit starts the daemon for its first client.
    return text_of(map_status_page(socket)->state_dir);
  }
} catch (const StatusForbidden&) {
  return "";
}

// The store, and then the journal's files. The descriptors are the reply's.
std::vector<journal::Source> sources_of(const Reply& reply) {
  if (reply.descriptors.size() < 2 || reply.body.size() != reply.descriptors.size() * sizeof(shm::BackupFile))
    throw std::runtime_error("cannot receive the state folder's files: too many open files");
  std::vector<journal::Source> sources;
  for (const shm::Descriptor& descriptor : reply.descriptors) {
    shm::BackupFile file{};
    std::memcpy(&file, &reply.body[sources.size() * sizeof file], sizeof file);
    sources.push_back({text_of(file.name), descriptor.get(), file.bytes});
  }
  if (sources.front().name != store::kFileName) throw std::runtime_error("the daemon sent no payload store");
  return sources;
}

// Returns the reply, whose journal files need no connection to stay as they are.
Reply copy_store(const std::string& socket, journal::Disk& to) {
  client::Connection connection(socket);
  Reply reply = connection.ask(shm::MessageKind::kBackup, shm::MessageKind::kFiles);
  const auto require_held = [&connection] {
    if (connection.has_hung_up())
      throw Error(AGENTGPU_ERROR_NO_DAEMON, "the daemon hung up before its payload store was copied");
  };
  try {
    journal::copy_plain_file(sources_of(reply).front(), to);
  } catch (const journal::DiskError&) {
    require_held();  // The file may have shrunk since.
    throw;
  }
  require_held();
  return reply;
}

// A daemon allows one backup at a time.
Reply copy_store_in_turn(const std::string& socket, journal::Disk& to) {
  for (const int64_t until_ns = shm::monotonic_ns() + client::kReplyTimeoutNs;;) {
    try {
      return copy_store(socket, to);
    } catch (const Error& error) {
      if (error.code() != AGENTGPU_ERROR_FULL || shm::monotonic_ns() > until_ns) throw;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

}  // namespace

void take_snapshot(const std::string& socket, journal::Disk& to) {
  const std::string from = state_folder_of(socket);
  for (;;) {
    // A program may be moving the old payloads into the store. If their file stays as it is until the store
    // has been copied, each is in one of the two.
    std::filesystem::remove(store::old_path_in(to.path()));
    const Stamp before = stamp_of(store::old_path_in(from));
    const bool has_old = !from.empty() && store::has_old_payloads(from);
    const bool are_old_whole = !has_old || store::copy_old_payloads(from, to.path());
    const Reply reply = copy_store_in_turn(socket, to);
    if (has_old && stamp_of(store::old_path_in(from)) != before) continue;
    if (!are_old_whole) throw store::Damage(store::old_path_in(from) + ": some payloads can't be read");
    const std::vector<journal::Source> sources = sources_of(reply);
    return journal::copy_files(std::span(sources).subspan(1), to);
  }
}

}  // namespace agentgpu::ctl
