// Whatever some clients write into their memory, another gets right answers, and the journal can be read.
#include "tests/fuzz/rogues.hpp"
#include "tests/fuzz/target.hpp"

namespace agentgpu::fuzz {

// The first byte says whether there is a journal.
void run(std::string_view input) {
  if (input.empty()) return;
  test::SimulatedDisk disk(input.size());
  play_rogues(input.substr(1), input[0] % 2 != 0 ? &disk : nullptr);
}

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  for (const std::string& script : rogue_scripts())
    inputs.insert(inputs.end(), {'\0' + script, '\1' + script});
  return inputs;
}

}  // namespace agentgpu::fuzz
