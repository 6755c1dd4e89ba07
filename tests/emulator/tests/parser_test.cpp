#include <doctest/doctest.h>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/parser/module.hpp"

namespace agentgpu::emulator {
namespace {

Module parse_body(std::string_view body) {
  return parse(fmt::format(".entry k() {{ .reg .b32 %r<4>; .reg .pred %p<2>;\n{} }}", body));
}

TEST_CASE("a module's kernels have their parameters, shared variables and bound on threads") {
  const Module module = parse(R"(
    .version 9.0 // A comment.
    .target sm_90 /* Another,
                     of two lines. */
    .address_size 64
    .global .align 1 .b8 unused[1];
    .shared .align 4 .u32 for_all;
    .visible .entry first(.param .align 8 .b8 shards[7296], .param .u64 .ptr .align 1 pointer)
    .maxntid 512, 1, 1
    .minnctapersm 1
    { .shared .u16 own[3]; ret; }
    .entry second() { ret; })");
  CHECK(module.target == "sm_90");
  const Entry& first = *module.find("first");
  CHECK(first.threads_max == 512);
  CHECK(first.parameters.at(0).bytes == 7296);
  CHECK(first.parameters.at(1).name == "pointer");
  CHECK(first.parameters.at(1).alignment == 8);
  CHECK(first.shared.at(1).bytes == 6);
  CHECK(first.shared.at(1).alignment == 2);
  CHECK(first.statements.at(0).ptx_line == 11);
  CHECK(module.find("second")->shared.size() == 1);
  CHECK(module.find("third") == nullptr);
}

TEST_CASE("operands are registers, numbers, symbols, addresses and lists") {
  const Module module = parse_body(R"(
    @!%p1 any.op %r0|%p0, {%r1, %r2}, [%r3+-8], 0x10U, -1, 017, %tid.x;
    again: .pragma "used_bytes_mask 15"; ld.shared::cta.u32 %r0, [tile]; ret;)");
  const Entry& entry = module.entries.at(0);
  const Statement& any = entry.statements.at(0);
  CHECK(any.opcode == "any.op");
  CHECK((any.guard && any.is_guard_negated));
  CHECK(any.operands.at(0).terms.size() == 2);
  CHECK(any.operands.at(1).terms.at(1).number == 2);
  CHECK((any.operands.at(2).is_address && any.operands.at(2).offset == -8));
  CHECK(any.operands.at(3).terms.at(0).number == 16);
  CHECK(any.operands.at(4).terms.at(0).number == -1);
  CHECK(any.operands.at(5).terms.at(0).number == 15);
  CHECK(any.operands.at(6).terms.at(0).symbol == "%tid.x");
  CHECK(entry.labels.at("again") == 1);
  CHECK(entry.statements.at(1).text == "ld.shared::cta.u32 %r0, [tile]");
  CHECK(entry.statements.at(1).used_bytes == 15);
  CHECK(entry.statements.at(2).used_bytes == 0xFFFF);
}

TEST_CASE("a register in braces hides one of the same name, until they close") {
  const Module module = parse_body("a %p1; { .reg .pred %p1; b %p1; } c %p1; d %p2;");
  const auto term = [&](size_t i) {
    return module.entries.at(0).statements.at(i).operands.at(0).terms.at(0);
  };
  CHECK(term(1).number != term(0).number);
  CHECK(term(2).number == term(0).number);
  CHECK(term(3).kind == Term::Kind::kSymbol);
}

TEST_CASE("an inlined statement has the lines of all its callers, and its function's name") {
  const Module module = parse(R"(.entry k() {
      .loc 1 10 3
      .loc 2 20 5, function_name $name, inlined_at 1 10 3
      .loc 1 11 3
      .loc 2 20 5, function_name $name, inlined_at 1 11 3
      .loc 2 30 1, function_name $name, inlined_at 2 20 5
      ret; }
    .file 1 "kernel.cu"
    .file 2 "team.cuh"
    .section .debug_str { $name:
      .b8 95,90,49
      .b8 102,118,0 })");
  const Statement& statement = module.entries.at(0).statements.at(0);
  CHECK(module.describe(statement) ==
        "  PTX line 7: ret\n    at team.cuh:30\n    at team.cuh:20\n    at kernel.cu:11");
  CHECK(module.function_of(module.frames_of(statement).front()) == "f()");
}

TEST_CASE("what is not understood is refused with its line") {
  CHECK_THROWS_WITH(parse_body(".local .b8 stack[8];"), "PTX line 2: unknown directive `.local`");
  CHECK_THROWS_WITH(parse_body("mov.b32 %r0, 0f3F800000;"),
                    "PTX line 2: expected an integer, not `0f3F800000`");
  CHECK_THROWS_WITH(parse_body("add.u32 %r0 %r1;"), "PTX line 2: expected `;`, not `%r1`");
  CHECK_THROWS_WITH(parse_body("a: ret; a: ret;"), "PTX line 2: a second label `a`");
  CHECK_THROWS_WITH(parse(".func f() { ret; }"), "PTX line 1: expected `.entry`, not `.func`");
}

TEST_CASE("a module that is cut anywhere is parsed or refused") {
  const std::string text = R"(.file 1 "a" /* b */ .entry k(.param .u64 p) { .reg .b32 %r<2>; .loc 1 2 3
    l: @%r0 ld.v2.u32 {%r0, %r1}, [p+8]; } .section .debug_str { s: .b8 1,0 })";
  size_t refused = 0;
  for (size_t size = 0; size < text.size(); ++size) {
    try {
      parse(text.substr(0, size));
    } catch (const Fault&) {
      ++refused;
    }
  }
  CHECK(refused > text.size() / 2);
}

}  // namespace
}  // namespace agentgpu::emulator
