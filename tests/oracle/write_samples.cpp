// write_samples FILE...
//
// The build runs this. It writes one sample program to each file, to be compiled into the oracle's engines.
#include <fmt/core.h>

#include <exception>
#include <fstream>

#include "tests/oracle/program_generator.hpp"
#include "tests/oracle/sharing_programs.hpp"

int main(int argc, char** argv) try {
  std::vector<oracle::Program> samples = oracle::sample_programs();
  for (const oracle::Program& program : oracle::sharing_samples()) samples.push_back(program);
  if (argc - 1 != std::ssize(samples)) throw std::runtime_error(fmt::format("name {} files", samples.size()));
  for (const oracle::Program& program : samples) {
    std::ofstream file(*++argv, std::ios::binary);
    file << oracle::to_toml(program) << std::flush;
    if (!file) throw std::runtime_error(fmt::format("can't write {}", *argv));
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
