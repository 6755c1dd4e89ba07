// Runs a target without libFuzzer: on the files named, on its seeds, and on a few fixed mutations of those.
#include <fstream>
#include <random>
#include <span>
#include <sstream>

#include "tests/fuzz/target.hpp"

namespace agentgpu::fuzz {
namespace {

constexpr int kMutationsPerSeed = 8;

// Flushed, so that the last line names the input that crashed.
void run_labelled(const std::string& label, std::string_view input) {
  std::puts(label.c_str());
  std::fflush(stdout);
  run(input);
}

void run_file(const char* path) {
  const std::ifstream file(path);
  require(file.is_open(), "each argument is a readable file");
  run_labelled(path, (std::ostringstream() << file.rdbuf()).str());
}

void run_seeds() {
  std::mt19937 random;
  int number = 0;
  for (const std::string& seed : seeds()) {
    const std::string label = "seed " + std::to_string(++number);
    run_labelled(label, seed);
    for (int i = 1; i <= kMutationsPerSeed; ++i) {
      std::string mutated = seed;
      mutated[random() % seed.size()] = static_cast<char>(random());
      run_labelled(label + ", mutation " + std::to_string(i), mutated);
    }
  }
}

}  // namespace
}  // namespace agentgpu::fuzz

int main(int argc, char** argv) {
  for (const char* path : std::span(argv + 1, argv + argc)) agentgpu::fuzz::run_file(path);
  agentgpu::fuzz::run_seeds();
}
