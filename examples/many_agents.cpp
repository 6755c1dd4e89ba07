// A thousand tool_loop sessions at once, from C++. Start agentgpud and run
// `agentgpuctl load tool_loop` first.
#include <unistd.h>

#include <agentgpu/agentgpu.hpp>
#include <array>
#include <iostream>
#include <map>
#include <vector>

namespace {

constexpr uint32_t kAgents = 1000;

std::map<std::string_view, int> run_agents(agentgpu::Client& client) {
  const agentgpu::Name call_model = client.name("call_model");
  const agentgpu::Name step = client.name("step");
  const agentgpu::Name reply = client.name("reply");
  const agentgpu::Name result = client.name("result");
  const std::array budget{agentgpu::Value{client.name("max_steps"), 8}};
  const std::array two_tools{agentgpu::Value{client.name("tool_calls"), 2}};

  std::vector<std::string> keys(kAgents);  // An open points at its key until it is submitted.
  std::vector<agentgpu::Input> outbox;
  for (uint32_t agent = 0; agent < kAgents; ++agent) {
    keys[agent] = "example/" + std::to_string(::getpid()) + "/" + std::to_string(agent);
    outbox.push_back(agentgpu::open(keys[agent], client.name("tool_loop"), budget));
    outbox.back().tag = agent;
  }

  std::map<std::string_view, int> endings;
  std::array<agentgpu::Decision, 256> buffer;
  for (uint32_t running = kAgents; running > 0;) {
    outbox.erase(outbox.begin(), outbox.begin() + static_cast<ptrdiff_t>(client.submit(outbox)));
    for (const agentgpu::Decision& decision : client.wait(buffer, std::chrono::seconds(1))) {
      if (decision.status == AGENTGPU_REFUSED)
        throw std::runtime_error(agentgpu_reason_text(decision.reason));
      if ((decision.flags & AGENTGPU_FINAL) != 0) {
        ++endings[client.text(decision.state)];
        --running;
      } else if (decision.effect == call_model) {
        // A real agent calls its model here. Agent n wants tools for n % 10 steps, and then answers.
        const bool wants_tools = agentgpu::value_of(decision, step) <= decision.tag % 10;
        outbox.push_back(wants_tools ? agentgpu::answer(decision, reply, two_tools)
                                     : agentgpu::answer(decision, reply));
      } else {
        for (uint32_t i = 0; i < decision.count; ++i)
          outbox.push_back(agentgpu::answer(decision, result, {}, i));
      }
    }
  }
  return endings;
}

}  // namespace

int main() try {
  agentgpu::Client client;
  for (const auto& [state, count] : run_agents(client)) std::cout << state << ": " << count << '\n';
} catch (const std::exception& error) {
  std::cerr << "many_agents: " << error.what() << '\n';
  return 1;
}
