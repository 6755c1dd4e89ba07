// A worker of the queue in summarize.toml. Load that program, start as many workers as you like, and open
// some sessions. A worker serves until it is stopped, and the parts that it then holds go to another.
#include <agentgpu/agentgpu.hpp>
#include <array>
#include <iostream>

namespace {

constexpr uint32_t kCapacity = 2;  // One to work on, and one that waits for its turn.

// A real worker calls its model here. After a redelivery it may first look whether the last worker had
// finished: (run, call, index) names this part for good.
int64_t summarize(const agentgpu::Decision& work) {
  std::cout << "run " << work.run << ", call " << work.call << ", part " << work.index
            << ((work.flags & AGENTGPU_REDELIVERED) != 0 ? ", delivered again" : "") << '\n'
            << std::flush;
  return 100 + work.index;
}

void serve(agentgpu::Client& client) {
  const agentgpu::Name summary = client.name("summary");
  const agentgpu::Name words = client.name("words");
  client.submit(agentgpu::serve(client.name("summarizers"), kCapacity));
  for (;;) {
    const agentgpu::Decision decision = client.wait(std::chrono::milliseconds::max()).value();
    if (decision.status == AGENTGPU_REFUSED) {
      std::cerr << "worker: refused: " << agentgpu_reason_text(decision.reason) << '\n';
    } else if ((decision.flags & AGENTGPU_WORK) != 0) {
      const std::array fields{agentgpu::Value{words, summarize(decision)}};
      client.submit(agentgpu::answer(decision, summary, fields));
    }
  }
}

}  // namespace

int main() try {
  agentgpu::Client client;
  serve(client);
} catch (const std::exception& error) {
  std::cerr << "worker: " << error.what() << '\n';
  return 1;
}
