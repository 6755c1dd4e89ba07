// A way to take a task's sessions through their epochs.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "perf/mechanisms/oracle.hpp"

namespace agentgpu::mechanisms {

// This machine or this build can't run a mechanism, which is no fault of either.
struct Skip : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Mechanism {
 public:
  virtual ~Mechanism() = default;

  // Outside its trial, a mechanism keeps neither a core nor the GPU busy.
  virtual void begin_trial() {}
  virtual void end_trial() {}

  virtual void reset() = 0;
  // The timed part. It returns once the host knows that the last epoch is over.
  virtual void run() = 0;
  virtual const Sessions& result() = 0;

  // Of the last run, if their number is a finding. Otherwise 0.
  [[nodiscard]] virtual uint32_t launches() const { return 0; }
};

// A mechanism as the catalog lists it.
struct Entry {
  std::string name;
  std::string_view engine;
  Predicate predicate;
  // The task outlives what this makes.
  std::function<std::unique_ptr<Mechanism>(const Task&)> make;
};

}  // namespace agentgpu::mechanisms
