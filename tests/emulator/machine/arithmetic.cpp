#include "tests/emulator/machine/arithmetic.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <map>
#include <string>
#include <type_traits>
#include <utility>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/machine/address.hpp"

namespace agentgpu::emulator {
namespace {

// Each instruction is a function for one lane. Its parameters' types say which bits of the registers count.

template <typename T>
constexpr uint32_t kBits = 8 * sizeof(T);
template <typename T>
using Widest = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;

// Low bits don't depend on high ones here, so one function serves every type.
uint64_t add(uint64_t a, uint64_t b) { return a + b; }
uint64_t subtract(uint64_t a, uint64_t b) { return a - b; }
uint64_t multiply_low(uint64_t a, uint64_t b) { return a * b; }
uint64_t multiply_add_low(uint64_t a, uint64_t b, uint64_t c) { return a * b + c; }
uint64_t negate(uint64_t a) { return 0 - a; }
uint64_t select(uint64_t a, uint64_t b, bool first) { return first ? a : b; }

template <typename T>
T move(T a) {
  return a;
}
template <typename T>
T absolute(T a) {
  return a < 0 ? static_cast<T>(negate(static_cast<uint64_t>(a))) : a;
}
template <typename T>
T bit_and(T a, T b) {
  return a & b;
}
template <typename T>
T bit_or(T a, T b) {
  return a | b;
}
template <typename T>
T bit_xor(T a, T b) {
  return a ^ b;
}
uint64_t bit_not(uint64_t a) { return ~a; }
bool logical_not(bool a) { return !a; }

template <typename To, typename From>
To convert(From a) {
  return static_cast<To>(a);
}

template <typename T, typename Test>
bool compare(T a, T b) {
  return Test()(a, b);
}
template <typename T>
T minimum(T a, T b) {
  return std::min(a, b);
}
template <typename T>
T maximum(T a, T b) {
  return std::max(a, b);
}

template <typename T>
Widest<T> multiply_wide(T a, T b) {
  return Widest<T>{a} * b;
}
template <typename T>
uint64_t multiply_add_wide(T a, T b, uint64_t c) {
  return multiply_wide(a, b) + c;
}
template <typename T>
uint64_t multiply_high(T a, T b) {
  if constexpr (sizeof(T) < 8) {
    return multiply_wide(a, b) >> kBits<T>;
  } else {
    using Wide = std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>;
    return static_cast<uint64_t>(Wide{a} * b >> 64);
  }
}

template <typename T>
void require_divisible(T a, T b) {
  if (b == 0) throw Fault("a division by zero");
  if (std::cmp_equal(b, -1) && a == std::numeric_limits<T>::min()) throw Fault("a division that overflows");
}
template <typename T>
T divide(T a, T b) {
  require_divisible(a, b);
  return static_cast<T>(a / b);
}
template <typename T>
T remainder(T a, T b) {
  require_divisible(a, b);
  return static_cast<T>(a % b);
}

// A shift by the type's width or more moves every bit out.
uint64_t shift_left(uint64_t a, uint32_t count) { return count < 64 ? a << count : 0; }
template <typename T>
Widest<T> shift_right(T a, uint32_t count) {
  return count < 64 || std::is_signed_v<T> ? Widest<T>{a} >> std::min(count, 63U) : 0;
}

uint64_t field_mask(uint32_t position, uint32_t length) {
  return shift_left(shift_left(1, length) - 1, position);
}
uint64_t insert_field(uint64_t field, uint64_t base, uint8_t position, uint8_t length) {
  const uint64_t mask = field_mask(position, length);
  return (base & ~mask) | (shift_left(field, position) & mask);
}
template <typename T>
uint64_t extract_field(T a, uint8_t position, uint8_t length) {
  return shift_right(a, position) & field_mask(0, length);
}

template <typename T>
uint32_t leading_zeros(T a) {
  return std::countl_zero(a);
}
template <typename T>
uint32_t count_ones(T a) {
  return std::popcount(a);
}

// The upper half of the two, after a shift to the left.
uint32_t funnel_left(uint32_t low, uint32_t high, uint32_t bits) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) << bits % 32 >> 32);
}

// Each 4 bits of the selector pick one of the 8 bytes, or with their top bit, that byte's sign.
uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (uint32_t i = 0; i < 4; ++i, selector >>= 4) {
    const auto byte = static_cast<int8_t>(bytes >> 8 * (selector & 7));
    result |= uint32_t{static_cast<uint8_t>((selector & 8) != 0 ? byte >> 7 : byte)} << 8 * i;
  }
  return result;
}

template <typename Half>
uint64_t pack(Half low, Half high) {
  return uint64_t{high} << kBits<Half> | low;
}
template <typename Half>
Half upper_half(uint64_t a) {
  return static_cast<Half>(a >> kBits<Half>);
}

// The rest makes instructions of those functions.

template <auto Function, size_t Output = 0, typename = std::decay_t<decltype(Function)>>
struct Lanewise;

template <auto Function, size_t Output, typename Result, typename... Inputs>
struct Lanewise<Function, Output, Result (*)(Inputs...)> {
  static constexpr uint32_t kInputs = sizeof...(Inputs);

  static void run(Registers& registers, const Instruction& instruction, Lanes lanes) {
    run(registers, instruction, lanes, std::index_sequence_for<Inputs...>());
  }

 private:
  static uint64_t apply(auto... values) {
    return static_cast<uint64_t>(Function(static_cast<Inputs>(values)...));
  }

  template <size_t... I>
  static void run(Registers& registers, const Instruction& instruction, Lanes lanes,
                  std::index_sequence<I...>) {
    const Register output = instruction.outputs[Output];
    if ((registers.is_common(instruction.inputs[I], lanes) && ...))
      return registers.set_common(output, lanes, apply(registers.common(instruction.inputs[I])...));
    const std::array inputs{&registers.read(instruction.inputs[I])...};
    Values& results = registers.write(output, lanes);
    each_lane(lanes, [&](uint32_t lane) { results[lane] = apply((*inputs[I])[lane]...); });
  }
};

template <auto Function>
constexpr Arithmetic kLanewise{Lanewise<Function>::run, Lanewise<Function>::kInputs};

template <typename Half>
void unpack(Registers& registers, const Instruction& instruction, Lanes lanes) {
  Lanewise<move<Half>, 0>::run(registers, instruction, lanes);
  Lanewise<upper_half<Half>, 1>::run(registers, instruction, lanes);
}

// The inputs are copied, since either output may be one of them.
template <typename Operation, bool ReadsCarry, bool WritesCarry>
void with_carry(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const Values a = registers.read(instruction.inputs[0]);
  const Values b = registers.read(instruction.inputs[1]);
  const Values carries = ReadsCarry ? registers.read(instruction.inputs[2]) : Values{};
  for (uint32_t output = 0; output < (WritesCarry ? 2 : 1); ++output) {
    Values& results = registers.write(instruction.outputs[output], lanes);
    each_lane(lanes, [&](uint32_t lane) {
      const __uint128_t exact = Operation()(__uint128_t{a[lane]}, __uint128_t{b[lane]} + carries[lane]);
      results[lane] = static_cast<uint64_t>(output == 0 ? exact : exact >> 64 & 1);
    });
  }
}

template <typename Operation, bool ReadsCarry, bool WritesCarry>
constexpr Arithmetic kWithCarry{with_carry<Operation, ReadsCarry, WritesCarry>, 2, 1, ReadsCarry,
                                WritesCarry};

template <typename T>
std::string suffix_of() {
  return fmt::format(".{}{}", std::is_signed_v<T> ? 's' : 'u', kBits<T>);
}

template <typename... Types>
void for_types(auto define) {
  (define.template operator()<Types>(), ...);
}

using Table = std::map<std::string, Arithmetic, std::less<>>;

template <typename T>
void define_integer(Table& table) {
  const auto define = [&](const char* name, Arithmetic arithmetic) {
    table[name + suffix_of<T>()] = arithmetic;
  };
  define("mov", kLanewise<move<uint64_t>>);
  define("selp", kLanewise<select>);
  define("add", kLanewise<add>);
  define("sub", kLanewise<subtract>);
  define("mul.lo", kLanewise<multiply_low>);
  define("mul.hi", kLanewise<multiply_high<T>>);
  define("mad.lo", kLanewise<multiply_add_low>);
  define("div", kLanewise<divide<T>>);
  define("rem", kLanewise<remainder<T>>);
  define("min", kLanewise<minimum<T>>);
  define("max", kLanewise<maximum<T>>);
  define("shr", kLanewise<shift_right<T>>);
  define("setp.eq", kLanewise<compare<T, std::equal_to<>>>);
  define("setp.ne", kLanewise<compare<T, std::not_equal_to<>>>);
  define("setp.lt", kLanewise<compare<T, std::less<>>>);
  define("setp.le", kLanewise<compare<T, std::less_equal<>>>);
  define("setp.gt", kLanewise<compare<T, std::greater<>>>);
  define("setp.ge", kLanewise<compare<T, std::greater_equal<>>>);
  if constexpr (std::is_signed_v<T>) {
    define("neg", kLanewise<negate>);
    define("abs", kLanewise<absolute<T>>);
  }
  if constexpr (sizeof(T) < 8) {
    define("mul.wide", kLanewise<multiply_wide<T>>);
    define("mad.wide", kLanewise<multiply_add_wide<T>>);
  } else {
    define("add.cc", kWithCarry<std::plus<>, false, true>);
    define("addc", kWithCarry<std::plus<>, true, false>);
    define("addc.cc", kWithCarry<std::plus<>, true, true>);
    define("sub.cc", kWithCarry<std::minus<>, false, true>);
    define("subc", kWithCarry<std::minus<>, true, false>);
    define("subc.cc", kWithCarry<std::minus<>, true, true>);
  }
}

template <typename T>
void define_bits(Table& table) {
  const std::string bits = fmt::format(".b{}", kBits<T>);
  for (const char* name : {"mov", "selp", "shr", "setp.eq", "setp.ne"})
    table[name + bits] = table.at(name + suffix_of<T>());
  table["and" + bits] = kLanewise<bit_and<uint64_t>>;
  table["or" + bits] = kLanewise<bit_or<uint64_t>>;
  table["xor" + bits] = kLanewise<bit_xor<uint64_t>>;
  table["not" + bits] = kLanewise<bit_not>;
  table["shl" + bits] = kLanewise<shift_left>;
  if constexpr (sizeof(T) >= 4) {
    table["bfi" + bits] = kLanewise<insert_field>;
    table["clz" + bits] = kLanewise<leading_zeros<T>>;
    table["popc" + bits] = kLanewise<count_ones<T>>;
    table["bfe" + suffix_of<T>()] = kLanewise<extract_field<T>>;
  }
}

void define_conversions(Table& table) {
  const auto for_integers = [](auto define) {
    for_types<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>(define);
  };
  for_integers([&]<typename To>() {
    for_integers([&]<typename From>() {
      table["cvt" + suffix_of<To>() + suffix_of<From>()] = kLanewise<convert<To, From>>;
    });
  });
}

Table make_table() {
  Table table{{"mov.pred", kLanewise<move<bool>>},
              {"and.pred", kLanewise<bit_and<bool>>},
              {"or.pred", kLanewise<bit_or<bool>>},
              {"xor.pred", kLanewise<bit_xor<bool>>},
              {"not.pred", kLanewise<logical_not>},
              {"bmsk.clamp.b32", kLanewise<field_mask>},
              {"shf.l.wrap.b32", kLanewise<funnel_left>},
              {"prmt.b32", kLanewise<permute>},
              {"pack.b32", kLanewise<pack<uint16_t>>},
              {"pack.b64", kLanewise<pack<uint32_t>>},
              {"unpack.b32", {unpack<uint16_t>, 1, 2}},
              {"unpack.b64", {unpack<uint32_t>, 1, 2}},
              {"cvta.shared.u64", kLanewise<generic_of_shared>},
              {"cvta.to.shared.u64", kLanewise<move<uint32_t>>},
              {"cvta.global.u64", kLanewise<move<uint64_t>>},
              {"cvta.to.global.u64", kLanewise<move<uint64_t>>}};
  for_types<int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>(
      [&]<typename T>() { define_integer<T>(table); });
  for_types<uint16_t, uint32_t, uint64_t>([&]<typename T>() { define_bits<T>(table); });
  define_conversions(table);
  return table;
}

template <typename T, auto Function>
uint64_t combine(uint64_t old, uint64_t operand, uint64_t /*unused*/) {
  return Function(static_cast<T>(old), static_cast<T>(operand));
}
template <typename T>
uint64_t compare_and_swap(uint64_t old, uint64_t expected, uint64_t value) {
  return static_cast<T>(old) == static_cast<T>(expected) ? value : old;
}

}  // namespace

const Arithmetic* find_arithmetic(std::string_view opcode) {
  static const Table table = make_table();
  const auto found = table.find(opcode);
  return found != table.end() ? &found->second : nullptr;
}

Combine find_combine(std::string_view name) {
  Combine found = name == "cas.b32"   ? compare_and_swap<uint32_t>
                  : name == "cas.b64" ? compare_and_swap<uint64_t>
                                      : nullptr;
  for_types<int32_t, uint32_t, int64_t, uint64_t>([&]<typename T>() {
    if (name == "add" + suffix_of<T>()) found = combine<uint64_t, add>;
    if (name == "min" + suffix_of<T>()) found = combine<T, minimum<T>>;
    if (name == "max" + suffix_of<T>()) found = combine<T, maximum<T>>;
  });
  return found;
}

}  // namespace agentgpu::emulator
