// Translates a program's verified bytecode to a C++ function, with a statement for each instruction.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "program/program.hpp"

namespace agentgpu::program {

// The parameters of every such function, and the same as arguments. `route` is a number from `routes`, and
// states are counted from the program's first. It calls `note_rule(moves, rank)` for each rule that it runs.
// It returns `end(progress, shape)`, where `shape` is a constant `StateEntry` with the last state's counts
// and flags.
inline constexpr std::string_view kCppParameters =
    "uint32_t route, uint32_t state, Session& session, [[maybe_unused]] const int64_t* settings,\n"
    "    Registers& frame, NoteRule note_rule, End end";
inline constexpr std::string_view kCppArguments = "route, state, session, settings, frame, note_rule, end";

// `routes` has a number for each routine.
std::string cpp_function(const Program& program, std::string_view name, std::span<const uint16_t> routes);

std::string cpp_literal(int64_t number);

}  // namespace agentgpu::program
