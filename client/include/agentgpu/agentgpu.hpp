// The C++ face of libagentgpu. It owns the connection and throws on errors; see agentgpu.h for the rest.
#pragma once

#include <algorithm>
#include <chrono>
#include <exception>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "agentgpu/agentgpu.h"

namespace agentgpu {

using Decision = agentgpu_decision;
using Input = agentgpu_input;
using Name = agentgpu_name;
using Session = agentgpu_session;
using Value = agentgpu_value;

class Error : public std::runtime_error {
 public:
  Error(int code, const std::string& cause) : std::runtime_error(cause), code_(code) {}
  // One of AGENTGPU_ERROR_*.
  [[nodiscard]] int code() const noexcept { return code_; }

 private:
  int code_;
};

namespace detail {
inline size_t checked(int result) {
  if (result < 0) throw Error(result, agentgpu_last_error());
  return static_cast<size_t>(result);
}

inline Input input(uint8_t kind, Session session, Name name = 0, std::span<const Value> values = {}) {
  Input input{};
  input.kind = kind;
  input.session = session;
  input.name = name;
  input.values = values.data();
  input.value_count = static_cast<uint32_t>(values.size());
  return input;
}
}  // namespace detail

inline Session session_of(std::string_view key) {
  Session session;
  detail::checked(agentgpu_session_of(key.data(), key.size(), &session));
  return session;
}

// An input points at its values and its key, so they must live until it is submitted.
inline Input open(Session session, Name program, std::span<const Value> vars = {}) {
  return detail::input(AGENTGPU_OPEN, session, program, vars);
}
// Also gives the daemon the key's text, which workers and listings then show.
inline Input open(std::string_view key, Name program, std::span<const Value> vars = {}) {
  Input input = open(session_of(key), program, vars);
  input.key = key.data();
  input.key_bytes = static_cast<uint32_t>(key.size());
  return input;
}
inline Input event(Session session, Name event, std::span<const Value> fields = {}) {
  return detail::input(AGENTGPU_EVENT, session, event, fields);
}
// The event that answers copy `index` of the call in `decision`.
inline Input answer(const Decision& decision, Name event, std::span<const Value> fields, uint32_t index) {
  Input input = detail::input(AGENTGPU_EVENT, decision.session, event, fields);
  input.run = decision.run;
  input.tag = decision.tag;
  input.call = decision.call;
  input.index = index;
  return input;
}
// The event that answers a worker's copy, or else the first.
inline Input answer(const Decision& decision, Name event, std::span<const Value> fields = {}) {
  return answer(decision, event, fields, decision.index);
}
inline Input resume(Session session) { return detail::input(AGENTGPU_RESUME, session); }
// Of several clients that try, one gets the session.
inline Input resume_if_ownerless(Session session) {
  Input input = resume(session);
  input.flags = AGENTGPU_IF_OWNERLESS;
  return input;
}
inline Input disown(Session session, uint32_t first_unstarted_call = 0) {
  Input input = detail::input(AGENTGPU_DISOWN, session);
  input.call = first_unstarted_call;
  return input;
}
inline Input idle(Session session, uint32_t call) {
  Input input = detail::input(AGENTGPU_IDLE, session);
  input.call = call;
  return input;
}
inline Input close(Session session) { return detail::input(AGENTGPU_CLOSE, session); }
inline Input inspect(Session session) { return detail::input(AGENTGPU_INSPECT, session); }
inline Input serve(Name queue, uint32_t capacity) {
  Input input = detail::input(AGENTGPU_SERVE, {}, queue);
  input.index = capacity;
  return input;
}

// The key of a worker's session. It is valid until the next poll or wait.
inline std::string_view key_of(const Decision& decision) { return {decision.key, decision.key_bytes}; }

// A call's argument, or a part of a result or a report.
inline std::optional<int64_t> value_of(const Decision& decision, Name name) {
  for (uint32_t i = 0; i < decision.value_count; ++i) {
    if (decision.value_names[i] == name) return decision.values[i];
  }
  return std::nullopt;
}

// An empty `socket` means the default one, here and below.
inline agentgpu_loaded load(const std::string& file, std::string_view text, const std::string& socket = {}) {
  agentgpu_loaded loaded;
  detail::checked(agentgpu_load(socket.c_str(), file.c_str(), text.data(), text.size(), &loaded));
  return loaded;
}

enum class Which : unsigned { kAll = 0, kOwnerless = AGENTGPU_LIST_OWNERLESS };

struct Listed {
  Session session;
  std::string key;  // Empty if the open gave none.
  uint64_t run;
  std::string program;
  uint32_t version;
  std::string state;
  bool is_final;
  bool is_owned;
};

namespace detail {

// `list(callback, context)` is a listing of the C API.
template <typename List, typename Visit>
void visit_listed(List list, Visit visit) {
  struct Context {
    Visit& visit;
    std::exception_ptr failure;
  } context{visit, nullptr};
  const auto callback = [](const agentgpu_listed* one, void* opaque) noexcept {
    Context& caller = *static_cast<Context*>(opaque);
    try {
      caller.visit(Listed{one->session, std::string(one->key, one->key_bytes), one->run, one->program,
                          one->version, one->state, one->is_final != 0, one->is_owned != 0});
      return 0;
    } catch (...) {
      caller.failure = std::current_exception();
      return 1;
    }
  };
  checked(list(callback, &context));
  if (context.failure) std::rethrow_exception(context.failure);
}

}  // namespace detail

// Calls `visit(Listed)` for each session as it comes. An exception from it ends the listing.
template <typename Visit>
void for_each_session(Which which, const std::string& socket, Visit visit) {
  const auto list = [&](agentgpu_list_callback callback, void* context) {
    return agentgpu_list(socket.c_str(), static_cast<unsigned>(which), callback, context);
  };
  detail::visit_listed(list, std::move(visit));
}

inline std::vector<Listed> list(Which which = Which::kAll, const std::string& socket = {}) {
  std::vector<Listed> sessions;
  for_each_session(which, socket, [&](Listed listed) { sessions.push_back(std::move(listed)); });
  return sessions;
}

class OrphanFinder {
 public:
  explicit OrphanFinder(const std::string& socket = {}) {
    agentgpu_finder* finder = nullptr;
    detail::checked(agentgpu_finder_connect(socket.c_str(), &finder));
    finder_.reset(finder);
  }

  bool has_news() { return detail::checked(agentgpu_finder_has_news(finder_.get())) != 0; }

  std::vector<Listed> list() {
    std::vector<Listed> orphans;
    const auto list = [&](agentgpu_list_callback callback, void* context) {
      return agentgpu_finder_list(finder_.get(), callback, context);
    };
    detail::visit_listed(list, [&](Listed listed) { orphans.push_back(std::move(listed)); });
    return orphans;
  }

 private:
  struct Disconnect {
    void operator()(agentgpu_finder* finder) const { agentgpu_finder_disconnect(finder); }
  };
  std::unique_ptr<agentgpu_finder, Disconnect> finder_;
};

class Client {
 public:
  explicit Client(const std::string& socket = {}) {
    agentgpu_client* client = nullptr;
    detail::checked(agentgpu_connect(socket.c_str(), &client));
    client_.reset(client);
  }

  // Throws if no loaded program uses the name.
  [[nodiscard]] Name name(const std::string& text) {
    const Name name = agentgpu_find_name(get(), text.c_str());
    if (name == 0) throw Error(AGENTGPU_ERROR_INVALID, agentgpu_last_error());
    return name;
  }
  [[nodiscard]] std::string_view text(Name name) const { return agentgpu_name_text(get(), name); }

  // Returns how many went in. A full ring is no error: read decisions and submit the rest.
  [[nodiscard]] size_t submit(std::span<const Input> inputs) {
    const int count = agentgpu_submit(get(), inputs.data(), inputs.size());
    return count == AGENTGPU_ERROR_FULL ? 0 : detail::checked(count);
  }
  // Throws if the ring is full.
  void submit(const Input& input) { detail::checked(agentgpu_submit(get(), &input, 1)); }

  // These return the part of `buffer` that they filled. A timeout below 0 has passed; max() never does.
  [[nodiscard]] std::span<Decision> poll(std::span<Decision> buffer) {
    return buffer.first(detail::checked(agentgpu_poll(get(), buffer.data(), buffer.size())));
  }
  [[nodiscard]] std::span<Decision> wait(std::span<Decision> buffer, std::chrono::milliseconds timeout) {
    const bool endless = timeout.count() > std::numeric_limits<int>::max();
    const int timeout_ms =
        endless ? -1 : static_cast<int>(std::max(timeout, std::chrono::milliseconds(0)).count());
    return buffer.first(detail::checked(agentgpu_wait(get(), buffer.data(), buffer.size(), timeout_ms)));
  }
  [[nodiscard]] std::optional<Decision> wait(std::chrono::milliseconds timeout) {
    Decision decision;
    if (wait({&decision, 1}, timeout).empty()) return std::nullopt;
    return decision;
  }

  [[nodiscard]] int shards() const { return agentgpu_shards(get()); }

  [[nodiscard]] int fd() const { return static_cast<int>(detail::checked(agentgpu_fd(get()))); }
  // True if it is safe to sleep on `fd()`; false if a poll has something to do.
  [[nodiscard]] bool arm() { return detail::checked(agentgpu_arm(get())) == 0; }

  [[nodiscard]] agentgpu_client* get() const { return client_.get(); }

 private:
  struct Disconnect {
    void operator()(agentgpu_client* client) const { agentgpu_disconnect(client); }
  };
  std::unique_ptr<agentgpu_client, Disconnect> client_;
};

}  // namespace agentgpu
