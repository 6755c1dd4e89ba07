// A lease records which worker holds one copy of a queued call.
#pragma once

#include <cstdint>

#include "device/sessions/session.hpp"

namespace agentgpu::device {

// One copy of a queued call, from when a worker is sent it until that worker's answer has counted.
struct Lease {
  shm::Key key;
  uint64_t run;  // 0 if the lease is free.
  uint32_t call;
  uint32_t worker;  // A port's handle. If that client has gone, the lease waits for another.
  uint16_t index;
  Queue queue;
  // Of the worker's capacity: one until it replies, whatever comes of that. More if it has yet to reply
  // to the same copy of earlier runs of the key.
  uint16_t places;
  Space space;
  uint32_t next;  // In its bucket, or among the free ones.
  Links links;
};

}  // namespace agentgpu::device
