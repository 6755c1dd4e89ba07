// The inputs that wait behind a full ring, in order.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <list>
#include <vector>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::python {

namespace nb = nanobind;

// The inputs of one call, and what they point at. It may be moved, but `values` must not grow.
struct Parcel {
  std::vector<Input> inputs;
  std::vector<nb::object> keys;  // One for each input.
  std::vector<Value> values;
  size_t sent = 0;
};

class Outbox {
 public:
  static constexpr size_t kInputsMax = 1 << 20;  // About 140 MB, with three fields each.

  [[nodiscard]] size_t size() const { return size_; }

  // Throws unless this many more inputs may wait.
  void check_room(size_t inputs) const;

  // What fits goes into the ring, and the rest waits. If these throw, they have taken nothing.
  void send(agentgpu_client* client, const Input& input, nb::handle key);
  // Returns the parcel where it now lies, which holds until the next call.
  const Parcel& send(agentgpu_client* client, Parcel& parcel);

  // Returns 0, or the error that stopped it. A full ring is none.
  int flush(agentgpu_client* client);

  // Before a disconnect: waits until all is in the ring, and drops the decisions that are in the way.
  void drain(Client& client);

 private:
  std::list<Parcel> parcels_;
  size_t size_ = 0;
};

}  // namespace agentgpu::python
