// Each case is worked out from the instruction's definition in the PTX ISA.
#include "tests/emulator/tests/harness.hpp"

namespace agentgpu::emulator {
namespace {

struct Sum {
  const char* opcode;
  std::vector<int64_t> inputs;
  int64_t result;
  uint32_t bits = 32;  // Of the result.
};

// Once with the same values in all lanes, and once with others in lane 1, since those take different paths.
void check_sums(std::initializer_list<Sum> sums) {
  for (const Sum& sum : sums) {
    for (const char* const other : {"", "@%p0 mov.b64 %rd1, 1;"}) {
      std::string body = "setp.eq.u32 %p0, %t, 1;";
      std::string operands;
      for (size_t i = 1; i <= sum.inputs.size(); ++i) {
        body += fmt::format("mov.b64 %rd{}, {};", i, sum.inputs[i - 1]);
        operands += fmt::format(", %rd{}", i);
      }
      body += fmt::format("{} {} %rd0{}; st.b{} [%own], %rd0;", other, sum.opcode, operands, sum.bits);
      CAPTURE(body);
      CHECK(Harness().run(body, 32).at(0) ==
            (static_cast<uint64_t>(sum.result) & ~uint64_t{0} >> (64 - sum.bits)));
    }
  }
}

constexpr int64_t kRubbish = int64_t{0x5A5A} << 40;  // Above a narrow type, where it must not count.

TEST_CASE("sums and products wrap") {
  check_sums({{"add.s32", {INT32_MAX, 1}, INT32_MIN},
              {"add.s16", {0xFFFF, 2}, 1, 16},
              {"sub.s64", {INT64_MIN, 1}, INT64_MAX, 64},
              {"neg.s32", {5}, -5},
              {"abs.s32", {0xFFFF'FFFB}, 5},
              {"abs.s64", {INT64_MIN}, INT64_MIN, 64},
              {"mul.lo.s32", {0x10000, 0x10001}, 0x10000},
              {"mad.lo.s64", {-3, 4, 2}, -10, 64},
              {"mul.wide.s32", {0xFFFF'FFFF, 2}, -2, 64},
              {"mul.wide.u32", {0xFFFF'FFFF | kRubbish, 2}, 0x1'FFFF'FFFE, 64},
              {"mul.wide.u16", {0xFFFF, 0xFFFF}, 0xFFFE'0001},
              {"mad.wide.s32", {-1, 8, 100}, 92, 64},
              {"mul.hi.u16", {0xFFFF, 0xFFFF}, 0xFFFE, 16},
              {"mul.hi.s32", {-1, 1}, -1},
              {"mul.hi.u32", {-1, 4}, 3},
              {"mul.hi.u64", {-1, -1}, -2, 64},
              {"mul.hi.s64", {-1, -1}, 0, 64},
              {"mul.hi.s64", {INT64_MIN, 2}, -1, 64}});
}

TEST_CASE("each lane's carry or borrow passes to the next word") {
  const auto third_word = [](const char* name, int64_t a, uint32_t lane) {
    return Harness()
        .run(fmt::format("cvt.u64.u32 %rd0, %t; {0}.cc.s64 %rd0, {1}, %rd0; {0}c.cc.s64 %rd0, {1}, 0;"
                         "{0}c.u64 %rd0, 7, 2; st.b64 [%own], %rd0;",
                         name, a),
             32)
        .at(lane);
  };
  CHECK(third_word("add", -1, 0) == 9);
  CHECK(third_word("add", -1, 1) == 10);
  CHECK(third_word("sub", 0, 0) == 5);
  CHECK(third_word("sub", 0, 1) == 4);
}

TEST_CASE("a quotient is rounded towards zero, and one that is not defined is a fault") {
  check_sums({{"div.s64", {-7, 2}, -3, 64},
              {"rem.s64", {-7, 2}, -1, 64},
              {"div.u32", {-7, 2}, 0x7FFF'FFFC},
              {"rem.u32", {7 | kRubbish, 4}, 3}});
  check_faults("div.u32 %r0, 1, %t;", "a division by zero");
  check_faults("rem.s64 %rd0, 0x8000000000000000, -1;", "a division that overflows");
}

TEST_CASE("comparisons go by their type's sign and width") {
  check_sums({{"min.s32", {-1, 1}, -1},
              {"min.u32", {-1, 1}, 1},
              {"max.s16", {0x8000, 1}, 1, 16},
              {"max.u64", {-1, 1}, -1, 64},
              {"setp.lt.s32", {-1, 0}, 1},
              {"setp.lt.u32", {-1, 0}, 0},
              {"setp.le.s64", {2, 2}, 1},
              {"setp.gt.u16", {0x1'0000, 0}, 0},
              {"setp.ge.s16", {0x8000, 0}, 0},
              {"setp.eq.b32", {3 | kRubbish, 3}, 1},
              {"setp.ne.s64", {3 | kRubbish, 3}, 1},
              {"selp.b32", {4, 5, 1}, 4},
              {"selp.u64", {4, 5, 0}, 5, 64}});
}

TEST_CASE("bits and predicates") {
  check_sums({{"and.b32", {12, 10}, 8},
              {"or.b64", {12, 10}, 14, 64},
              {"xor.b16", {12, 10}, 6, 16},
              {"not.b32", {0}, -1},
              {"mov.pred", {-1}, 1},
              {"not.pred", {1}, 0},
              {"and.pred", {1, 0}, 0},
              {"or.pred", {1, 0}, 1},
              {"xor.pred", {1, 1}, 0},
              {"clz.b64", {1}, 63},
              {"clz.b32", {kRubbish}, 32},
              {"popc.b32", {0xF0 | kRubbish}, 4}});
}

TEST_CASE("a shift by the width or more moves every bit out") {
  check_sums({{"shl.b32", {1, 31}, INT32_MIN},
              {"shl.b32", {1, 32}, 0},
              {"shl.b64", {1, 64}, 0, 64},
              {"shl.b64", {1, 1 | kRubbish}, 2, 64},
              {"shr.u32", {INT32_MIN, 31}, 1},
              {"shr.b32", {-1, 32}, 0},
              {"shr.u64", {-1, 64}, 0, 64},
              {"shr.s32", {0x8000'0000, 4}, 0xF800'0000},
              {"shr.s64", {-2, 200}, -1, 64}});
}

TEST_CASE("fields of bits") {
  check_sums({{"bfe.u32", {0xABCD, 4, 8}, 0xBC},
              {"bfe.u32", {-1, 28, 8}, 0xF},
              {"bfe.u32", {-1, 0x104, 0}, 0},
              {"bfi.b32", {0xFF, 0xA000, 4, 4}, 0xA0F0},
              {"bfi.b32", {0xFF, 7, 40, 4}, 7},
              {"bfi.b64", {1, 2, 32, 32}, 0x1'0000'0002, 64},
              {"bfi.b64", {-1, 0, 0, 255}, -1, 64},
              {"bmsk.clamp.b32", {1, 2}, 6},
              {"bmsk.clamp.b32", {4, 40}, 0xFFFF'FFF0},
              {"bmsk.clamp.b32", {32, 1}, 0},
              {"bmsk.clamp.b32", {3, 0}, 0},
              {"shf.l.wrap.b32", {0xAB00'0000, 0x0012'3456, 8}, 0x1234'56AB},
              {"shf.l.wrap.b32", {1, 2, 32}, 2},
              {"prmt.b32", {0x3322'1100, 0x7766'5544, 0x7410}, 0x7744'1100},
              {"prmt.b32", {0x0080'7FFF, 0, 0xBA98}, 0x00FF'00FF}});
}

TEST_CASE("a conversion extends by its source's sign") {
  check_sums({{"cvt.s64.s32", {0xFFFF'FFFF}, -1, 64},
              {"cvt.u64.u32", {-1}, 0xFFFF'FFFF, 64},
              {"cvt.u64.s16", {0x8000}, -0x8000, 64},
              {"cvt.s32.u8", {0x1FF}, 0xFF},
              {"cvt.u16.u64", {0x1'2345}, 0x2345}});
}

TEST_CASE("a move packs and unpacks with the low half first") {
  const auto words = Harness().run(R"(
    mov.b64 %rd0, {1, 2}; st.b64 [%dev], %rd0;
    mov.b32 {%r0, %r1}, 0x00040003; st.v2.b32 [%dev+8], {%r0, %r1};)");
  CHECK(words[0] == 0x2'0000'0001);
  CHECK(words[1] == 0x4'0000'0003);
}

TEST_CASE(
    "an instruction, qualifier or operand that is not known is refused by name, even if it never runs") {
  for (const char* const opcode : {"fma.rn.f32", "add.sat.s32", "bfe.s32", "ld.local.u32", "atom.inc.u32",
                                   "ld.cv.u32", "fence.sys.global"})
    check_faults(fmt::format("ret; {} %r0, %r1, %r2;", opcode),
                 fmt::format("unknown instruction `{}`", opcode).c_str());
  check_faults("mov.u32 %r0, %smid;", "unknown operand `%smid`");
  check_faults("add.u32 %r0, %r1;", "unknown operands for `add.u32`");
  check_faults("bar.sync 1;", "only barrier 0");
  check_faults("bra nowhere;", "unknown operands for `bra`");
}

}  // namespace
}  // namespace agentgpu::emulator
