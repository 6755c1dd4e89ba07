// Python's `Connection`. Each call first converts its arguments, which may run any code and let other threads
// in. Then it enters, and changes the state without running any.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "python/native/arguments.hpp"
#include "python/native/batch.hpp"
#include "python/native/keys.hpp"
#include "python/native/link.hpp"
#include "python/native/outbox.hpp"

namespace agentgpu::python {

// An event's fields or an open's vars. The C library has the same limits, but would meet an input that has
// waited only after its call has returned.
struct ValueKind {
  const char* what;
  uint32_t count_max;
  const char* too_many;
};
inline constexpr ValueKind kFields{"field", 8, "an event has at most 8 fields"};
inline constexpr ValueKind kVars{"var", 96, "an open sets at most 96 vars"};

class Connection {
 public:
  using Arg = nb::handle;

  explicit Connection(const std::string& socket) : link_(std::make_shared<Link>(socket)) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  void open(Arg key, Arg program, Arg vars, bool keep, Arg tag, bool child, bool tell_close);
  void event(Arg key, Arg event, Arg fields, Arg run, Arg call, Arg index, Arg tag, Arg seq);
  void answer(const Single& decision, Arg event, Arg fields, Arg index, Arg tag);
  void resume(Arg key, Arg run, Arg tag, bool if_ownerless, bool tell_close) {
    send_plain(AGENTGPU_RESUME, key, to_integer(run, kRun), tag,
               (if_ownerless ? AGENTGPU_IF_OWNERLESS : 0) | (tell_close ? AGENTGPU_TELL_CLOSE : 0));
  }
  void disown(Arg key, Arg run, Arg call, Arg tag) { send_about_call(AGENTGPU_DISOWN, key, run, call, tag); }
  void idle(Arg key, Arg run, Arg call, Arg tag) { send_about_call(AGENTGPU_IDLE, key, run, call, tag); }
  void close(Arg key, Arg run, Arg tag) { send_plain(AGENTGPU_CLOSE, key, to_integer(run, kRun), tag); }
  void inspect(Arg key, Arg tag) { send_plain(AGENTGPU_INSPECT, key, 0, tag); }
  void serve(Arg queue, Arg capacity, Arg tag);

  // In connection_batches.cpp.
  void open_many(Arg keys, Arg program, Arg vars, bool keep, Arg tags, bool child);
  void event_many(Arg sessions, Arg event, Arg fields, Arg tags);
  void answer_many(const Batch& batch, Arg event, Arg fields);
  void close_many(Arg sessions, Arg tags);

  Batch poll();
  nb::list poll_list();
  nb::list poll_few();
  bool arm();
  int fileno() { return static_cast<int>(detail::checked(agentgpu_fd(enter()))); }
  int shards() { return agentgpu_shards(enter()); }
  size_t unanswered();
  size_t backlog();
  bool knows(const std::string& name) { return agentgpu_find_name(enter(), name.c_str()) != 0; }
  void disconnect();

  agentgpu_client* enter();

 private:
  void forget_parent();
  void send(const Input& input, nb::handle key);
  void send(Parcel& parcel);
  void send_plain(uint8_t kind, Arg key, uint64_t run, Arg tag, uint8_t flags = 0);
  void send_about_call(uint8_t kind, Arg key, Arg run, Arg call, Arg tag);
  std::vector<Record> read(size_t most);
  nb::list list_of(size_t most);

  std::shared_ptr<Link> link_;
  Outbox outbox_;
  Keys keys_;
  uint32_t forks_ = fork_count();
};

}  // namespace agentgpu::python
