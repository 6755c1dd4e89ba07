// A store and its writers in one process, with no socket between them. The fuzz target uses this too.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/batch.hpp"
#include "store/frame_handler.hpp"

namespace agentgpu::test {

struct Request {
  uint8_t kind;
  std::string key;
  std::string name = {};
  std::string data = {};
  int64_t number = 0;
  uint8_t flags = 0;
};

struct Answer {
  size_t request;
  uint8_t kind;
  std::string name = {};
  std::string data = {};
  int64_t number = 0;

  bool operator==(const Answer&) const = default;
};
using Answers = std::vector<Answer>;

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::string& path() const { return path_; }
  // Contents, by the path within it.
  [[nodiscard]] std::map<std::string, std::string> files() const;

 private:
  std::string path_;
};

// Stands for the daemon.
class Host {
 public:
  // In memory.
  Host() = default;
  explicit Host(const TemporaryFolder& folder);

  store::Store& store() { return *store_; }
  // Returns the reply, and has not committed.
  std::string carry_out(const store::Writer& writer, std::string_view frame);
  void end(const store::Writer& writer);
  // What was not committed is lost, and so are the sessions.
  void restart();
  void collect_garbage();

  int64_t bytes_of(const std::string& space) { return store().bytes_of(store().space(space)); }
  // What the rows of all namespaces should count for, from the tables themselves.
  int64_t bytes_in_tables();

  int64_t now_ms = 1'798'000'000'000;

 private:
  store::FrameHandler& handler_of(const store::Writer& writer);

  std::string folder_;
  std::optional<store::Store> store_{std::in_place};
  std::map<std::pair<std::string, uint64_t>, store::FrameHandler> handlers_;
};

// Stands for the library's handle.
class Handle {
 public:
  Handle(Host& host, store::Writer writer) : host_(host), writer_(std::move(writer)) {}

  void submit(const std::vector<Request>& requests);
  // Has the next frame carried out, and returns the reply without taking it.
  std::string send() { return host_.carry_out(writer_, batch.next_frame()); }
  // One frame, with its commit and its reply.
  void step();
  Answers finish();
  Answers carry_out(const std::vector<Request>& requests);
  void end() { host_.end(writer_); }

  client::Batch batch;

 private:
  Host& host_;
  store::Writer writer_;
};

// One operation of a frame, which need not make sense.
std::string raw_operation(shm::Operation kind, uint8_t flags, std::string_view key, std::string_view name,
                          std::string_view data, int64_t number);
std::string raw_frame(uint64_t first, std::string_view operations, bool resumes = false);

}  // namespace agentgpu::test
