// `tool_loop` for one client behind the product's rings, with no interpreter and no general scheduler.
//
// For an event it does all that the engine must. It has no other program, namespace or worker, and no
// resume. It keeps no key's text, and forgets a session only when it is closed.
#pragma once

#include "perf/peers/handwritten/order.hpp"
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
    const uint32_t copied = copy_in(has_room() ? std::min(unread, kSlots) : 0, unread);
    guess_sessions(copied);

    const int64_t now_ns = clock();
    stepper_.set_time(now_ns);
    uint32_t timers = 0;
    for (; timers < kSlots && next_timer_ns() <= now_ns && has_room(); ++timers) stepper_.fire_timer();
    if (copied + timers == 0) return false;

    step_all(copied);
    head_ += copied;
    // These pair with the acquires in `Rings::has_room` and `Channel::poll`.
    shm::store(segment_.inputs.head, head_, std::memory_order_release);
    shm::store(segment_.decisions.tail, outbox_.tail(), std::memory_order_release);
    return true;
  }

  [[nodiscard]] int64_t next_timer_ns() const { return stepper_.next_timer_ns(); }

 private:
  static constexpr uint32_t kSlots = Order::kSlots;  // Of a round, and as many timers.
  static constexpr uint32_t kSessionsAhead = 16;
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

  // Only the copy is validated, so the client can't change a slot that was checked. Returns how many slots
  // count: an input whose end was not copied is left for the next round.
  uint32_t copy_in(uint32_t count, uint32_t unread) {
    for (uint32_t i = 0; i < count; ++i) {
      if (i + kSlotsAhead < unread) __builtin_prefetch(&segment_.inputs.at(head_ + i + kSlotsAhead));
      slots_[i] = segment_.inputs.at(head_ + i);
      probes_[i] = table_.probe_for(device::key_of(slots_[i]));
    }
    if (count == unread || count == 0) return count;
    uint32_t last = count - 1;
    while (last > 0 && slots_[last].kind == shm::InputKind::kContinuation) --last;
    return last > 0 && last + slots_[last].slots > count ? last : count;
  }

  // A prefetch that misses the TLB holds up the instructions behind it. In loops this tight many such misses
  // overlap; between steps they would come one by one.
  void guess_sessions(uint32_t count) {
    for (uint32_t i = 0; i < count; ++i) table_.prefetch(probes_[i]);
    order_.sort({slots_.data(), count});
    for (uint32_t k = 0; k < count; ++k) guesses_[k] = &table_.guess(probes_[order_[k]]);
    prefetch_sessions(0, count);
  }

  [[gnu::always_inline]] void prefetch_sessions(uint32_t first, uint32_t count) const {
    for (uint32_t k = first; k < std::min(first + kSessionsAhead, count); ++k) {
      for (size_t byte = 0; byte < kUsualBytes; byte += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(guesses_[k]) + byte, 1);
    }
  }

  [[gnu::flatten]] void step_all(uint32_t count) {
    uint32_t other_end = 0;  // Of the last input of several slots.
    for (uint32_t k = 0; k < count; ++k) {
      if (k % kSessionsAhead == 0) prefetch_sessions(k + kSessionsAhead, count);
      const uint32_t i = order_[k];
      const shm::InputSlot& input = slots_[i];
      Session& session = *guesses_[k];
      const bool is_found = session.run != 0 && session.key == device::key_of(input);
      if (is_found && Order::is_short_event(input)) [[likely]] {
        stepper_.event(session, input);
      } else if (is_found && input.kind == shm::InputKind::kClose && input.slots == 1) {
        stepper_.close(session, input, probes_[i]);
      } else if (input.kind != shm::InputKind::kContinuation || i >= other_end) {
        const uint32_t used = step_other(std::span(slots_).subspan(i, count - i), probes_[i]);
        if (used > 1) other_end = i + used;
      }
    }
  }

  static bool starts_with_input(std::span<const shm::InputSlot> slots) {
    const shm::InputSlot& first = slots.front();
    if (first.slots == 0 || first.slots > slots.size()) return false;
    for (uint32_t i = 1; i < first.slots; ++i) {
      if (slots[i].kind != shm::InputKind::kContinuation || slots[i].slots != i) return false;
    }
    if (first.kind == shm::InputKind::kInspect) return first.slots >= shm::kInspectSlots;
    return first.kind == shm::InputKind::kOpen || first.kind == shm::InputKind::kEvent ||
           first.kind == shm::InputKind::kClose;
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
    } else if (input.kind == shm::InputKind::kClose) {
      stepper_.close(*session, input, probe);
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
  std::array<Session*, kSlots> guesses_{};  // In the order of the steps.
  Order order_;
};

}  // namespace agentgpu::perf::handwritten
