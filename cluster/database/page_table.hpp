// The payload store's pages in PostgreSQL. Each commit is one fenced statement.
//
// A commit adds a row of changes to a log. Once the log is long, a commit writes the pages instead and
// empties the log. Pages are fetched when they are needed, so a takeover reads only the log, however large
// the store is.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "cluster/database/connection.hpp"
#include "cluster/database/page_log.hpp"
#include "store/page_file.hpp"

namespace agentgpu::cluster {

class PageTable final : public store::PageFile {
 public:
  // `token` is that of the caller's lease.
  PageTable(Connection connection, int64_t token);

  [[nodiscard]] std::string path() const override { return connection_.url().shown(); }
  [[nodiscard]] uint32_t page_count() const override { return page_count_; }
  const store::Page& read(uint32_t number) override;
  void write(uint32_t number, const store::Page& page) override;
  void truncate(uint32_t page_count) override;
  void commit() override;
  void checkpoint() override;

 private:
  using Cache = std::unordered_map<uint32_t, store::Page>;

  void fetch(uint32_t number);
  void age_cache();

  Connection connection_;
  int64_t token_;
  uint32_t page_count_ = 0;
  uint32_t committed_count_ = 0;
  int64_t first_row_ = 0;
  int64_t last_row_ = 0;
  size_t log_bytes_ = 0;

  // A page is looked for in this order.
  Pages written_;  // Since the last commit.
  Pages logged_;   // Since the last checkpoint.
  Cache recent_;
  Cache older_;
};

}  // namespace agentgpu::cluster
