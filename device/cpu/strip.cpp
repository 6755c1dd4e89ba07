#include "device/cpu/strip.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "device/cpu/vectors.hpp"
#include "device/rules/interpreter.hpp"

namespace agentgpu::device {
namespace {

using bytecode::Instruction;
using bytecode::Operand;

// For fewer steps than this, moving their vars into columns and back costs more than it saves.
constexpr int kLanesMin = 3;

// By operand. Only vars have a bit.
constexpr auto kPairBits = [] {
  std::array<uint64_t, Operand::kConstantStart> bits{};
  for (uint32_t var = 0; var < limits::kVars; ++var) bits[var] = uint64_t{1} << var / 2;
  return bits;
}();

// Steps that start in one state with one route. Their vars are copied into columns beside the frames', and
// each instruction is carried out for all of them, but stored only for those that are on its path.
template <typename Vectors>
class VectorRunner {
 public:
  using Vector = Vectors::Signed;

  explicit VectorRunner(Strip& strip) : strip_(strip), columns_(strip.columns) {}

  [[nodiscard]] LaneSet with_progress(int64_t progress) const {
    const Vector* const words = column(Operand::kFrameStart + bytecode::kProgress);
    return passing([&](uint32_t v) { return words[v] == progress; });
  }

  void run(LaneSet lanes, RuleProgress progress) {
    const StateEntry& state = strip_.tables.states[progress.state];
    rows_.fill(no_row_.data());
    load_columns(lanes, Operand::kSettingStart, state.setting_count,
                 [&](Session& session) { return settings_of(strip_.pools, session); });
    load_columns(lanes, 0, state.var_count, [](Session& session) { return session.words(); });

    written_pairs_ = 0;
    const Interpreter<VectorRunner> interpreter(strip_.tables, *this, strip_.keeps_trail);
    for (wait(interpreter.start(progress), lanes); waiting_count_ > 0;) interpreter.follow(resume());

    each_used_vector(lanes, [&](uint32_t v, Rows rows) {
      for (uint64_t rest = written_pairs_; rest != 0; rest &= rest - 1) {
        const size_t var = size_t{2} * static_cast<uint32_t>(std::countr_zero(rest));
        const Vector* const in = column(var) + v;
        Vectors::store(rows, var, in[0], in[kVectors]);
      }
    });
  }

  // The rest is what `Interpreter` asks of its lanes; see `ScalarRunner`.
  static Vector add(Vector a, Vector b) {
    const auto sum = Vector(Bits(a) + Bits(b));
    return ((a ^ sum) & (b ^ sum)) < 0 ? extreme(a) : sum;
  }
  static Vector subtract(Vector a, Vector b) {
    const auto difference = Vector(Bits(a) - Bits(b));
    return ((a ^ b) & (a ^ difference)) < 0 ? extreme(a) : difference;
  }

  void move(const Path& path, Instruction instruction) {
    const Vector* const a = value(path, instruction.a, 0);
    store(place(instruction.out), [&](uint32_t v) { return a[v]; });
  }
  void move_if(const Path& path, Instruction instruction) {
    const Vector* const a = value(path, instruction.a, 0);
    const Vector* const b = value(path, instruction.b, 1);
    Vector* const out = place(instruction.out);
    store(out, [&](uint32_t v) { return a[v] != 0 ? b[v] : out[v]; });
  }
  template <typename Operation>
  void compute(const Path& path, Instruction instruction, Operation operation) {
    const Vector* const a = value(path, instruction.a, 0);
    const Vector* const b = value(path, instruction.b, 1);
    store(place(instruction.out), [&](uint32_t v) { return operation(a[v], b[v]); });
  }
  template <typename Operation>
  void compute_singly(const Path& path, Instruction instruction, Operation operation) {
    const auto* const a = reinterpret_cast<const int64_t*>(value(path, instruction.a, 0));
    const auto* const b = reinterpret_cast<const int64_t*>(value(path, instruction.b, 1));
    auto* const out = reinterpret_cast<int64_t*>(place(instruction.out));
    each_lane(live_,
              [&](uint32_t lane) { out[lane] = operation(a[lane], b[lane], strip_.steps[lane]->session()); });
  }
  template <typename Test>
  bool require(const Path& path, Instruction instruction, Test holds) {
    const Vector* const a = value(path, instruction.a, 0);
    const Vector* const b = value(path, instruction.b, 1);
    const LaneSet passed = live_ & passing([&](uint32_t v) { return holds(a[v], b[v]); });
    if (passed != 0 && passed != live_) {
      Path other = path;
      other.next = path.routine + instruction.out.bits;
      wait(other, std::exchange(live_, passed) & ~passed);
    }
    return passed != 0;
  }
  void fill(uint32_t word, int64_t number) {
    store(column(Operand::kFrameStart + word), [&](uint32_t) { return Vector{} + number; });
  }
  void end(RuleProgress progress) {
    fill(bytecode::kProgress, progress.to_word());
    strip_.endings[strip_.ending_count++] = {live_, progress};
  }
  // Others may be on their way to the same routine.
  bool put_off(const Path& path) {
    if (waiting_count_ == 0) return false;
    wait(path, live_);
    return true;
  }

 private:
  using Bits = Vectors::Unsigned;
  using Rows = Vectors::Rows;

  static constexpr uint32_t kWidth = Vectors::kWidth;
  static constexpr uint32_t kVectors = kStripMax / kWidth;
  static_assert(limits::kVars % 2 == 0 && limits::kVars / 2 <= 64);

  struct Waiting {
    Path path;
    LaneSet lanes;
  };

  static Vector extreme(Vector sign) { return sign < 0 ? INT64_MIN : INT64_MAX; }

  template <typename Action>
  static void each_vector(Action action) {
#pragma GCC unroll 8
    for (uint32_t v = 0; v < kVectors; ++v) action(v);
  }

  template <typename Test>
  static LaneSet passing(Test holds) {
    LaneSet lanes = 0;
    each_vector([&](uint32_t v) { lanes |= Vectors::bits_of(Vector(holds(v))) << v * kWidth; });
    return lanes;
  }

  template <typename Result>
  void store(Vector* out, Result result) const {
    const LaneSet live = live_;
    each_vector([&](uint32_t v) { Vectors::choose(out[v], result(v), live, v * kWidth); });
  }

  // They are numbered as operands are.
  [[nodiscard]] Vector* column(size_t number) const {
    return reinterpret_cast<Vector*>(columns_ + number * kStripMax);
  }
  Vector* place(Operand operand) {
    written_pairs_ |= kPairBits[operand.bits];
    return column(operand.bits);
  }
  [[nodiscard]] const Vector* value(const Path& path, Operand operand, uint32_t side) const {
    if (operand.bits < Operand::kConstantStart) return column(operand.bits);
    // A few columns keep the constants that were used last, which are mostly 0 and 1.
    const int64_t constant = path.routine[operand.offset()];
    Vector* const copies = column(Operand::kConstantStart + 2 * (constant & 3) + side);
    if (copies[0][0] != constant) each_vector([&](uint32_t v) { copies[v] = Vector{} + constant; });
    return copies;
  }

  void wait(const Path& path, LaneSet lanes) {
    for (Waiting& other : std::span(waiting_).first(waiting_count_)) {
      if (other.path != path) continue;
      other.lanes |= lanes;
      return;
    }
    waiting_[waiting_count_++] = {path, lanes};
  }

  // Those that are furthest behind go first, and so can catch up with others.
  Path resume() {
    Waiting& first = *std::ranges::min_element(std::span(waiting_).first(waiting_count_), {},
                                               [](const Waiting& one) { return one.path.rules; });
    live_ = first.lanes;
    return std::exchange(first, waiting_[--waiting_count_]).path;
  }

  // Words move in pairs, since that is the unit of a record's size. It leaves the lanes' rows in `rows_`.
  template <typename RowOf>
  void load_columns(LaneSet lanes, size_t first, size_t count, RowOf row_of) {
    each_lane(lanes, [&](uint32_t lane) { rows_[lane] = row_of(strip_.steps[lane]->session()); });
    each_used_vector(lanes, [&](uint32_t v, Rows rows) {
      Vector* out = column(first) + v;
#pragma GCC unroll 2
      for (size_t word = 0; word < count; word += 2, out += 2 * kVectors)
        Vectors::load(rows, word, out[0], out[kVectors]);
    });
  }

  template <typename Action>
  void each_used_vector(LaneSet lanes, Action action) const {
    for (uint32_t v = 0; v < kVectors; ++v) {
      if ((lanes >> v * kWidth) % (1U << kWidth) == 0) continue;
      Rows rows;
      for (uint32_t i = 0; i < kWidth; ++i) rows[i] = rows_[v * kWidth + i];
      action(v, rows);
    }
  }

  Strip& strip_;
  int64_t* columns_;
  LaneSet live_ = 0;
  uint64_t written_pairs_ = 0;
  uint32_t waiting_count_ = 0;
  std::array<Waiting, kStripMax> waiting_;  // No lane is in two.
  std::array<int64_t*, kStripMax> rows_;
  alignas(16) std::array<int64_t, limits::kVars> no_row_;  // For the lanes that take no part.
};

[[gnu::noinline]] void run_alone(Strip& strip, uint32_t lane) {
  Session& session = strip.steps[lane]->session();
  ScalarRunner<kStripMax>::run(strip.tables, strip.frame(lane), session, settings_of(strip.pools, session),
                               strip.keeps_trail);
}

template <typename Vectors>
void run_strip(Strip& strip) {
  VectorRunner<Vectors> runner(strip);
  for (LaneSet rest = strip.lanes; rest != 0;) {
    const int64_t progress = strip.frame(std::countr_zero(rest))[bytecode::kProgress];
    const LaneSet lanes = rest & runner.with_progress(progress);
    rest &= ~lanes;
    if (std::popcount(lanes) >= kLanesMin) {
      runner.run(lanes, RuleProgress::from_word(progress));
    } else {
      each_lane(lanes, [&](uint32_t lane) { run_alone(strip, lane); });
    }
  }
}

[[gnu::flatten]] void run_baseline(Strip& strip) { run_strip<NarrowVectors>(strip); }

#ifdef __x86_64__
[[gnu::flatten, gnu::target("avx2,bmi,bmi2")]] void run_avx2(Strip& strip) { run_strip<Avx2Vectors>(strip); }

[[gnu::flatten, gnu::target("avx512dq,avx512vl,avx512bw,bmi,bmi2")]] void run_avx512(Strip& strip) {
  run_strip<Avx512Vectors>(strip);
}
#endif

}  // namespace

std::span<const VectorUnit> vector_units() {
#ifdef __x86_64__
  static constexpr std::array<VectorUnit, 3> kUnits{run_avx512, run_avx2, run_baseline};
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  // Processors from before VBMI2 lower their clock for vectors this wide, which would slow all the rest.
  const bool has_avx512 = __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2");
  return std::span(kUnits).last(!has_avx2 ? 1 : has_avx512 ? 3 : 2);
#else
  static constexpr std::array<VectorUnit, 1> kUnits{run_baseline};
  return kUnits;
#endif
}

}  // namespace agentgpu::device
