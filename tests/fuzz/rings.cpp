// Whatever some clients write into their memory, another gets right answers, and the journal can be read.
#include "tests/fuzz/hostile_clients.hpp"
#include "tests/fuzz/target.hpp"

namespace agentgpu::fuzz {

// The first byte says whether there is a journal, and under which policy.
void run(std::string_view input) {
  if (input.empty()) return;
  test::SimulatedDisk disk(input.size());
  const auto mode = static_cast<uint8_t>(input[0]);
  run_hostile_clients(input.substr(1), mode % 2 != 0 ? &disk : nullptr,
                      static_cast<shm::Policy::Kind>(mode / 2 % 3));
}

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  for (const std::string& script : hostile_scripts())
    inputs.insert(inputs.end(), {'\0' + script, '\1' + script, '\5' + script});
  return inputs;
}

}  // namespace agentgpu::fuzz
