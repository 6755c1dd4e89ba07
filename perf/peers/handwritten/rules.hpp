// The rules of perf/peers/tool_loop.toml as C++. Each function gives the state where its step rests.
#pragma once

#include <algorithm>
#include <cstdint>

#include "device/rules/arithmetic.hpp"
#include "perf/peers/handwritten/session.hpp"

namespace agentgpu::perf::handwritten {

// These saturate, as the language's do, but leave an overflow to the branch predictor.
inline int64_t add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) [[unlikely]] {
    return arithmetic::extreme(a < 0);
  }
  return sum;
}

inline int64_t subtract(int64_t a, int64_t b) {
  int64_t difference = 0;
  if (__builtin_sub_overflow(a, b, &difference)) [[unlikely]] {
    return arithmetic::extreme(a < 0);
  }
  return difference;
}

class Rules {
 public:
  // `pending` no longer counts the copy that the step answers.
  Rules(Session& session, const Settings& settings, int64_t now_ns, int64_t pending)
      : session_(session),
        v_(session.vars),
        s_(settings),

        now_ns_(now_ns),
        pending_(pending) {}

  State open() { return then(&Rules::checking); }

  State reply(int64_t tokens, int64_t tool_calls, int64_t signature, int64_t cost, int64_t stop) {
    if (session_.state != kThinking) return kNoRule;
    v_.steps = add(v_.steps, 1);
    spend(tokens, cost);
    if (v_.limit != 0) return then(&Rules::ending);
    if (stop == 1) return then(kCutOff);
    if (stop == 2) return then(kRefused);
    v_.attempts = v_.failed_tools = 0;
    if (tool_calls <= 0 && stop != 3) return end_turn();
    const bool repeats = signature == v_.last_signature || signature == v_.earlier_signature;
    v_.repeats = repeats && signature != 0 ? add(v_.repeats, 1) : 0;
    v_.earlier_signature = v_.last_signature;
    v_.last_signature = signature;
    v_.asked = tool_calls;
    return then(&Rules::checking);
  }

  State failure(int64_t retry_after_ms, int64_t permanent) {
    if (session_.state != kThinking) return kNoRule;
    if (permanent == 0) return retry(retry_after_ms);
    v_.attempts = add(v_.attempts, 1);
    return then(&Rules::failing);
  }

  State lost() { return session_.state == kThinking ? then(&Rules::checking) : kNoRule; }

  State result(int64_t failed, int64_t tokens, int64_t cost) {
    if (session_.state != kActing) return kNoRule;
    v_.failed_tools = add(v_.failed_tools, failed != 0 ? 1 : 0);
    spend(tokens, cost);
    return then(&Rules::staying);
  }

  State reservation(int64_t granted, int64_t left) {
    if (session_.state != kReserving) return kNoRule;
    if (granted != 0) return think();
    if (left >= s_.reserve) return then(kQueueing);
    return v_.limit != 0 ? then(&Rules::ending) : then(kOutOfBudget);
  }

  State message(int64_t number) {
    v_.messages = number != 0 ? std::max(v_.messages, number) : add(v_.messages, 1);
    return then(&Rules::staying);
  }

  State finish() {
    v_.turns = 0;
    return then(&Rules::staying);
  }

  State cancel() { return then(kCancelled); }

  State timeout() {
    if (session_.state == kThinking) return retry(INT64_MIN);
    if (session_.state == kActing) {
      v_.failed_tools = add(v_.failed_tools, pending_);
      v_.asked = 0;
    }
    return then(&Rules::checking);
  }

  State deadline() {
    if (session_.state == kListening) return then(kOutOfTime);
    if (v_.limit == 0) return stop_at(kOutOfTime);
    return v_.limit != limit_for(kOutOfTime) ? then(&Rules::ending) : kNoRule;
  }

 private:
  static constexpr int64_t limit_for(State ending) { return ending - kOutOfSteps + 1; }

  // Each of these two ends one rule.
  State then(State state) {
    ++session_.history;
    return state;
  }
  [[gnu::always_inline]] State then(State (Rules::*automatic_rules)()) {
    ++session_.history;
    return (this->*automatic_rules)();
  }

  void spend(int64_t tokens, int64_t cost) {
    v_.tokens = add(v_.tokens, tokens);
    v_.cost = add(v_.cost, cost);
  }

  State end_turn() {
    if (v_.turns > 1) v_.turn_start = v_.steps;
    v_.turns = subtract(v_.turns, 1);
    v_.repeats = v_.earlier_signature = v_.last_signature = 0;
    ++session_.history;
    return listening(kListening);
  }

  State retry(int64_t delay_ms_min) {
    const int64_t backoff_ms = arithmetic::shift_left(s_.backoff_ms, std::min<int64_t>(v_.attempts, 6));
    session_.annex.delay_ms = std::max(delay_ms_min, backoff_ms);
    v_.attempts = add(v_.attempts, 1);
    return then(&Rules::backing_off);
  }

  State think() {
    v_.seen = v_.messages;
    return then(kThinking);
  }

  State ask_model() { return s_.reserve > 0 ? then(kReserving) : think(); }

  [[gnu::cold]] State stop_at(State ending) {
    v_.limit = limit_for(ending);
    return then(&Rules::stopping);
  }

  [[nodiscard]] int64_t steps_in_turn() const { return subtract(v_.steps, v_.turn_start); }

  State staying() {
    if (session_.state == kListening) return listening(kStays);
    if (session_.state != kActing || pending_ != 0) return kStays;
    v_.asked = 0;
    return then(&Rules::checking);
  }

  State checking() {
    if (v_.limit != 0) return then(&Rules::stopping);
    if (v_.tokens >= s_.max_tokens) return stop_at(kOutOfTokens);
    if (v_.cost >= s_.max_cost) return stop_at(kOutOfCost);
    if (now_ns_ >= session_.expiry_ns) return stop_at(kOutOfTime);
    if (v_.asked > 0) return then(&Rules::vetting);
    if (add(steps_in_turn(), s_.wrap_up != 0 ? 1 : 0) >= s_.max_steps) return stop_at(kOutOfSteps);
    return ask_model();
  }

  State vetting() {
    if (v_.repeats >= s_.max_repeats) return stop_at(kLooping);
    if (v_.asked > s_.max_parallel) return stop_at(kTooManyTools);
    if (add(v_.tool_calls, v_.asked) > s_.max_tool_calls) return stop_at(kOutOfToolCalls);
    v_.tool_calls = add(v_.tool_calls, v_.asked);
    return then(kActing);
  }

  State backing_off() { return v_.attempts >= s_.max_attempts ? then(&Rules::failing) : kBackingOff; }

  State listening(State otherwise) {
    if (v_.messages > v_.seen) return then(&Rules::checking);
    return v_.turns <= 0 ? then(kDone) : otherwise;
  }

  State stopping() {
    return s_.wrap_up == 0 || steps_in_turn() >= s_.max_steps ? then(&Rules::ending) : ask_model();
  }

  State failing() { return v_.limit != 0 ? then(&Rules::ending) : then(kFailed); }

  State ending() {
    const bool is_listed = v_.limit >= limit_for(kOutOfSteps) && v_.limit <= limit_for(kLooping);
    return then(is_listed ? static_cast<State>(kOutOfSteps + v_.limit - 1) : kTooManyTools);
  }

  Session& session_;
  Vars& v_;
  const Settings& s_;
  int64_t now_ns_;
  int64_t pending_;
};

}  // namespace agentgpu::perf::handwritten
