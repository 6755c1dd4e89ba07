// Copies a journal's files and a store's pages between a folder and a cluster's tables, byte for byte.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "cluster/database/connection.hpp"
#include "cluster/database/page_table.hpp"

namespace agentgpu::cluster {

// Among the journal's files from an import's first change until its last.
inline constexpr std::string_view kImportMarker = "copying-unfinished";

// These two throw std::runtime_error.
void require_cluster(Connection& connection);
void refuse_unfinished_import(journal::Disk& journal);

// Called between two statements. It may throw, to stop the copy.
using Pause = std::function<void()>;

// Takes the lease of a cluster in which no machine runs, and renews it until this object goes.
class ImportLease {
 public:
  // Makes the schema if there is none.
  explicit ImportLease(const Url& url);

  [[nodiscard]] int64_t token() const { return token_; }

 private:
  int64_t token_;
  std::jthread renewer_;
};

// Its writes are fenced as a leader's are.
class Import {
 public:
  explicit Import(const Url& url);

  // What the cluster holds now.
  [[nodiscard]] bool is_unfinished();
  [[nodiscard]] journal::Disk& journal() { return *journal_; }
  [[nodiscard]] store::PageFile& pages() { return pages_; }

  // Replaces that with the state in a folder whose store has no log.
  void replace_with(const std::string& folder, const Pause& pause);

 private:
  void write_store(const std::string& path, const Pause& pause);
  void write_journal(journal::Disk& from, const Pause& pause);

  ImportLease lease_;
  std::unique_ptr<journal::Disk> journal_;
  PageTable pages_;
};

// Reads the state of one moment, as a crash would leave it, and holds up no leader. It writes the store's
// file into `folder`, and returns the journal in memory.
std::unique_ptr<journal::Disk> download(const Url& url, journal::Disk& folder, const Pause& pause);

}  // namespace agentgpu::cluster
