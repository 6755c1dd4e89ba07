// compile_routes FOLDER PROGRAM.toml...
//
// The build runs this. It writes the programs' routes as C++ for the engines, and their signatures for the
// linker.
#include <fmt/format.h>
#include <fmt/ostream.h>

#include <algorithm>
#include <cerrno>
#include <exception>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <system_error>

#include "program/compile.hpp"
#include "program/native/cpp_writer.hpp"
#include "program/native/signature.hpp"

namespace agentgpu::program {
namespace {

constexpr size_t kProgramsMax = UINT8_MAX;
constexpr size_t kRoutinesMax = UINT16_MAX;

struct Built {
  Program program;
  std::vector<int64_t> signature;
  std::vector<uint16_t> routes;
};

std::string read_file(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::system_error(errno, std::generic_category(), "can't read " + path);
  return (std::ostringstream() << file.rdbuf()).str();
}

// A write that fails throws.
std::ofstream create_file(const std::filesystem::path& path) {
  std::ofstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("can't create " + path.string());
  file.exceptions(std::ios::badbit | std::ios::failbit);
  return file;
}

// Programs with one signature are built once.
std::vector<Built> build(std::span<char*> paths) {
  std::vector<Built> all;
  std::map<std::vector<int64_t>, uint16_t> route_numbers;
  for (const char* const path : paths) {
    Built built{compile(read_file(path), path), {}, {}};
    built.signature = signature_of(built.program);
    if (std::ranges::find(all, built.signature, &Built::signature) != all.end()) continue;
    for (const Routine& routine : built.program.routines)
      built.routes.push_back(route_numbers.try_emplace(routine.words, route_numbers.size()).first->second);
    all.push_back(std::move(built));
    if (all.size() > kProgramsMax || route_numbers.size() > kRoutinesMax) {
      throw std::runtime_error(
          fmt::format("{}: a build compiles at most {} programs, with {} routines in all", path, kProgramsMax,
                      kRoutinesMax));
    }
  }
  return all;
}

void write_routes(const std::vector<Built>& all, const std::filesystem::path& path) {
  std::ofstream out = create_file(path);
  fmt::print(out,
             "// Written by compile_routes.\n#pragma once\n"
             "#pragma GCC system_header  // A rule may compare a var with itself, which is no mistake of the "
             "build's.\n\n"
             "#include \"device/rules/registers.hpp\"\n#include \"device/sessions/session.hpp\"\n\n"
             "namespace agentgpu::device::compiled {{\n");
  std::string cases;
  for (size_t number = 1; const Built& built : all) {
    const std::string name = fmt::format("run_{}", number);
    fmt::print(out, "\n// {:?}\n{}", built.program.name, cpp_function(built.program, name, built.routes));
    const std::string label = number == all.size() ? "default" : fmt::format("case {}", number);
    cases += fmt::format("    {}: return {}({});\n", label, name, kCppArguments);
    ++number;
  }
  fmt::print(out,
             "\ntemplate <typename NoteRule, typename End>\nAGENTGPU_LANE auto run(uint32_t program, {}) {{\n"
             "  switch (program) {{\n{}  }}\n}}\n\n}}  // namespace agentgpu::device::compiled\n",
             kCppParameters, cases);
  out.close();
}

void write_signatures(const std::vector<Built>& all, const std::filesystem::path& path) {
  std::ofstream out = create_file(path);
  fmt::print(out, "// Written by compile_routes.\n");
  std::string entries;
  for (size_t number = 1; const Built& built : all) {
    fmt::print(out, "constexpr int64_t kSignature{}[] = {{\n", number);
    for (const int64_t word : built.signature) fmt::print(out, "  {},\n", cpp_literal(word));
    fmt::print(out, "}};\nconstexpr uint16_t kRoutes{}[] = {{{}}};\n", number, fmt::join(built.routes, ", "));
    entries += fmt::format("  CompiledProgram{{{0}, kSignature{0}, kRoutes{0}}},\n", number++);
  }
  fmt::print(out, "constexpr std::array kCompiledPrograms{{\n{}}};\n", entries);
  out.close();
}

}  // namespace
}  // namespace agentgpu::program

int main(int argc, char** argv) try {
  using namespace agentgpu::program;  // NOLINT(google-build-using-namespace)
  if (argc < 3) throw std::runtime_error("usage: compile_routes FOLDER PROGRAM.toml...");
  const std::filesystem::path folder = argv[1];
  const std::vector<Built> all = build(std::span(argv, argc).subspan(2));
  std::filesystem::create_directories(folder);
  write_routes(all, folder / "compiled_routes.hpp");
  write_signatures(all, folder / "compiled_programs.inc");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
