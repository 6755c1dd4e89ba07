// What surrounds the rules: the checks before them, and the calls and timers after.
#pragma once

#include <xxhash.h>

#include <bit>
#include <queue>
#include <tuple>

#include "device/round/input.hpp"
#include "perf/peers/handwritten/outbox.hpp"
#include "perf/peers/handwritten/rules.hpp"
#include "perf/peers/handwritten/shared_settings.hpp"
#include "perf/peers/handwritten/table.hpp"

namespace agentgpu::perf::handwritten {

class Stepper {
 public:
  Stepper(Table& table, Outbox& outbox) : table_(table), outbox_(outbox) {}

  void set_time(int64_t now_ns) { now_ns_ = now_ns; }
  [[nodiscard]] int64_t next_timer_ns() const { return timers_.empty() ? kNever : timers_.top().first; }

  void event(Session& session, const shm::InputSlot& input) {
    switch (input.name) {
      case name("reply"):
        return step<&Rules::reply, name("tokens"), name("tool_calls"), name("signature"), name("cost"),
                    name("stop")>(session, input);
      case name("result"):
        return step<&Rules::result, name("failed"), name("tokens"), name("cost")>(session, input);
      case name("message"): return step<&Rules::message, name("number")>(session, input);
      default: return rare_event(session, input);
    }
  }

  // `existing` is the session that has the key already, if any.
  [[gnu::noinline]] void open(const Session* existing, const shm::InputSlot& input, Table::Probe probe) {
    if (input.name != kProgram) return refuse(input, shm::Reason::kUnknownProgram, input.name);
    auto vars = std::bit_cast<VarArray>(AllVars{});
    device::ValueReader reader(input);
    for (uint32_t i = 0; i < input.value_count; ++i) {
      const auto [var, value] = reader.next();
      if (var == 0 || var > kVarCount) return refuse(input, shm::Reason::kUnknownVar, var);
      vars[var - 1] = value;
    }
    const uint32_t tag = device::tag_of(input);
    if (existing != nullptr) return outbox_.show(*existing, {tag, shm::Status::kDuplicate});
    Session* const session = table_.create(probe);
    if (session == nullptr) return refuse(input, shm::Reason::kTableFull);

    const auto [usual, delay_ms, settings] = std::bit_cast<AllVars>(vars);
    Annex& annex = session->annex;
    annex.opened_ns = now_ns_;
    annex.deadline_ns = due_after(settings.max_ms);
    annex.delay_ms = delay_ms;
    annex.owner_tag = tag;
    session->key = device::key_of(input);
    session->run = ++runs_;
    session->expiry_ns = settings.max_ms > 0 ? annex.deadline_ns : now_ns_;
    session->settings = settings_.acquire(settings);
    session->call = session->history = 0;
    session->fault = shm::Reason::kNone;
    session->has_seq = false;
    session->vars = usual;
    enter(*session, rules_for(*session, 0).open(), {tag});
    arm(*session, annex.deadline_ns);
  }

  [[gnu::noinline]] void close(Session& session, const shm::InputSlot& input, Table::Probe probe) {
    const uint32_t tag = device::tag_of(input);
    if (device::has_run(input) && device::run_of(input) != session.run)
      return outbox_.show(session, {tag, shm::Status::kStale});
    outbox_.show_close(session, tag);
    session.timeout_ns = session.annex.deadline_ns = kNever;
    settings_.release(session.settings);
    table_.erase(session, probe);
  }

  void inspect(const Session& session, const shm::InputSlot& input) {
    outbox_.show_inspection(session, settings_of(session), device::tag_of(input), now_ns_);
  }

  // Takes the earliest entry, which must be due. It makes one decision or none.
  [[gnu::noinline]] void fire_timer() {
    const auto [entry_ns, session] = timers_.top();
    timers_.pop();
    if (entry_ns != session->queued_ns) return;
    session->queued_ns = kNever;
    Annex& annex = session->annex;
    if (std::min(session->timeout_ns, annex.deadline_ns) <= now_ns_) {
      const bool is_deadline = annex.deadline_ns <= session->timeout_ns;
      (is_deadline ? annex.deadline_ns : session->timeout_ns) = kNever;
      Rules rules = rules_for(*session, session->pending);
      if (const State next = is_deadline ? rules.deadline() : rules.timeout(); next != kNoRule) {
        enter(*session, next, {annex.owner_tag, shm::Status::kTimer, shm::decision_flag::kNotice});
      }
    }
    arm(*session, std::min(session->timeout_ns, annex.deadline_ns));
  }

  [[gnu::cold]] void refuse(const shm::InputSlot& input, shm::Reason reason, shm::Name subject = 0) {
    outbox_.refuse(device::key_of(input), device::tag_of(input), reason, subject);
  }

 private:
  using Timer = std::pair<int64_t, Session*>;

  [[nodiscard]] const Settings& settings_of(const Session& session) const {
    return settings_[session.settings];
  }

  Rules rules_for(Session& session, int64_t pending) {
    return {session, settings_of(session), now_ns_, pending};
  }

  [[gnu::noinline]] void rare_event(Session& session, const shm::InputSlot& input) {
    switch (input.name) {
      case name("failure"):
        return step<&Rules::failure, name("retry_after_ms"), name("permanent")>(session, input);
      case name("reservation"):
        return step<&Rules::reservation, name("granted"), name("left")>(session, input);
      case name("lost"): return step<&Rules::lost>(session, input);
      case name("finish"): return step<&Rules::finish>(session, input);
      case name("cancel"): return step<&Rules::cancel>(session, input);
      default: return refuse(input, shm::Reason::kUnknownEvent, input.name);
    }
  }

  template <auto EventRules, shm::Name... Fields>
  [[gnu::always_inline]] void step(Session& session, const shm::InputSlot& input) {
    std::array<int64_t, sizeof...(Fields)> fields{};
    if (read_in_order<0, Fields...>(input, device::first_value_word(input), input.value_count, fields))
        [[likely]]
      return decide<EventRules>(session, input, fields);
    step_in_any_order<EventRules, Fields...>(session, input);
  }

  // Reads `left` fields, from field `Next` and word `at`. False unless they come as declared, in one slot.
  template <size_t Next, shm::Name... Fields>
  [[gnu::always_inline]] static bool read_in_order(const shm::InputSlot& input, uint32_t at, uint32_t left,
                                                   std::array<int64_t, sizeof...(Fields)>& fields) {
    constexpr std::array<shm::Name, sizeof...(Fields)> kFields{Fields...};
    if (left == 0) return true;
    if constexpr (Next < kFields.size()) {
      if (at == shm::InputSlot::kWords) return false;
      const uint64_t word = input.words[at];
      if (static_cast<shm::Name>(word) == kFields[Next]) {
        fields[Next] = shm::plain_value(word).value;
        return read_in_order<Next + 1, Fields...>(input, at + 1, left - 1, fields);
      }
      if constexpr (Next + 1 < kFields.size()) {
        if (left < 2 ||
            static_cast<uint32_t>(word) != shm::pair_word({kFields[Next], 0}, {kFields[Next + 1], 0}))
          return false;
        fields[Next] = shm::first_of_pair(word).value;
        fields[Next + 1] = shm::second_of_pair(word).value;
        return read_in_order<Next + 2, Fields...>(input, at + 1, left - 2, fields);
      }
    }
    return false;
  }

  template <auto EventRules, shm::Name... Fields>
  [[gnu::noinline]] void step_in_any_order(Session& session, const shm::InputSlot& input) {
    static constexpr auto kPlaces = places_of<Fields...>();
    std::array<int64_t, sizeof...(Fields)> fields{};
    device::ValueReader reader(input);
    for (uint32_t i = 0; i < input.value_count; ++i) {
      const auto [field, value] = reader.next();
      if (field >= kPlaces.size() || kPlaces[field] == 0) {
        return refuse(input, reader.overran() ? shm::Reason::kMalformed : shm::Reason::kUnknownField, field);
      }
      fields[kPlaces[field] - 1] = value;
    }
    decide<EventRules>(session, input, fields);
  }

  template <auto EventRules, size_t Count>
  [[gnu::always_inline]] void decide(Session& session, const shm::InputSlot& input,
                                     const std::array<int64_t, Count>& fields) {
    const uint32_t tag = device::tag_of(input);
    if (const shm::Status status = judge(session, input); status != shm::Status::kApplied) [[unlikely]] {
      if (status == shm::Status::kRefused) return refuse(input, shm::Reason::kIndexOutOfRange);
      return outbox_.show(session, {tag, status});
    }
    const bool answers = device::call_of(input) != 0;
    Rules rules = rules_for(session, session.pending - (answers ? 1 : 0));
    const State next = std::apply([&](auto... values) { return (rules.*EventRules)(values...); }, fields);
    if (next == kNoRule) return outbox_.show(session, {tag, shm::Status::kIgnored});
    if (device::has_seq(input)) {
      session.annex.seq = device::seq_of(input);
      session.has_seq = true;
    }
    if (next != kStays) return enter(session, next, {tag});
    if (answers) count_answer(session, input.index);
    outbox_.show(session, {tag});
  }

  // By name, from 1.
  template <shm::Name... Fields>
  static consteval std::array<uint8_t, kNames.size()> places_of() {
    std::array<uint8_t, kNames.size()> places{};
    [[maybe_unused]] uint8_t place = 0;
    ((places[Fields] = ++place), ...);
    return places;
  }

  [[gnu::always_inline]] static shm::Status judge(Session& session, const shm::InputSlot& input) {
    using shm::Status;
    if (device::has_seq(input) && session.has_seq && device::seq_of(input) <= session.annex.seq) {
      return Status::kDuplicate;
    }
    if (session.state >= kDone) return Status::kStale;
    if (device::has_run(input) && device::run_of(input) != session.run) return Status::kStale;
    if (device::call_of(input) == 0) return Status::kApplied;
    if (session.count == 0 || device::call_of(input) != session.call) return Status::kStale;
    if (input.index >= session.count) return Status::kRefused;
    const bool is_answered = (answers_near(session, input.index) >> input.index % kCopiesInWord & 1) != 0;
    return is_answered ? Status::kDuplicate : Status::kApplied;
  }

  static uint32_t& answers_near(Session& session, uint32_t index) {
    return index < kCopiesInWord ? session.answered : session.annex.answered[index / kCopiesInWord - 1];
  }

  void count_answer(Session& session, uint32_t index) {
    answers_near(session, index) |= 1U << index % kCopiesInWord;
    if (--session.pending == 0 && session.state == kThinking) {
      start_timeout(session, settings_of(session).model_timeout_ms);
    }
  }

  [[gnu::always_inline]] void enter(Session& session, State state, Verdict verdict) {
    const Vars& v = session.vars;
    if (state == kThinking && may_call(session, 1)) {
      call<5>(session, state, 1, verdict,
              {add(v.steps, 1), add(v.attempts, 1), v.failed_tools, v.seen, v.limit != 0 ? 1 : 0});
      start_timeout(session, settings_of(session).model_timeout_ms);
    } else if (state == kActing && may_call(session, v.asked)) {
      call<1>(session, state, v.asked, verdict, {v.steps});
      start_timeout(session, settings_of(session).tool_timeout_ms);
    } else {
      enter_other(session, state, verdict);
    }
  }

  void enter_other(Session& session, State state, Verdict verdict) {
    const Settings& v = settings_of(session);
    session.state = state;
    session.count = session.pending = 0;
    start_timeout(session, kNever);
    if (state == kListening) return outbox_.show(session, verdict);
    if (state == kReserving && may_call(session, 1)) return call<1>(session, state, 1, verdict, {v.reserve});
    if (state != kQueueing && state != kBackingOff) return end(session, verdict);
    const int64_t delay_ms = session.annex.delay_ms;
    start_timeout(session, state == kQueueing ? add(v.backoff_ms / 2, jitter(session, v.backoff_ms))
                                              : add(delay_ms, jitter(session, delay_ms / 2)));
    outbox_.show(session, verdict);
  }

  // Also for a state whose call can't be issued.
  [[gnu::noinline]] void end(Session& session, Verdict verdict) {
    const Vars& v = session.vars;
    session.annex.deadline_ns = kNever;
    verdict.flags |= shm::decision_flag::kResult;
    if (session.state < kDone) {
      const bool is_too_wide = session.state == kActing && v.asked > limits::kCopies;
      session.fault = is_too_wide ? shm::Reason::kTooManyCopies : shm::Reason::kTooManyCalls;
      session.state = kFaulted;
      outbox_.show(session, verdict);
    } else if (session.state == kFailed || session.state == kTooManyTools ||
               session.state == kOutOfToolCalls) {
      const int64_t detail = session.state == kFailed ? v.attempts : v.asked;
      outbox_.show<6>(session, verdict, {v.steps, v.tool_calls, v.tokens, v.cost, v.messages, detail});
    } else {
      outbox_.show<5>(session, verdict, {v.steps, v.tool_calls, v.tokens, v.cost, v.messages});
    }
  }

  static bool may_call(const Session& session, int64_t copies) {
    return copies <= limits::kCopies && session.call != limits::kCalls;
  }

  template <size_t Count>
  [[gnu::always_inline]] void call(Session& session, State state, int64_t copies, Verdict verdict,
                                   const std::array<int64_t, Count>& args) {
    session.state = state;
    session.count = session.pending = static_cast<uint16_t>(copies);
    ++session.call;
    session.answered = 0;
    if (copies > kCopiesInWord) session.annex.answered = {};
    verdict.flags |= shm::decision_flag::kCall;
    outbox_.show(session, verdict, args);
  }

  // The language's `random`, at its first place in a `timeout`.
  [[gnu::cold]] static int64_t jitter(const Session& session, int64_t bound) {
    constexpr std::string_view kPlace = "timeout 0";
    const auto salt = static_cast<int64_t>(XXH3_64bits(kPlace.data(), kPlace.size()));
    return arithmetic::random(bound, salt, session.key, session.history);
  }

  [[nodiscard]] int64_t due_after(int64_t ms) const {
    return ms > kNever / kNsPerMs ? kNever : add(now_ns_, std::max<int64_t>(ms, 1) * kNsPerMs);
  }

  [[gnu::always_inline]] void start_timeout(Session& session, int64_t ms) {
    session.timeout_ns = due_after(ms);
    arm(session, session.timeout_ns);
  }

  // As in the engine, only a due time that is earlier than the one on record costs anything.
  [[gnu::always_inline]] void arm(Session& session, int64_t due_ns) {
    if (due_ns < session.queued_ns) [[unlikely]] {
      enqueue(session, due_ns);
    }
  }

  [[gnu::noinline]] void enqueue(Session& session, int64_t due_ns) {
    session.queued_ns = due_ns;
    timers_.emplace(due_ns, &session);
  }

  Table& table_;
  Outbox& outbox_;
  SharedSettings settings_;
  uint64_t runs_ = 0;
  int64_t now_ns_ = 0;
  std::priority_queue<Timer, std::vector<Timer>, std::greater<>> timers_;
};

}  // namespace agentgpu::perf::handwritten
