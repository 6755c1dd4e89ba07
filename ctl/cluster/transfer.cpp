// `agentgpuctl cluster import` and `export`. Each makes a folder with the namespaces' new names, and verifies
// it. An import then sends that.
#include "cluster/transfer.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "cluster/database/membership.hpp"
#include "ctl/admin/contents.hpp"
#include "ctl/cluster/commands.hpp"
#include "ctl/cluster/namespaces.hpp"
#include "ctl/cluster/old_payloads.hpp"
#include "ctl/folder/target.hpp"
#include "ctl/folder/user.hpp"
#include "ctl/harness/process.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "journal/copy.hpp"
#include "journal/format.hpp"
#include "store/layout.hpp"
#include "store/old_payloads.hpp"
#include "store/schema.hpp"
#include "store/store.hpp"

namespace agentgpu::ctl {
namespace transfer {
namespace {

namespace fs = std::filesystem;
using journal::Use;

std::set<std::string> spaces_in(const core::Findings& journal, store::Store& store) {
  std::set<std::string> spaces(journal.namespaces.begin(), journal.namespaces.end());
  for (store::Rows rows = store.reading().query("SELECT name FROM spaces"); rows.next();)
    spaces.emplace(rows.bytes(0));
  return spaces;
}

// In two steps, since one may get the name that another has.
void rename_spaces(store::Store& store, const core::NewNames& names) {
  store.writing().run("UPDATE spaces SET name = ' ' || name");
  for (const auto& [from, to] : names) {
    store.writing().run("UPDATE spaces SET name = ? WHERE name = ' ' || ?", std::string_view(to),
                        std::string_view(from));
  }
}

// Leaves the store without a log, and gives it a journal.
void finish_folder(store::Store& store, journal::Disk& journal, const core::NewNames& names,
                   journal::Disk& folder) {
  store.empty_log();
  const journal::Pairing& pairing = store.pairing();
  core::copy_renamed(journal, folder, names, {pairing.folder, pairing.start, pairing.store_commits});
}

// A runtime has used one namespace.
void take_in(const std::string& folder, store::Store& store, const core::NewNames& names,
             const std::string& own) {
  const store::Id space = store.space(names.size() == 1 ? names.begin()->second : own);
  if (store.bytes_of(space) == 0) return take_in_old_payloads(folder, store, space);
  throw std::runtime_error(
      fmt::format("the upgrade of {} from an earlier release has not finished; open it once with "
                  "agentgpu.Runtime, and import it then",
                  folder));
}

core::NewNames prepare_import(const Folder& from, uid_t user, const std::string& own, journal::Disk& to) {
  const Contents found = verify_files(from.path());
  for (const char* const suffix : {"", "-wal"}) {
    const std::string file = store::path_in(from.path()) + suffix;
    if (!fs::exists(file)) continue;
    fs::copy_file(file, store::path_in(to.path()) + suffix);
    fs::permissions(store::path_in(to.path()) + suffix, fs::perms::owner_read | fs::perms::owner_write);
  }
  store::Store store(to.path(), found.journal.mark);
  core::NewNames names = names_in_cluster(spaces_in(found.journal, store), user, own);
  rename_spaces(store, names);
  if (found.old_payloads) take_in(from.path(), store, names, own);
  finish_folder(store, *journal::open_folder(from.journal(), Use::kRead), names, to);
  return names;
}

// A machine that has only started and stopped leaves nothing to lose.
bool has_state(cluster::Import& import) {
  if (import.is_unfinished()) return false;
  store::Database store(import.pages());
  if (store::has_tables(store) && store.integer("SELECT 1 FROM keys UNION ALL SELECT 1 FROM runs"))
    return true;
  const auto is_journal = [](const std::string& name) { return journal::generation_of(name).has_value(); };
  if (std::ranges::none_of(import.journal().list(), is_journal)) return false;
  const core::Findings found = core::verify(import.journal());
  return found.sessions > 0 || found.programs > 0;
}

std::unique_ptr<journal::Disk> lock_unused(const std::string& folder) try {
  return journal::open_folder(folder, Use::kOwn);
} catch (const journal::DiskError&) {
  throw;
} catch (const std::runtime_error&) {
  throw std::runtime_error(fmt::format("a daemon is using {}; stop it first, or import a backup", folder));
}

// What an interrupted export has left is of no use to anyone. A folder with any other file is left alone.
void clear_interrupted(const std::string& path) {
  const auto folder = journal::open_folder(path, Use::kOwn);
  const std::vector<std::string> names = folder->list();
  const auto is_marker = [](const std::string& name) { return name.starts_with(journal::kUnfinishedCopy); };
  const auto is_ours = [&](const std::string& name) {
    return is_marker(name) || name.starts_with(store::kFileName) || journal::generation_of(name);
  };
  if (std::ranges::none_of(names, is_marker) || !std::ranges::all_of(names, is_ours)) return;
  for (const std::string& name : names) {
    if (!is_marker(name)) folder->remove(name);
  }
}

core::NewNames fill_export(const cluster::Url& url, const std::string& own, journal::Disk& to) {
  const std::unique_ptr<journal::Disk> journal = cluster::download(url, to, [] {});
  const auto is_journal = [](const std::string& name) { return journal::generation_of(name).has_value(); };
  if (std::ranges::none_of(journal->list(), is_journal))
    throw std::runtime_error(fmt::format("{} has no state: no machine has led it yet", url.shown()));
  const core::Findings found = core::verify(*journal);
  store::Store store(to.path(), found.mark);
  core::NewNames names = names_in_folder(spaces_in(found, store), ::geteuid(), own);
  rename_spaces(store, names);
  finish_folder(store, *journal, names, to);
  return names;
}

// Or a runtime would find no runs there, and nothing would say why.
std::string unless_mapped(const core::NewNames& names, const std::string& own, std::string_view advice) {
  const auto is_own = [&own](const auto& name) { return name.second == own; };
  if (names.empty() || std::ranges::any_of(names, is_own)) return "";
  return fmt::format(". No namespace became {}; {}", own, advice);
}

struct Report {
  std::string heading;
  Contents contents;
  core::NewNames names;
  std::string warning;
};

int print(const Options& options, const std::string& folder, const cluster::Url& url, const Report& report) {
  if (options.json) {
    Json names = Json::object();
    for (const auto& [from, to] : report.names) names.set(from, to);
    Json object = contents_json(folder, report.contents);
    object.set("url", url.shown()).set("names", names).set("warning", report.warning).print();
    return kDone;
  }
  print_contents(report.heading, report.contents);
  for (const auto& [from, to] : report.names) {
    const std::string text = from == to ? from + " keeps its name" : fmt::format("{} is now {}", from, to);
    print_row("namespace", printable(text, Escape::kAllInvisible));
  }
  print_row("WARNING", report.warning);
  return kDone;
}

}  // namespace
}  // namespace transfer

int run_import(const Options& options, const TransferOptions& transfer) {
  const std::string own = shared_space(transfer.space);
  const cluster::Url url(transfer.url);
  const Folder folder(transfer.folder);
  refuse_own_store(folder.path(), "the cluster");
  const auto lock = transfer::lock_unused(folder.path());
  const std::string journal = folder.journal();
  const auto old_lock = journal != folder.path() ? transfer::lock_unused(journal) : nullptr;
  (void)cluster::Connection(url, {});  // A wrong URL shows before the long part.

  const harness::HeldSignals signals;  // Or Ctrl-C would leave the copy behind.
  const cluster::Pause pause = [&signals] { signals.sleep({}); };
  const harness::TemporaryFolder scratch;
  const auto copy = journal::open_folder(scratch.file("state"), journal::Use::kOwnNew);
  const uid_t user = options.user ? uid_of(*options.user) : folder.owner();
  const core::NewNames names = transfer::prepare_import(folder, user, own, *copy);
  const Contents found = verify_files(copy->path());
  pause();
  {
    cluster::Import import(url);
    if (transfer::has_state(import)) {
      throw std::runtime_error(fmt::format(
          "{} already has sessions, programs or payloads; name a new cluster with the URL's schema=",
          url.shown()));
    }
    import.replace_with(copy->path(), pause);
  }
  return transfer::print(
      options, folder.path(), url,
      {fmt::format("imported {} into {}", folder.path(), url.shown()), found, names,
       "the folder still has its runs; don't open it again, or their tools would run in both places" +
           transfer::unless_mapped(names, own,
                                   "name one of the others with a machine's --namespace or --share")});
}

int run_export(const Options& options, const TransferOptions& transfer) {
  const std::string own = shared_space(transfer.space);
  const cluster::Url url(transfer.url);
  cluster::Connection connection(url, {});
  cluster::require_cluster(connection);
  const bool is_running =
      std::ranges::any_of(cluster::list_machines(connection), &cluster::Machine::is_alive);
  if (options.user) {
    make_folder_for(uid_of(*options.user), transfer.folder);
    become_fully(uid_of(*options.user));
  }
  transfer::clear_interrupted(transfer.folder);
  const auto copy = journal::begin_copy(transfer.folder);
  const core::NewNames names = transfer::fill_export(url, own, *copy);
  const Contents found = verify_files(transfer.folder);
  journal::finish_copy(*copy);
  const char* const warning =
      is_running ? "the cluster is running, and goes on from this moment; opening the folder would repeat "
                   "what it has done since. To move the runs, stop all its machines and export again"
                 : "the cluster still has its runs; use it or the folder, or their tools would run in both";
  return transfer::print(
      options, transfer.folder, url,
      {fmt::format("exported {} into {}", url.shown(), transfer.folder), found, names,
       warning +
           transfer::unless_mapped(names, fmt::format("uid:{}", ::geteuid()),
                                   "export again with --namespace, or give the folder's daemon a --share")});
}

}  // namespace agentgpu::ctl
