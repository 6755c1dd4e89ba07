// A round's units of work: a window of slots from each port, and a step for each input or timer.
#pragma once

#include <cstdint>
#include <type_traits>

#include "device/cuda/shared_memory.hpp"
#include "device/round/port.hpp"
#include "device/rules/frame.hpp"
#include "device/sessions/session.hpp"

namespace agentgpu::device {

// The part of a round that comes from one port.
struct Window {
  uint16_t port;
  Space space;
  uint32_t wanted_slots;
  uint32_t first;  // Steps [first, copied_end) are copies of its slots,
  uint32_t copied_end;
  uint32_t end;  // and those before `end` run. The rest stay in the ring.
};
inline constexpr uint16_t kTimerWindow = limits::kClients;  // Also for events that have waited.

// One input or timer on its way through a round.
struct Step {
  enum class Kind : uint8_t {
    kSkip,
    kOpen,
    kEvent,
    kResume,
    kClose,
    kInspect,
    kServe,
    kList,
    kWatch,
    kMalformed,
    kTimer,
    kDisown,
    kIdle,
    kRelease  // Only brings out its session's waiting event.
  };
  // What one lane must see to after the wave.
  enum FollowUp : uint8_t { kRelist = 1, kSerial = 2 };
  static constexpr uint16_t kNone = 0xFFFF;

  // At `ref`, unless that is kNoRef. Until the step is resolved, the two are a guess, and this may be null.
  Session* record;
  const shm::InputSlot* input;  // All of its slots.
  Port* sender;
  const EventEntry* event;
  uint64_t hash;
  Ref ref;
  uint32_t state;  // Its session's, before the step.
  uint16_t window;
  uint16_t successor;  // The round's next step for the same session.
  uint16_t follow_ups;
  Route route;
  shm::Name subject;  // The name at fault in a refusal, or which timer has fired.
  Kind kind;
  Space space;
  bool is_first;  // For its session, in this round.
  Outcome outcome;
  shm::Status status;
  shm::Reason reason;

  [[nodiscard]] AGENTGPU_LANE Session& session() const { return in_device_memory(*record); }
};
static_assert(sizeof(Step) == 64 && std::has_unique_object_representations_v<Step>,
              "a copy reads no padding");

// The numbers of a round's steps, where a span would list every one.
struct AllSteps {
  [[nodiscard]] constexpr uint32_t size() const { return count; }
  constexpr uint32_t operator[](uint32_t k) const { return k; }

  uint32_t count;
};

}  // namespace agentgpu::device
