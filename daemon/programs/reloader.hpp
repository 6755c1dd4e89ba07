// Loads the programs of `--programs-dir` into every namespace, and reads the folder again on SIGHUP.
#pragma once

#include <future>
#include <string>
#include <vector>

#include "daemon/programs/programs_folder.hpp"
#include "daemon/socket/server.hpp"

namespace agentgpu::daemon {

class Reloader {
 public:
  // `files` are what `folder` holds now. SIGHUP must be blocked in every thread.
  Reloader(std::string folder, std::vector<ProgramFile> files, EngineThread& engine_thread,
           StatusWriter& status_writer);
  Reloader(const Reloader&) = delete;
  Reloader& operator=(const Reloader&) = delete;

  // Tells the service manager that the daemon is ready, as it does after each reload.
  void serve_in(Server& server);

  // The folder could not be read.
  void fail(const std::string& cause);

 private:
  void receive_signal();
  void begin();
  void advance();
  void take_files();
  void finish();
  void announce_ready() const;
  void load_all(core::Space space);
  void load_file(core::Space space, const ProgramFile& file);

  std::string folder_;
  std::vector<ProgramFile> files_;
  EngineThread& engine_thread_;
  StatusWriter& status_writer_;
  shm::Descriptor signals_;
  shm::Descriptor has_work_;  // Readable from when the folder has been read until all is loaded.

  bool is_reloading_ = false;
  bool is_asked_again_ = false;
  std::string failure_;
  // A load is one file for one namespace. The loop makes one in each turn, and takes requests in between.
  size_t loads_ = 0;
  size_t loads_made_ = 0;
  size_t new_versions_ = 0;
  size_t refusals_ = 0;
  std::future<std::vector<ProgramFile>> reading_;  // Last, since its thread uses the others.
};

}  // namespace agentgpu::daemon
