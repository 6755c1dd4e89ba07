// What a connection to the relay says after kRelay. The relay passes notices about keys from announcers,
// which carry out runs, to watchers, within a namespace. It stores nothing.
//
// Announcers are told which keys are watched, so a key that nobody watches costs them no frame.
// python/agentgpu/_link/relay.py is the other end.
#pragma once

#include <cstdint>

namespace agentgpu::shm {

enum class Notice : uint8_t {
  // From a watcher. The relay passes it to every announcer, and only then echoes it. So what an announcer
  // does after the echo, it does with this frame in its socket.
  kWatch = 1,
  kUnwatch,  // From a watcher. Announcers get it when the key's last watcher has gone.
  kFull,     // In place of the echo of a kWatch.
  kListed,   // To a new announcer, after a kWatch for each watched key.
  // From an announcer to the key's watchers. The relay sends it without a key if they may have missed any.
  kChanged,
  kDelta,   // The same, with data. A watcher that is behind doesn't get it.
  kGoodbye  // From an announcer that has announced all that it did.
};

// The key and the data follow.
struct NoticeHead {
  Notice notice;
  uint8_t key_bytes;
  uint16_t data_bytes;
};
static_assert(sizeof(NoticeHead) == 4);

}  // namespace agentgpu::shm
