// The decisions of one poll, or some of them, with no Python object for each.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

#include "python/native/decision.hpp"
#include "python/native/link.hpp"

namespace agentgpu::python {

struct Batch {
  std::shared_ptr<Link> link;
  std::shared_ptr<const std::vector<Record>> polled;  // Keeps `records` alive.
  std::vector<const Record*> records;
};

void bind_batch(nb::module_& module);

}  // namespace agentgpu::python
