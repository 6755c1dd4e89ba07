#include "daemon/programs/reloader.hpp"

#include <fmt/core.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>

#include <csignal>

#include "daemon/log.hpp"
#include "daemon/service/supervision.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::daemon {
namespace {

shm::Descriptor catch_hang_ups() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGHUP);
  return shm::Descriptor(
      shm::checked(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "cannot catch SIGHUP"));
}

}  // namespace

Reloader::Reloader(std::string folder, std::vector<ProgramFile> files, EngineThread& engine_thread,
                   StatusWriter& status_writer)
    : folder_(std::move(folder)),
      files_(std::move(files)),
      engine_thread_(engine_thread),
      status_writer_(status_writer),
      signals_(catch_hang_ups()),
      has_work_(shm::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd")) {
  for (size_t space = 0; space < engine_thread_.spaces().size(); ++space)
    load_all(static_cast<core::Space>(space));
  engine_thread_.on_new_space([this](core::Space space) { load_all(space); });
}

void Reloader::serve_in(Server& server) {
  server.watch(signals_.get(), [this] { receive_signal(); });
  server.watch(has_work_.get(), [this] { advance(); });
  announce_ready();
}

void Reloader::fail(const std::string& cause) {
  failure_ = cause;
  status_writer_.show_reload(true);
  log(Level::kError, fmt::format("{}; the programs stay as they were", cause));
}

void Reloader::receive_signal() {
  signalfd_siginfo signal{};
  if (::read(signals_.get(), &signal, sizeof signal) <= 0) return;
  // The files may have changed since the reload under way read them.
  is_asked_again_ = is_reloading_;
  if (!is_reloading_) begin();
}

void Reloader::begin() {
  announce(fmt::format("RELOADING=1\nMONOTONIC_USEC={}", shm::monotonic_ns() / 1000), "Reloading programs");
  log(Level::kInfo,
      fmt::format("SIGHUP: {}; other settings need a restart",
                  folder_.empty() ? "there is no --programs-dir to read again" : "reading " + folder_));
  if (folder_.empty()) return announce_ready();
  is_reloading_ = true;
  loads_ = loads_made_ = new_versions_ = refusals_ = 0;
  reading_ = std::async(std::launch::async, [this] {
    std::packaged_task read([this] { return read_programs(folder_); });
    read();
    ::eventfd_write(has_work_.get(), 1);
    return read.get_future().get();
  });
}

void Reloader::advance() {
  if (reading_.valid()) return take_files();
  if (loads_made_ == loads_) return finish();
  const size_t load = loads_made_++;
  load_file(static_cast<core::Space>(load / files_.size()), files_[load % files_.size()]);
}

void Reloader::take_files() try {
  files_ = reading_.get();
  failure_.clear();
  loads_ = engine_thread_.spaces().size() * files_.size();  // A later namespace is loaded as it is made.
} catch (const std::exception& error) {
  fail(error.what());
}

void Reloader::finish() {
  eventfd_t ignored = 0;
  ::eventfd_read(has_work_.get(), &ignored);
  is_reloading_ = false;
  if (failure_.empty()) {
    status_writer_.show_reload(false);
    log(Level::kInfo,
        fmt::format("reloaded {} (programs: {}, namespaces: {}, new versions: {}, refused: {})", folder_,
                    files_.size(), engine_thread_.spaces().size(), new_versions_, refusals_));
  }
  if (std::exchange(is_asked_again_, false)) return begin();
  announce_ready();
}

void Reloader::announce_ready() const {
  announce("READY=1", fmt::format("Serving with the {} engine{}{}", status_writer_.page().engine.data(),
                                  failure_.empty() ? "" : "; the last reload failed: ", failure_));
}

void Reloader::load_all(core::Space space) {
  for (const ProgramFile& file : files_) load_file(space, file);
}

void Reloader::load_file(core::Space space, const ProgramFile& file) {
  const std::string& name = engine_thread_.spaces()[space].name;
  try {
    const program::Loaded loaded = engine_thread_.load(space, file.program, file.text);
    if (!loaded.is_new) return;
    ++new_versions_;
    log(Level::kInfo,
        fmt::format("loaded version {} of {} for {}, from {}", loaded.version, loaded.name, name, file.path));
  } catch (const std::exception& error) {
    engine_thread_.throw_if_failed();  // A failure of the engine ends the daemon.
    ++refusals_;
    log(Level::kWarning, fmt::format("{} is not loaded for {}: {}", file.path, name, error.what()));
  }
}

}  // namespace agentgpu::daemon
