// `tool_loop` for one client behind the product's rings, with no interpreter and no general scheduler.
//
// For an event it does all that the engine must. It has no other program, namespace or worker, and no
// resume or close; it keeps no key's text, and forgets no session.
#pragma once

#include "perf/peers/handwritten/stepper.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::perf::handwritten {

class Server {
 public:
  Server(shm::Segment& segment, uint32_t sessions_max)
      : segment_(segment), table_(sessions_max), outbox_(segment), stepper_(table_, outbox_) {}

  // Returns whether there was anything to do. `clock` is read only after the poll, as the engine's is.
  template <typename Clock>
  bool run_round(Clock clock) {
    __builtin_prefetch(&segment_.inputs.at(head_));  // So that the slot travels along with the tail.
    // Pairs with the release in `Rings::publish_inputs`.
    const uint32_t unread = shm::load(segment_.inputs.tail, std::memory_order_acquire) - head_;
    if (unread > limits::kInputSlots) throw std::runtime_error("the client's tail is rubbish");
    const uint32_t copied = has_room() ? std::min(unread, kSlots) : 0;
    copy_in(copied);
    guess_sessions(copied);

    const int64_t now_ns = clock();
    stepper_.set_time(now_ns);
    uint32_t timers = 0;
    for (; timers < kSlots && next_timer_ns() <= now_ns && has_room(); ++timers) stepper_.fire_timer();
    if (copied + timers == 0) return false;

    head_ += step_all(copied, unread);
    // These pair with the acquires in `Rings::has_room` and `Channel::poll`.
    shm::store(segment_.inputs.head, head_, std::memory_order_release);
    shm::store(segment_.decisions.tail, outbox_.tail(), std::memory_order_release);
    return true;
  }

  [[nodiscard]] int64_t next_timer_ns() const { return stepper_.next_timer_ns(); }

 private:
  static constexpr uint32_t kSlots = 256;  // Of a round, and as many timers.
  static constexpr uint32_t kSessionsAhead = 8;
  static constexpr size_t kLines = sizeof(Session) / 64;
  static constexpr uint32_t kSlotsAhead = 16;
  static constexpr uint32_t kRoomPerSlot = 2;

  // For a whole round's decisions.
  bool has_room() {
    constexpr uint32_t kUsedMax = limits::kDecisionSlots - kRoomPerSlot * (kSlots + 1);
    if (outbox_.tail() - decision_head_ <= kUsedMax) return true;
    // Pairs with the release in `Channel::poll`.
    decision_head_ = shm::load(segment_.decisions.head, std::memory_order_acquire);
    return outbox_.tail() - decision_head_ <= kUsedMax;
  }

  // Only the copy is validated, so the client can't change a slot that was checked.
  void copy_in(uint32_t count) {
    for (uint32_t i = 0; i < count; ++i) {
      if (i + kSlotsAhead < count) __builtin_prefetch(&segment_.inputs.at(head_ + i + kSlotsAhead));
      slots_[i] = segment_.inputs.at(head_ + i);
    }
  }

  // A prefetch that misses the TLB holds up the instructions behind it. In loops this tight many such misses
  // overlap; between steps they would come one by one.
  void guess_sessions(uint32_t count) {
    for (uint32_t i = 0; i < count; ++i) probes_[i] = table_.probe_for(device::key_of(slots_[i]));
    for (uint32_t i = 0; i < count; ++i) table_.prefetch(probes_[i]);
    for (uint32_t i = 0; i < count; ++i) guesses_[i] = table_.guess(probes_[i]);
    for (uint32_t i = 0; i < count; ++i) prefetch(guesses_[i], 0, 1);
  }

  [[gnu::always_inline]] static void prefetch(const Session* session, size_t first_line, size_t end_line) {
    if (session == nullptr) return;
    for (size_t line = first_line; line != end_line; ++line) {
      __builtin_prefetch(reinterpret_cast<const char*>(session) + 64 * line, 1);
    }
  }

  // Returns how many slots it used. An input whose end was not copied is left for the next round.
  [[gnu::flatten]] uint32_t step_all(uint32_t copied, uint32_t unread) {
    uint32_t fetched = 0;
    for (uint32_t i = 0; i < copied;) {
      for (; fetched < std::min(i + kSessionsAhead, copied); ++fetched)
        prefetch(guesses_[fetched], 1, kLines);
      const shm::InputSlot& input = slots_[i];
      Session* const session = guesses_[i];
      const bool is_usual = input.kind == shm::InputKind::kEvent && input.slots == 1 && session != nullptr &&
                            session->key == device::key_of(input);
      if (is_usual) [[likely]] {
        stepper_.event(*session, input);
        ++i;
      } else if (i + input.slots > copied && i + input.slots <= unread && i > 0) {
        return i;
      } else {
        i += step_other(std::span(slots_).subspan(i, copied - i), probes_[i]);
      }
    }
    return copied;
  }

  static bool starts_with_input(std::span<const shm::InputSlot> slots) {
    const shm::InputSlot& first = slots.front();
    if (first.slots == 0 || first.slots > slots.size()) return false;
    for (uint32_t i = 1; i < first.slots; ++i) {
      if (slots[i].kind != shm::InputKind::kContinuation || slots[i].slots != i) return false;
    }
    if (first.kind == shm::InputKind::kInspect) return first.slots >= shm::kInspectSlots;
    return first.kind == shm::InputKind::kOpen || first.kind == shm::InputKind::kEvent;
  }

  // Returns how many slots it used.
  [[gnu::noinline]] uint32_t step_other(std::span<const shm::InputSlot> slots, Table::Probe probe) {
    const shm::InputSlot& input = slots.front();
    if (!starts_with_input(slots)) {
      stepper_.refuse(input, shm::Reason::kMalformed);
      return 1;
    }
    Session* const session = table_.find(device::key_of(input), probe);
    if (input.kind == shm::InputKind::kOpen) {
      stepper_.open(session, input, probe);
    } else if (session == nullptr) {
      stepper_.refuse(input, shm::Reason::kNoSession);
    } else if (input.kind == shm::InputKind::kInspect) {
      stepper_.inspect(*session, input);
    } else {
      stepper_.event(*session, input);
    }
    return input.slots;
  }

  shm::Segment& segment_;
  Table table_;
  Outbox outbox_;
  Stepper stepper_;
  uint32_t head_ = shm::kFirstPosition;
  uint32_t decision_head_ = shm::kFirstPosition;
  alignas(64) std::array<shm::InputSlot, kSlots> slots_{};
  std::array<Table::Probe, kSlots> probes_{};
  std::array<Session*, kSlots> guesses_{};
};

}  // namespace agentgpu::perf::handwritten
