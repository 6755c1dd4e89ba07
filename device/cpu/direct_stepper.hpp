// For a team of one thread: steps the plain events of compiled programs straight from their slots, before the
// round's waves. Such a step is so short that a wave's bookkeeping would cost as much again.
//
// It takes only a session's first input of the round. The events are sorted by name, so that branches go the
// same way for many in a row. Whatever it does not take, or finds unusual, is deferred to the waves.
#pragma once

#include <bit>
#include <span>

#include "device/cpu/session_prefetch.hpp"
#include "device/observe/route_counters.hpp"
#include "device/queues/queues.hpp"
#include "device/round/stepper.hpp"

namespace agentgpu::device {

template <typename Team>
class DirectStepper {
 public:
  using Origin = SessionTable<Team>::Origin;

  DirectStepper(const Shard& shard, bool is_recorded)
      : shard_(shard),
        scratch_(*shard.scratch),
        direct_(scratch_.direct),
        is_recorded_(is_recorded),
        is_on_(shard.cohorts == nullptr) {}  // The ledger knows only the waves' cohorts.

  // These three are called for the round's steps in order.
  //
  // Takes the slots from `i` on, and returns the first that it can't.
  [[nodiscard]] uint32_t take(uint32_t i, uint32_t end, const Origin& origin) {
    // Admission may yet cut short the window of a namespace with long rules.
    if (!is_on_ || shard_.tables.spaces[origin.space].step_work > kUsualWork) return i;
    const SessionTable<Team> table(shard_);
    for (; i < end; ++i) {
      const shm::InputSlot& input = scratch_.slots[i];
      Guess& guess = scratch_.guesses[i];
      if (input.kind != shm::InputKind::kEvent || input.slots != 1 || is_seen(guess.hash)) [[unlikely]]
        break;
      guess.hint = table.hint(guess.hash);
      if (guess.hint.record == nullptr) [[unlikely]]
        break;
      guess.sender = origin.sender;
      guess.window = static_cast<uint16_t>(origin.window);
      see(guess.hash);
      const uint32_t list = input.name % DirectSteps::kLists;
      direct_.lists[list][list_sizes_[list]++] = static_cast<uint16_t>(i);
    }
    return i;
  }

  void start_and_defer(uint32_t i, Step::Kind kind, const Origin& origin) {
    Guess& guess = scratch_.guesses[i];
    const SessionTable<Team> table(shard_);
    guess.hint = kind != Step::Kind::kSkip ? table.hint(guess.hash) : Hint{};
    table.fill_step(scratch_.steps[i], scratch_.slots[i], kind, origin, guess.hash, guess.hint);
    if (kind != Step::Kind::kSkip) defer(i);
    if (guess.hint.record != nullptr) direct_.others[other_count_++] = static_cast<uint16_t>(i);
  }

  void defer(uint32_t i) {
    const uint64_t hash = scratch_.guesses[i].hash = scratch_.steps[i].hash;
    // `Order` leaves a session's inputs past kWaves in the ring, with all that follow. Those must not run
    // here.
    if (is_seen(hash) && ++repeats_ == Team::kWaves) is_on_ = false;
    see(hash);
    deferred_[i / 64] |= uint64_t{1} << i % 64;
  }

  // Steps what it has taken. Returns the deferred steps, in order.
  std::span<const uint16_t> run(uint32_t steps) {
    forget_seen(steps);
    uint16_t* end = direct_.order.data();
    for (uint32_t list = 0; list < DirectSteps::kLists; ++list) {
      if (list_sizes_[list] > 0) end = std::copy_n(direct_.lists[list].data(), list_sizes_[list], end);
    }
    if (const std::span<const uint16_t> taken(direct_.order.data(), end); !taken.empty()) {
      is_recorded_ ? step_all<true>(taken) : step_all<false>(taken);
      count_cohorts();
    }
    SessionPrefetcher<Team>(shard_).fetch_whole(std::span(direct_.others).first(other_count_));
    return list_deferred();
  }

 private:
  using Frame = Stepper<Team>::Frame;

  // Where an event of some name leads from some state. The next event mostly has the same two.
  struct Routing {
    uint64_t state_and_name = ~uint64_t{0};
    const EventEntry* event = nullptr;
    Route route = 0;  // 0 unless it is compiled.
    uint32_t program = 0;
    uint32_t compiled_route = 0;
    uint32_t first_state = 0;
  };

  // Sessions that `Order` takes for one have the same bit.
  [[nodiscard]] uint64_t& word_of(uint64_t hash) const {
    return direct_.seen[(hash >> 39) % direct_.seen.size()];
  }
  static uint64_t bit_of(uint64_t hash) { return uint64_t{1} << (hash >> 33) % 64; }
  [[nodiscard]] bool is_seen(uint64_t hash) const { return (word_of(hash) & bit_of(hash)) != 0; }
  void see(uint64_t hash) const { word_of(hash) |= bit_of(hash); }

  void forget_seen(uint32_t steps) const {
    if (steps > direct_.seen.size() / 8) return direct_.seen.fill(0);
    for (uint32_t i = 0; i < steps; ++i) word_of(scratch_.guesses[i].hash) = 0;
  }

  template <bool IsRecorded>
  [[gnu::noinline, gnu::flatten]] void step_all(std::span<const uint16_t> taken) {
    constexpr size_t kBurst = SessionPrefetcher<Team>::kBurst;
    const auto burst_at = [&](size_t first) {
      return taken.subspan(std::min(first, taken.size()))
          .first(std::min(kBurst, taken.size() - std::min(first, taken.size())));
    };
    const SessionPrefetcher<Team> prefetcher(shard_);
    prefetcher.fetch_records(burst_at(0));
    Routing routing;
    for (size_t first = 0; first < taken.size(); first += kBurst) {
      prefetcher.fetch_records(burst_at(first + kBurst));
      for (const uint32_t i : burst_at(first)) {
        if (!try_step<IsRecorded>(i, routing)) [[unlikely]]
          give_up(i);
      }
    }
  }

  void fill_step(Step& step, uint32_t i) const {
    const Guess& guess = scratch_.guesses[i];
    SessionTable<Team>::fill_step(step, scratch_.slots[i], Step::Kind::kEvent,
                                  {guess.window, guess.sender->space, guess.sender}, guess.hash, guess.hint);
  }

  void give_up(uint32_t i) {
    fill_step(scratch_.steps[i], i);
    deferred_[i / 64] |= uint64_t{1} << i % 64;
  }

  [[gnu::noinline]] void reroute(Routing& routing, uint32_t state, const shm::InputSlot& input) {
    const TablesView& tables = shard_.tables;
    const StateEntry& from = tables.states[state];
    routing = {.state_and_name = uint64_t{state} << 16 | input.name};
    if (from.compiled_program == 0) return;
    Step step{};
    step.state = state;
    Transition<Team>::route_event(tables, step, input);
    routing = {routing.state_and_name,
               step.event,
               step.route,
               from.compiled_program,
               tables.compiled_routes[step.route],
               from.first_state};
    direct_.routes[route_count_++] = step.route;
  }

  // If it returns false, it has changed nothing.
  template <bool IsRecorded>
  bool try_step(uint32_t i, Routing& routing) {
    Step step;  // It never reaches memory, unless the step turns out to need a real one.
    fill_step(step, i);
    const shm::InputSlot& input = *step.input;
    Session& session = step.session();
    if (!session.is_named(key_of(input), step.space)) [[unlikely]]
      return false;
    const uint32_t from = step.state = session.state;
    if ((uint64_t{from} << 16 | input.name) != routing.state_and_name) [[unlikely]]
      reroute(routing, from, input);
    step.event = routing.event;
    Registers registers;
    PlainStep<Team> plain(shard_);
    if (routing.route == 0 || !plain.begin(step, registers)) [[unlikely]]
      return false;

    mark<Mark::kCompiledRoute>();
    mark<Mark::kDirectStep>();
    ++direct_.steps_by_route[routing.route];
    Frame frame(scratch_.frames.data());
    if constexpr (IsRecorded) {
      StepRecorder<Team>(shard_).prepare(step, i);
      registers.store<bytecode::kFirstField, bytecode::kFirstArg>(frame);
    }
    const auto note_rule = [&](uint32_t moves, int64_t rank) {
      if (IsRecorded && moves < bytecode::kTrailRules) frame[bytecode::kFirstRule + moves] = rank;
    };
    // It is inlined wherever the rules can end, and `state` is a constant in each place.
    const auto end = [&](RuleProgress progress, const StateEntry& state) {
      progress.state += routing.first_state;
      const bool is_finished = plain.finish(step, registers, progress, state);
      if (!is_finished) registers.store_results(frame, state);
      if (!is_finished || IsRecorded) frame[bytecode::kProgress] = progress.to_word();
      return is_finished;
    };
    const bool is_finished =
        compiled::run(routing.program, routing.compiled_route, from - routing.first_state, session,
                      settings_of(shard_.pools, session), registers, note_rule, end);
    if (!is_finished || IsRecorded) conclude(i, routing, frame, is_finished);
    return true;
  }

  // With all that a wave would leave for its end.
  [[gnu::noinline]] void conclude(uint32_t i, const Routing& routing, Frame frame, bool is_finished) const {
    Step& step = scratch_.steps[i];
    fill_step(step, i);
    step.state = static_cast<uint32_t>(routing.state_and_name >> 16);
    step.event = routing.event;
    step.route = routing.route;
    step.outcome =
        is_finished ? RuleProgress::from_word(frame[bytecode::kProgress]).outcome : Outcome::kNoMatch;
    Stepper<Team>(shard_, is_recorded_).conclude(step, frame, is_finished);
    SessionLists<Team>(shard_).apply_updates();
    if (std::exchange(shard_.state->serial_step_count, 0) > 0) Queues<Team>(shard_).follow(step, *step.input);
  }

  void count_cohorts() const {
    for (const Route route : std::span(direct_.routes).first(route_count_)) {
      if (const uint32_t size = std::exchange(direct_.steps_by_route[route], 0); size > 0)
        count_cohort<Team>(shard_, route, size);
    }
  }

  [[nodiscard]] std::span<const uint16_t> list_deferred() const {
    uint16_t* end = direct_.order.data();
    for (uint32_t word = 0; word < deferred_.size(); ++word) {
      for (uint64_t bits = deferred_[word]; bits != 0; bits &= bits - 1) {
        const uint32_t i = 64 * word + std::countr_zero(bits);
        *end++ = static_cast<uint16_t>(i);
      }
    }
    return {direct_.order.data(), end};
  }

  const Shard& shard_;
  Scratch& scratch_;
  DirectSteps& direct_;
  bool is_recorded_;
  bool is_on_;
  uint32_t other_count_ = 0;
  uint32_t route_count_ = 0;
  uint32_t repeats_ = 0;  // Deferred steps whose session may have had an earlier one.
  std::array<uint32_t, DirectSteps::kLists> list_sizes_{};
  std::array<uint64_t, Team::kSteps / 64> deferred_{};  // A bit for each step.
};

}  // namespace agentgpu::device
