// `agentgpuctl journal verify`, `journal salvage` and `backup`: the commands that read a whole state folder.
#include <fmt/core.h>

#include <stdexcept>
#include <vector>

#include "core/durable/state_tools.hpp"
#include "ctl/admin/contents.hpp"
#include "ctl/commands.hpp"
#include "ctl/folder/snapshot.hpp"
#include "ctl/folder/target.hpp"
#include "ctl/folder/user.hpp"
#include "ctl/harness/process.hpp"
#include "ctl/monitor/status_page.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "journal/copy.hpp"
#include "store/layout.hpp"
#include "store/old_payloads.hpp"
#include "store/salvage.hpp"
#include "store/schema.hpp"
#include "store/store.hpp"
#include "store/verify.hpp"

namespace agentgpu::ctl {
namespace {

using journal::Use;

constexpr int kReadingsMax = 5;

constexpr std::string_view kSessionsWarning =
    "a session may be at an earlier step than a client has seen, be missing, or be back after it was closed, "
    "and its call may be made again";
constexpr std::string_view kPayloadsWarning =
    "a payload may be missing or be an earlier one, so a run may fail or do its work again, and a forgotten "
    "key may be back";

// Adds advice to the cause, for damage of either half.
template <typename Work>
auto advising(const std::function<std::string(std::string_view cause)>& advise, Work work) {
  try {
    return work();
  } catch (const journal::Damage& damage) {
    throw std::runtime_error(advise(damage.what()));
  } catch (const store::Damage& damage) {
    throw std::runtime_error(advise(damage.what()));
  }
}

int report(const Options& options, const std::string& folder, std::string_view verdict,
           const Contents& found) {
  if (options.json) {
    contents_json(folder, found).print();
  } else {
    print_contents(fmt::format("{} {}", folder, verdict), found);
  }
  return kDone;
}

// Nothing if the daemon went away.
std::optional<Contents> verify_snapshot(const std::string& socket) try {
  const harness::HeldSignals signals;  // Or Ctrl-C would leave the copy behind.
  const harness::TemporaryFolder scratch;
  const auto copy = journal::open_folder(scratch.file("snapshot"), Use::kOwnNew);
  take_snapshot(socket, *copy);
  return verify_files(copy->path());
} catch (const Error& error) {
  if (exit_code_of(error) != kNoDaemon) throw;
  return std::nullopt;
}

// Nothing if a daemon started meanwhile. A lock would turn that daemon away.
std::optional<Contents> verify_at_rest(const Folder& folder) {
  (void)folder.journal();
  const Stamp before = stamp_of(store::path_in(folder.path()));
  const auto was_at_rest = [&] { return stamp_of(store::path_in(folder.path())) == before; };
  try {
    Contents found = verify_files(folder.path());
    if (was_at_rest()) return found;
  } catch (const std::runtime_error&) {
    if (was_at_rest()) throw;
  }
  return std::nullopt;
}

struct Losses {
  std::vector<std::string> damage;
  uint64_t dropped_records = 0;
  uint32_t stopped_sessions = 0;
  bool of_sessions = false;
  bool of_payloads = false;

  [[nodiscard]] std::string warning() const {
    return fmt::format("{}{}{}", of_sessions ? kSessionsWarning : "", of_sessions && of_payloads ? "; " : "",
                       of_payloads ? kPayloadsWarning : "");
  }
};

// Returns what was wrong with them, if anything.
std::optional<std::string> salvage_old_payloads(const std::string& folder,
                                                const std::string& new_folder) try {
  if (!store::has_old_payloads(folder) || store::copy_old_payloads(folder, new_folder)) return std::nullopt;
  return store::old_path_in(folder) + ": some payloads can't be read";
} catch (const store::Damage& damage) {
  return damage.what();
}

Losses salvage_files(const std::string& folder, journal::Disk& to) {
  const store::Salvage payloads = store::salvage(folder, to.path());
  store::Store store(to.path(), {});
  const core::Findings sessions =
      core::salvage(*journal::open_folder(store::journal_folder(folder), Use::kRead), to, &store.pairing());
  store.writing();  // So that it notes how far the journal has come.
  store.commit();

  Losses lost{sessions.damage, sessions.dropped_records, sessions.stopped_sessions};
  if (sessions.bytes == 0) lost.damage.push_back(fmt::format("in {}, the journal is missing", folder));
  lost.of_sessions = !lost.damage.empty() || lost.dropped_records > 0 || lost.stopped_sessions > 0;
  lost.damage.insert(lost.damage.end(), payloads.damage.begin(), payloads.damage.end());
  lost.of_payloads = !payloads.damage.empty();
  try {
    if (payloads.identity && sessions.bytes > 0) store::check_pair(folder, sessions.mark, *payloads.identity);
  } catch (const store::Damage& mismatch) {
    lost.damage.emplace_back(mismatch.what());
    lost.of_sessions = lost.of_payloads = true;
  }
  if (const auto damage = salvage_old_payloads(folder, to.path())) {
    lost.damage.push_back(*damage);
    lost.of_payloads = true;
  }
  return lost;
}

void print_salvage(const Options& options, const std::string& folder, const std::string& new_folder,
                   const Contents& found, const Losses& lost) {
  if (options.json) {
    Json damage = Json::array();
    for (const std::string& place : lost.damage) damage.push(place);
    Json object = contents_json(new_folder, found);
    object.set("passed_over", damage).set("dropped_records", lost.dropped_records);
    object.set("stopped_sessions", lost.stopped_sessions);
    if (!lost.warning().empty()) object.set("warning", lost.warning());
    return object.print();
  }
  print_contents(fmt::format("salvaged {} into {}", folder, new_folder), found);
  for (const std::string& place : lost.damage) print_row("passed over", place);
  if (lost.dropped_records > 0) {
    print_row("dropped",
              fmt::format("{} records whose program or namespace was lost", grouped(lost.dropped_records)));
  }
  if (lost.stopped_sessions > 0) {
    print_row("stopped",
              fmt::format("{} sessions, each before its first lost step", grouped(lost.stopped_sessions)));
  }
  if (!lost.warning().empty()) print_row("WARNING", lost.warning());
  print_row("next", fmt::format("open {} with `agentgpud --state-dir` or a Python Runtime; clients must "
                                "connect anew and resume their sessions",
                                new_folder));
}

// Root goes on as the owner of the --folder, who may not create the copy's folder but must be able to use it.
void prepare_for_owner(const Options& options, const std::string& new_folder) {
  if (options.folder && !options.user) make_folder_for(Folder(*options.folder).owner(), new_folder);
}

}  // namespace

int run_verify(const Options& options, const std::string& path) {
  const Target target(options);
  Folder folder(path);
  const auto advise = [&path](std::string_view cause) {
    return fmt::format(
        "{}. This folder is damaged. Restore a backup, or keep what is intact with `agentgpuctl journal "
        "salvage {} NEW_DIR`",
        cause, path);
  };
  for (int readings = 0; readings < kReadingsMax; ++readings) {
    const std::optional<std::string> socket = folder.find_daemon();
    const auto found =
        advising(advise, [&] { return socket ? verify_snapshot(*socket) : verify_at_rest(folder); });
    if (found) return report(options, path, socket ? "is intact, as its daemon had it" : "is intact", *found);
  }
  throw Error(AGENTGPU_ERROR_NO_DAEMON,
              fmt::format("a daemon has {}, but can't be reached from there or does not answer", path));
}

int run_salvage(const Options& options, const std::string& path, const std::string& new_folder) {
  Folder folder(path);
  prepare_for_owner(options, new_folder);
  const Target target(options);
  const auto in_use = [&path] {
    return std::runtime_error(fmt::format("a daemon is using {}; stop it first, or take a backup", path));
  };
  if (folder.find_daemon()) throw in_use();
  const auto copy = journal::begin_copy(new_folder);
  const Stamp before = stamp_of(store::path_in(path));
  const Losses lost = salvage_files(path, *copy);
  if (stamp_of(store::path_in(path)) != before) throw in_use();
  const Contents found = verify_files(new_folder);
  journal::finish_copy(*copy);
  print_salvage(options, path, new_folder, found, lost);
  return kDone;
}

int run_backup(const Options& options, const std::string& new_folder) {
  if (options.folder) refuse_own_store(Folder(*options.folder).path(), "a backup");
  prepare_for_owner(options, new_folder);
  Target target(options);
  if (!options.folder && is_in_cluster(target.options().socket)) {
    throw std::runtime_error(
        "this daemon's state is in its cluster's database. Back that up, or copy the state into a folder "
        "with "
        "`agentgpuctl cluster export URL DIR`");
  }
  const auto copy = journal::begin_copy(new_folder);
  const auto advise = [&new_folder](std::string_view cause) {
    return fmt::format(
        "the backup in {} is of no use: {}. Check the daemon's state folder with `agentgpuctl journal "
        "verify`",
        new_folder, cause);
  };
  const Contents found = advising(advise, [&] {
    target.run(Retry::kIfDaemonLeaves, [&copy](const Options& daemon) {
      take_snapshot(daemon.socket, *copy);
      return kDone;
    });
    return verify_files(new_folder);
  });
  journal::finish_copy(*copy);
  return report(options, new_folder, "holds a verified backup", found);
}

}  // namespace agentgpu::ctl
