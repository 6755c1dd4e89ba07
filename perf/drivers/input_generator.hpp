// Seeded inputs for the agreement check. They reach what the timed load does not: tight limits, failures,
// timers, and events that are late, repeated or out of place.
#pragma once

#include <algorithm>
#include <optional>
#include <random>
#include <string_view>
#include <vector>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::perf {

// An input with its names as text, since each server numbers them in its own way.
struct Request {
  Input input{};
  std::string_view name;
  std::vector<std::pair<std::string_view, int64_t>> values;
};

// What a sender knows of its session.
struct View {
  Session session{};
  uint64_t run = 0;
  std::string_view state;
  uint32_t call = 0;
  uint32_t count = 0;
  uint32_t answers = 0;  // Sent for that call.
};

class InputGenerator {
 public:
  // A stream for Lua leaves out what tool_loop.lua lacks: sequence numbers, integers beyond 53 bits, the same
  // jitter, unknown names and inspections.
  InputGenerator(uint64_t seed, bool is_for_lua) : random_(seed), is_for_lua_(is_for_lua) {}

  bool one_in(uint64_t times) { return random_() % times == 0; }
  int64_t one_of(std::initializer_list<int64_t> choices) {
    return std::data(choices)[random_() % choices.size()];
  }

  Request open(Session session) {
    Request request{agentgpu::open(session, 0), "agentgpuctl_bench", {}};
    const auto perhaps = [&](std::string_view var, std::initializer_list<int64_t> choices) {
      if (one_in(3)) request.values.emplace_back(var, perhaps_extreme(one_of(choices)));
    };
    perhaps("max_steps", {0, 1, 2, 3, 6});
    perhaps("max_tool_calls", {1, 4, 1000});
    perhaps("max_tokens", {100, 1000});
    perhaps("max_cost", {10, 100});
    perhaps("max_ms", {0, 30, 100, 400});
    perhaps("max_repeats", {1, 2});
    perhaps("max_parallel", {2, 1000});
    perhaps("max_attempts", {1, 2, 20});
    perhaps("model_timeout_ms", {0, 10, 40});
    perhaps("tool_timeout_ms", {10, 40});
    perhaps("turns", {2, 5});
    perhaps("wrap_up", {1, 7});
    perhaps("reserve", {5});
    if (one_in(4)) {
      for (const std::string_view var :
           {"steps", "turn_start", "tool_calls", "tokens", "cost", "messages", "seen"})
        perhaps(var, {1, 2});
    }
    request.values.emplace_back("backoff_ms", is_for_lua_ ? 0 : perhaps_extreme(one_of({0, 1, 9, 30})));
    if (!is_for_lua_ && one_in(50)) request.values.emplace_back("signature", 1);
    return request;
  }

  Request close(const View& view) {
    Request request{agentgpu::close(view.session), "", {}};
    request.input.run = one_in(10) ? view.run + 1 : one_in(2) ? view.run : 0;
    return request;
  }

  Request next(View& view) {
    if (one_in(100)) return open(view.session);
    if (!is_for_lua_ && one_in(8)) return {inspect(view.session), "", {}};
    const bool is_expected = !one_in(5);
    Request request =
        event_named(is_expected ? expected_event(view.state) : kEvents[random_() % kEvents.size()]);
    Input& input = request.input = event(view.session, 0);
    if (is_expected ? !one_in(20) : one_in(3)) {
      input.call = one_in(20) ? view.call + 1 : view.call;
      input.index = one_in(10) ? static_cast<uint32_t>(random_() % (view.count + 1)) : next_copy(view);
    }
    input.run = one_in(40) ? view.run + 1 : one_in(2) ? view.run : 0;
    if (one_in(100)) ++input.session.high;
    if (!is_for_lua_) add_what_lua_lacks(request);
    return request;
  }

 private:
  static constexpr auto kEvents = std::to_array<std::string_view>(
      {"reply", "failure", "lost", "result", "reservation", "message", "message", "finish", "cancel"});

  // From the last down, so that even a wide join has its high copies answered.
  static uint32_t next_copy(View& view) {
    return view.count == 0 ? 0 : view.count - 1 - view.answers++ % view.count;
  }

  int64_t perhaps_extreme(int64_t usual) {
    return !is_for_lua_ && one_in(25) ? one_of({INT64_MAX, INT64_MAX - 1, INT64_MIN, -1, int64_t{1} << 40})
                                      : usual;
  }

  std::string_view expected_event(std::string_view state) {
    if (state == "thinking") return one_in(5) ? "failure" : "reply";
    if (state == "acting") return "result";
    return state == "reserving" ? "reservation" : "message";
  }

  Request event_named(std::string_view name) {
    Request request{{}, name, {}};
    const auto field = [&](std::string_view field_name, std::initializer_list<int64_t> choices) {
      request.values.emplace_back(field_name, perhaps_extreme(one_of(choices)));
    };
    if (name == "reply") {
      field("tokens", {0, 30, 90});
      field("tool_calls", {0, 0, 0, 1, 1, 1, 1, 2, 3, one_of({5, 66, 256, 257})});
      field("signature", {0, 1, 2, 3});
      field("cost", {0, 4});
      field("stop", {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 3, one_of({1, 2})});
    } else if (name == "result") {
      field("failed", {0, 0, 2});
      field("tokens", {0, 20});
      field("cost", {0, 0, 3});
    } else if (name == "failure") {
      field("retry_after_ms", {0, 3, is_for_lua_ ? 2 : 25});
      field("permanent", {0, 0, 0, 0, 1});
    } else if (name == "reservation") {
      field("granted", {0, 1, 1});
      field("left", {4, 5, 9});
    } else if (name == "message") {
      field("number", {0, 0, 1, 4});
    }
    return request;
  }

  void add_what_lua_lacks(Request& request) {
    std::ranges::shuffle(request.values, random_);
    if (one_in(4)) request.values.resize(request.values.size() / 2);
    if (one_in(100)) request.values.emplace_back("limit", 1);
    if (one_in(100)) request.name = "thinking";
    if (one_in(4)) {
      request.input.flags = AGENTGPU_HAS_SEQ;
      request.input.seq = one_in(5) ? 0 : ++seq_;
    }
  }

  std::mt19937_64 random_;
  bool is_for_lua_;
  int64_t seq_ = 0;
};

}  // namespace agentgpu::perf
