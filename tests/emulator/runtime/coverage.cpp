#include "tests/emulator/runtime/coverage.hpp"

#include <fstream>
#include <nlohmann/json.hpp>

#include "tests/emulator/fault.hpp"

namespace agentgpu::emulator {

void write_coverage(const Program& program, const std::filesystem::path& file) {
  const Module& module = program.module;
  std::string statements;
  std::map<std::string_view, std::map<uint32_t, bool>> lines;
  for (size_t i = 0; i < program.has_run.size(); ++i) {
    const Statement& statement = program.entry.statements[i];
    if (statement.opcode == "trap") continue;  // Of an assertion.
    statements += program.has_run[i] != 0 ? '1' : '0';
    for (const Frame& frame : module.frames_of(statement)) {
      if (frame.line != 0) lines[module.files.at(frame.file)][frame.line] |= program.has_run[i] != 0;
    }
  }
  const bool has_assertions = statements.size() < program.has_run.size();
  std::ofstream out(file);
  out << nlohmann::json{{"kernel", program.entry.name},
                        {"target", module.target},
                        {"has_assertions", has_assertions},
                        {"statements", statements},
                        {"lines", lines}};
  if (!out.flush()) throw Fault("cannot write {}", file.string());
}

}  // namespace agentgpu::emulator
