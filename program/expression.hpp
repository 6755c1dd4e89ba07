// An expression as a tree over the bytecode's operators, simplified while it is built. No operator can
// fail or has an effect, so any part may be dropped or moved.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "device/rules/bytecode.hpp"

namespace agentgpu::program {

// An operand whose routine is not laid out yet.
struct Value {
  enum class Kind : uint8_t {
    kVar,
    kFrame,
    kConstant,
    kGuardSalt,  // Of a guard's `number`th random(); it depends on where the rule is tried.
    kRank,       // A rule's place among those that its routine tries. It is no operand.
  };

  Kind kind = Kind::kFrame;
  int64_t number = bytecode::kPending;  // What an instruction reads in place of an operand that it lacks.

  static Value var(size_t number) { return {Kind::kVar, static_cast<int64_t>(number)}; }
  static Value frame(size_t word) { return {Kind::kFrame, static_cast<int64_t>(word)}; }
  static Value constant(int64_t number) { return {Kind::kConstant, number}; }
  // For the `ordinal`th random() of the expression at `place`.
  static Value salt(std::string_view place, int64_t ordinal);

  bool operator==(const Value&) const = default;
};

using VarSet = std::bitset<limits::kVars>;

class Expression {
 public:
  using Id = uint32_t;

  // kMove is a leaf with a `value`, kMoveIf is `a ? b : c`, and the rest are `a OP b`.
  struct Node {
    bytecode::Op op = bytecode::Op::kMove;
    uint32_t temporaries = 0;  // How many it takes to evaluate.
    Id a = 0;
    Id b = 0;
    Id c = 0;
    Value value;

    [[nodiscard]] bool is_leaf() const { return op == bytecode::Op::kMove; }
    [[nodiscard]] bool is_choice() const { return op == bytecode::Op::kMoveIf; }
    [[nodiscard]] bool is_comparison() const;
    [[nodiscard]] bool is_boolean() const;
  };

  explicit Expression(uint32_t line) : line_(line) {}

  Id leaf(Value value);
  Id constant(int64_t number) { return leaf(Value::constant(number)); }
  Id binary(bytecode::Op op, Id a, Id b);
  Id choice(Id condition, Id if_true, Id if_false);
  Id logical_not(Id id) { return binary(bytecode::Op::kEqual, id, constant(0)); }
  void set_root(Id id) { root_ = id; }

  // By value: building moves the nodes.
  [[nodiscard]] Node operator[](Id id) const { return nodes_[id]; }
  [[nodiscard]] Id root() const { return root_; }
  [[nodiscard]] uint32_t line() const { return line_; }
  [[nodiscard]] const VarSet& vars_read() const { return vars_read_; }
  // Whether nothing but vars decides its value.
  [[nodiscard]] bool is_steady() const { return is_steady_; }
  [[nodiscard]] bool is(Id id, Value value) const {
    return nodes_[id].is_leaf() && nodes_[id].value == value;
  }
  [[nodiscard]] std::optional<int64_t> constant_of(Id id) const;
  // Whether the node is `a OP 0`.
  [[nodiscard]] bool compares_with_zero(Id id, bytecode::Op op) const;

 private:
  Id add(const Node& node);
  Id add_binary(bytecode::Op op, Id a, Id b);
  Id truth_of(Id id);
  Id opposite_of(Id comparison);
  [[nodiscard]] Id as_condition(Id id) const;
  std::optional<Id> simplify(bytecode::Op op, Id a, int64_t b);

  // Flat, so that a chain of any length is built and freed without recursion.
  std::vector<Node> nodes_;
  Id root_ = 0;
  uint32_t line_;
  VarSet vars_read_;
  bool is_steady_ = true;
};

}  // namespace agentgpu::program
