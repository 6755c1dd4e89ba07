// Python's `StoreConnection`: batches of requests as lists of tuples. Its callers see that one thread uses
// it.
#pragma once

#include <nanobind/nanobind.h>

namespace agentgpu::python {

void bind_store(nanobind::module_& module);

}  // namespace agentgpu::python
