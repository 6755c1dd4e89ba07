// The stand-in for the CUDA runtime, under kernels that nvcc has compiled. A fault ends its process, so each
// case runs in a child. The GPU check's rehearsal covers the graphs.
#include <doctest/doctest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <functional>
#include <string>

#include "tests/emulator/runtime/context.hpp"
#include "tests/emulator/tests/runtime_kernels.hpp"

namespace agentgpu::emulator {
namespace {

struct Gpu {
  Gpu() {
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaMalloc(reinterpret_cast<void**>(&numbers), 64 * sizeof(int));
    cudaHostRegister(flags.data(), sizeof flags, cudaHostRegisterMapped);
    cudaHostGetDevicePointer(reinterpret_cast<void**>(&device_flags), flags.data(), 0);
  }
  void finish() const {
    while (cudaStreamQuery(stream) == cudaErrorNotReady) {
    }
  }

  cudaStream_t stream = nullptr;
  int* numbers = nullptr;
  std::array<int, 2> flags{};
  int* device_flags = nullptr;
};

// What the child wrote to its standard error, and then "(aborted)" or "(ended)".
std::string outcome_of(const std::function<void(Gpu&)>& use) {
  std::array<int, 2> ends{};
  REQUIRE(::pipe(ends.data()) == 0);
  const pid_t child = ::fork();
  if (child == 0) {
    const rlimit no_core{};
    ::setrlimit(RLIMIT_CORE, &no_core);
    std::signal(SIGABRT, SIG_DFL);
    ::alarm(60);
    ::dup2(ends[1], STDERR_FILENO);
    Gpu gpu;
    use(gpu);
    ::_exit(0);
  }
  ::close(ends[1]);
  std::string text;
  for (char c = 0; ::read(ends[0], &c, 1) == 1;) text += c;
  ::close(ends[0]);
  int status = 0;
  ::waitpid(child, &status, 0);
  return text + (status == 0                                          ? "(ended)"
                 : WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT ? "(aborted)"
                                                                      : "(failed)");
}

TEST_CASE("dynamic shared memory has the size of its launch, within what was reserved and the card has") {
  const auto touch = [](int reserved, size_t launched, unsigned byte) {
    return outcome_of([=](Gpu& gpu) {
      if (reserve_shared(reserved) != cudaSuccess) ::_exit(1);
      launch_touch_shared(byte, launched, gpu.stream);
      gpu.finish();
    });
  };
  CHECK(touch(227 << 10, 100'000, 99'999) == "(ended)");
  CHECK(touch(227 << 10, 100'000, 100'000).c_str() == doctest::Contains("out of bounds"));
  CHECK(touch(99'999, 100'000, 0).c_str() == doctest::Contains("not reserved"));
  CHECK(touch((227 << 10) + 1, 0, 0) == "(failed)");
}

TEST_CASE("a kernel is found in the program, and gets its arguments") {
  CHECK(outcome_of([](Gpu& gpu) {
          launch_count(gpu.numbers, 100, 2, 32, gpu.stream);
          gpu.finish();
          std::array<int, 64> numbers{};
          cudaMemcpyAsync(numbers.data(), gpu.numbers, sizeof numbers, cudaMemcpyDeviceToHost, gpu.stream);
          std::fprintf(stderr, "%d to %d ", numbers.front(), numbers.back());
        }) == "100 to 163 (ended)");
}

TEST_CASE("a kernel runs while the host makes no call") {
  CHECK(outcome_of([](Gpu& gpu) {
          launch_wait(gpu.device_flags, gpu.stream);
          while (std::atomic_ref(gpu.flags[1]) == 0) ::usleep(100);
        }) == "(ended)");
}

TEST_CASE("a kernel's fault ends the process, with the source line") {
  const std::string outcome = outcome_of([](Gpu& gpu) {
    launch_count(gpu.numbers, 0, 1, 65, gpu.stream);
    gpu.finish();
  });
  CHECK(outcome.starts_with("emulated GPU: an access out of bounds: byte 256 of 256 bytes"));
  CHECK(outcome.ends_with("runtime_kernels.cu:8\n(aborted)"));
}

TEST_CASE("a call that would wait for a running kernel ends the process, with the caller's line") {
  void* memory = nullptr;
  int number = 0;
  const std::initializer_list<std::pair<std::string, std::function<void(Gpu&)>>> calls{
      {"cudaMalloc", [&](Gpu&) { cudaMalloc(&memory, 8); }},
      {"cudaFree", [](Gpu& gpu) { cudaFree(gpu.numbers); }},
      {"cudaMemsetAsync", [](Gpu& gpu) { cudaMemsetAsync(gpu.numbers, 0, 4, gpu.stream); }},
      {"cudaMemcpyAsync",
       [&](Gpu& gpu) { cudaMemcpyAsync(gpu.numbers, &number, 4, cudaMemcpyHostToDevice, gpu.stream); }},
      {"cudaHostRegister", [&](Gpu&) { cudaHostRegister(&number, 4, 0); }},
      {"cudaHostUnregister", [](Gpu& gpu) { cudaHostUnregister(gpu.flags.data()); }},
      {"cudaStreamSynchronize", [](Gpu& gpu) { cudaStreamSynchronize(gpu.stream); }},
      {"cudaDeviceReset", [](Gpu&) { cudaDeviceReset(); }},
      {"a launch", [](Gpu& gpu) { launch_count(gpu.numbers, 0, 1, 1, gpu.stream); }}};
  for (const auto& call : calls) {
    const std::string outcome = outcome_of([&](Gpu& gpu) {
      launch_wait(gpu.device_flags, gpu.stream);
      call.second(gpu);
    });
    CAPTURE(outcome);
    CHECK(outcome.starts_with("emulated GPU: " + call.first + " would wait for the running kernel"));
    CHECK(outcome.find("tests/runtime_test.cpp:") != std::string::npos);
    CHECK(outcome.ends_with("(aborted)"));
  }
}

TEST_CASE("where waiting is allowed, such a call returns once the kernels have ended") {
  const std::string outcome = outcome_of([](Gpu& gpu) {
    LockedContext()->options.may_wait = true;
    gpu.flags[0] = 1;
    for (int i = 0; i < 3; ++i) launch_wait(gpu.device_flags, gpu.stream);
    cudaFree(gpu.numbers);
    std::fprintf(stderr, "%d ", gpu.flags[1]);
  });
  CHECK(outcome == "3 (ended)");
}

}  // namespace
}  // namespace agentgpu::emulator
