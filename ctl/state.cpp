// `agentgpuctl journal verify`, `journal salvage` and `backup`: the commands that read a state folder.
#include <fmt/core.h>

#include <cstring>
#include <stdexcept>
#include <vector>

#include "client/connection.hpp"
#include "core/inspection.hpp"
#include "ctl/commands.hpp"
#include "ctl/json.hpp"
#include "ctl/status_page.hpp"
#include "ctl/text.hpp"
#include "journal/copy.hpp"

namespace agentgpu::ctl {
namespace {

using journal::Use;

constexpr std::string_view kSalvageWarning =
    "a session may be at an earlier step than a client has seen, be missing, or be back after it was closed, "
    "and its call may be made again";

Json json_of(const std::string& folder, const core::Findings& found) {
  Json object = Json::object();
  object.set("folder", folder).set("bytes", found.bytes).set("blocks", found.blocks);
  object.set("namespaces", found.namespaces).set("program_versions", found.programs);
  object.set("sessions", found.sessions).set("clients", found.clients);
  if (const auto& tail = found.torn_tail) {
    object.set("torn_tail",
               Json::object().set("file", tail->path).set("offset", tail->offset).set("bytes", tail->bytes));
  }
  return object;
}

void print_text(std::string_view heading, const core::Findings& found) {
  fmt::print("{}\n", printable(heading));
  print_row("journal", fmt::format("{} bytes in {} blocks", grouped(found.bytes), grouped(found.blocks)));
  print_row("namespaces", grouped(found.namespaces));
  print_row("program versions", grouped(found.programs));
  print_row("sessions", grouped(found.sessions));
  print_row("clients", grouped(found.clients));
  if (const auto& tail = found.torn_tail) {
    print_row("torn tail",
              fmt::format("{}, offset {}: {} bytes of a write that did not finish, which are left out",
                          tail->path, tail->offset, grouped(tail->bytes)));
  }
}

int report(const Options& options, const std::string& folder, std::string_view verdict,
           const core::Findings& found) {
  if (options.json) {
    json_of(folder, found).print();
  } else {
    print_text(fmt::format("{} {}", folder, verdict), found);
  }
  return kDone;
}

// The descriptors are the reply's.
std::vector<journal::Source> sources_of(const client::Connection::Reply& reply) {
  if (reply.descriptors.empty() || reply.body.size() != reply.descriptors.size() * sizeof(shm::BackupFile)) {
    throw std::runtime_error("cannot receive the journal's files: too many open files");
  }
  std::vector<journal::Source> sources;
  for (const shm::Descriptor& descriptor : reply.descriptors) {
    shm::BackupFile file{};
    std::memcpy(&file, &reply.body[sources.size() * sizeof file], sizeof file);
    sources.push_back({text_of(file.name), descriptor.get(), file.bytes});
  }
  return sources;
}

}  // namespace

int run_verify(const Options& options, const std::string& folder) try {
  return report(options, folder, "is intact", core::verify(*journal::open_folder(folder, Use::kRead)));
} catch (const journal::Damage& damage) {
  throw std::runtime_error(
      fmt::format("{}. No daemon will start on this folder. Restore a backup, or keep what is intact with "
                  "`agentgpuctl journal salvage {} NEW_DIR`",
                  damage.what(), folder));
}

int run_salvage(const Options& options, const std::string& folder, const std::string& new_folder) {
  const auto from = journal::open_folder(folder, Use::kRead);
  const core::Findings found = core::salvage(*from, *journal::open_folder(new_folder, Use::kOwnNew));
  const bool has_lost = !found.damage.empty() || found.dropped_records > 0;
  if (options.json) {
    Json damage = Json::array();
    for (const std::string& place : found.damage) damage.push(place);
    Json object = json_of(new_folder, found);
    object.set("passed_over", damage).set("dropped_records", found.dropped_records);
    if (has_lost) object.set("warning", kSalvageWarning);
    object.print();
    return kDone;
  }
  print_text(fmt::format("salvaged {} into {}", folder, new_folder), found);
  for (const std::string& place : found.damage) print_row("passed over", place);
  if (found.dropped_records > 0) {
    print_row("dropped",
              fmt::format("{} records whose program or namespace was lost", grouped(found.dropped_records)));
  }
  if (has_lost) print_row("WARNING", kSalvageWarning);
  print_row(
      "next",
      fmt::format("start `agentgpud --state-dir {}`; clients must connect anew and resume their sessions",
                  new_folder));
  return kDone;
}

int run_backup(const Options& options, const std::string& folder) try {
  const auto copy = journal::open_folder(folder, Use::kOwnNew);
  const client::Connection::Reply files =
      client::Connection(options.socket).ask(shm::MessageKind::kBackup, shm::MessageKind::kFiles);
  journal::copy_files(sources_of(files), *copy);
  return report(options, folder, "holds a verified backup", core::verify(*copy));
} catch (const journal::Damage& damage) {
  throw std::runtime_error(fmt::format(
      "the backup in {} is of no use: {}. Check the daemon's state folder with `agentgpuctl journal verify`",
      folder, damage.what()));
}

}  // namespace agentgpu::ctl
