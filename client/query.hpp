// A listing of a namespace's sessions, or a watch on their steps, on a connection of its own. It ends with
// its daemon, durable or not. Failures throw agentgpu::Error.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "agentgpu/agentgpu.hpp"
#include "client/channel.hpp"

namespace agentgpu::client {

class Attachment;

class QueryResults {
 public:
  explicit QueryResults(const std::string& socket);
  QueryResults(const QueryResults&) = delete;
  QueryResults& operator=(const QueryResults&) = delete;
  ~QueryResults();

  // 0 if no program has used it.
  Name find_name(std::string_view text);
  [[nodiscard]] const char* text(Name name) const;

  // A watch is in force when this returns. The prefix must last as long as a listing.
  void start(Query query);

  // The next match. Null at the end of a listing or, for a watch, if none came in time. It lasts, as
  // does its `match()`, until the next call.
  const Decision* next(std::chrono::milliseconds timeout = std::chrono::seconds(10));
  [[nodiscard]] const Match& match() const;

  // Of a listing that has ended.
  [[nodiscard]] uint64_t cursor() const { return decision_.run; }
  [[nodiscard]] uint32_t found() const { return found_; }

 private:
  bool read(std::chrono::milliseconds timeout);
  bool go_on();

  std::unique_ptr<Attachment> client_;
  Decision decision_{};
  Query query_;
  uint32_t found_ = 0;
  bool is_watching_ = false;
};

}  // namespace agentgpu::client
