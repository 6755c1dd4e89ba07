// Runs the programs in examples/.
#include <doctest/doctest.h>

#include <array>
#include <cstdio>

#include "agentgpu/agentgpu.hpp"
#include "program/presets.hpp"
#include "tests/daemon/support/fixture.hpp"

namespace agentgpu::test {
namespace {

std::string output_of(const char* program, const DaemonDir& dir) {
  std::array<int, 2> ends{};
  REQUIRE(::pipe(ends.data()) == 0);
  const shm::Descriptor reader(ends[0]);
  const pid_t child = spawn([&] {
    ::dup2(ends[1], STDOUT_FILENO);
    ::setenv("AGENTGPU_SOCKET", dir.socket().c_str(), 1);  // NOLINT(concurrency-mt-unsafe): one thread.
    return ::execl(program, program, nullptr);
  });
  ::close(ends[1]);
  CHECK(wait_for(child) == 0);
  std::string output(4096, '\0');
  output.resize(shm::checked(::read(reader.get(), output.data(), output.size()), "read"));
  return output;
}

TEST_CASE("the examples run, and run again") {
  in_both_modes([](const DaemonDir& dir) {
    const Daemon daemon(dir);
    load("tool_loop", program::preset("tool_loop").value(), dir.socket());
    for (int i = 0; i < 2; ++i) {
      CHECK(output_of(ONE_AGENT, dir)
                .ends_with("call 5: call_model\ndone: steps=3 tool_calls=2 tokens=360 cost=0 messages=0\n"));
      CHECK(output_of(MANY_AGENTS, dir) == "done: 800\nout_of_steps: 200\n");
    }
  });
}

}  // namespace
}  // namespace agentgpu::test
