// libFuzzer's way into a target.
#include <sys/prctl.h>

#include <cstdint>
#include <filesystem>
#include <fstream>

#include "tests/fuzz/target.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-non-const-parameter): the signatures are
// libFuzzer's.

// Puts the seeds into the corpus, if the first argument is that folder.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  ::prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);  // Each input gets a new engine, and would clear its huge pages.
  if (*argc < 2 || !std::filesystem::is_directory((*argv)[1])) return 0;
  const std::filesystem::path corpus = (*argv)[1];
  int number = 0;
  for (const std::string& seed : agentgpu::fuzz::seeds()) {
    std::ofstream(corpus / ("seed-" + std::to_string(++number))) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t count) {
  agentgpu::fuzz::run({reinterpret_cast<const char*>(bytes), count});
  return 0;
}

// NOLINTEND(readability-identifier-naming, readability-non-const-parameter)
