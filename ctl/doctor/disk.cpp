// Whether the journal has a lasting place, and room to grow.
#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "ctl/doctor/checks.hpp"
#include "ctl/output/units.hpp"
#include "journal/format.hpp"

namespace agentgpu::ctl::doctor {
namespace {

using enum Grade;

// A compaction writes the live state again, which is at most the journal, before it frees anything.
constexpr uint64_t kCompactionBytesMin = 1 << 20;
// A journal that is all live state grows to five times its size, plus the slack.
constexpr uint64_t kJournalGrowth = 4;
constexpr uint64_t kSpareBytes = 64 << 20;

uint64_t journal_bytes_in(const std::string& folder) {
  uint64_t bytes = 0;
  std::error_code error;  // A file may be compacted away meanwhile.
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const uintmax_t size = entry.file_size(error);
    if (!error && journal::generation_of(entry.path().filename().native())) bytes += size;
  }
  return bytes;
}

// `name` is for the reader, and `path` leads there from this process.
Finding check_filesystem(const std::string& name, const std::string& path) {
  struct statfs disk {};
  if (::statfs(path.c_str(), &disk) < 0) {
    const std::string cause = std::generic_category().message(errno);
    return {"disk", kWarning, fmt::format("cannot look at {}: {}", name, cause),
            "run this as the daemon's user"};
  }
  const uint64_t free = disk.f_bavail * disk.f_bsize;
  const uint64_t used = journal_bytes_in(path);
  const uint64_t wanted = kJournalGrowth * used + kSpareBytes;
  const std::string text =
      fmt::format("{} has {} free, and a journal of {}", name, brief_bytes(free), brief_bytes(used));
  const std::string advice =
      fmt::format("keep {} free there; a full disk stops the daemon", brief_bytes(wanted));
  if (free < std::max(used, kCompactionBytesMin)) return {"disk", kProblem, text, advice};
  if (free < wanted) return {"disk", kWarning, text, advice};
  if (disk.f_type == TMPFS_MAGIC) {
    return {"disk", kWarning, name + " is in memory, so its sessions end with the machine",
            "put state_dir on a disk"};
  }
  return {"disk", kOk, text};
}

Finding given_folder(const std::string& name) {
  std::error_code error;
  std::filesystem::path path = std::filesystem::absolute(name);
  // A daemon would create what is missing.
  while (!std::filesystem::exists(path, error) && !error) path = path.parent_path();
  if (!error && !std::filesystem::is_directory(path))
    return {"disk", kProblem, path.native() + " is not a folder", "choose another state folder"};
  if (!error && ::access(path.c_str(), W_OK) < 0) {
    return {"disk", kWarning, "this user may not write in " + path.native(),
            "run this as the daemon's user, who must be able to"};
  }
  return check_filesystem(name, path);
}

Finding daemons_folder(const DaemonFacts& facts, const std::string& name) {
  const std::string path = facts.seen_from_here(name);
  std::error_code error;
  if (facts.pid && !std::filesystem::exists(path, error) && !error) {
    return {"disk", kProblem, name + " has been removed or renamed, so a restart would not find the sessions",
            "put it back, or run `agentgpuctl backup` now and restart the daemon on that copy"};
  }
  return check_filesystem(name, path);
}

}  // namespace

Findings check_disk(const DaemonFacts& facts, const DoctorOptions& options) {
  if (!options.state_dir.empty()) return {given_folder(options.state_dir)};
  if (!facts.status)
    return {{"disk", kNote, "not checked, since no state folder is known", "name one with --state-dir"}};
  if (facts.status->cluster) return {};
  if (!facts.status->journal) {
    return {{"disk", kNote, "the daemon has no state folder, so its sessions end with it",
             "set state_dir if they should outlast it"}};
  }
  return {daemons_folder(facts, facts.status->journal->state_dir)};
}

}  // namespace agentgpu::ctl::doctor
