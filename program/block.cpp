#include "program/block.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "program/compile_error.hpp"

namespace agentgpu::program {
namespace {

using bytecode::Op;
using Id = Expression::Id;
using Node = Expression::Node;

Op requirement_for(Op comparison) {
  if (comparison == Op::kLess) return Op::kRequireLess;
  if (comparison == Op::kLessEqual) return Op::kRequireLessEqual;
  return comparison == Op::kEqual ? Op::kRequireEqual : Op::kRequireNotEqual;
}

// Emits one expression. Temporaries are a stack that starts at `first_temporary`.
class Emitter {
 public:
  Emitter(Block& block, Expression& tree, uint32_t first_temporary = bytecode::kFirstTemporary)
      : block_(block), tree_(tree), next_temporary_(first_temporary) {}

  // `out` may be a var that the expression reads.
  void assign(Value out) {
    const Node root = tree_[tree_.root()];
    const bool is_read = out.kind == Value::Kind::kVar && tree_.vars_read().test(out.number);
    if (root.is_choice() && !is_read) {
      evaluate(tree_.root(), out, out);
    } else if (root.is_choice() && !tree_.is(root.a, out)) {
      choose_in_place(root, out);
    } else {
      evaluate(tree_.root(), out, take_temporary());
    }
  }

  // Splits the guard into parts that must all hold, with one kRequire for each.
  void require() {
    std::vector<std::pair<Id, bool>> parts = {{tree_.root(), true}};
    while (!parts.empty()) {
      const auto [id, wanted] = parts.back();
      parts.pop_back();
      const Node node = tree_[id];
      if (node.op == (wanted ? Op::kAnd : Op::kOr)) {
        parts.emplace_back(node.b, wanted);
        parts.emplace_back(node.a, wanted);
      } else if (tree_.compares_with_zero(id, Op::kEqual)) {
        parts.emplace_back(node.a, !wanted);
      } else {
        require_part(id, wanted);
      }
    }
  }

 private:
  void emit(Op op, bytecode::Operand out, Value a, Value b = {}) {
    if (block_.size() >= limits::kRoutineWords) {
      refuse(tree_.line(),
             "the expression is too long: a routine is limited to {} instructions and constants",
             limits::kRoutineWords);
    }
    block_.push_back({op, out, a, b});
  }

  void move(Value out, Value value) {
    if (out != value) emit(Op::kMove, place_of(out), value);
  }

  Value take_temporary() {
    if (next_temporary_ >= bytecode::kFrameWords) {
      refuse(tree_.line(), "the expression is nested too deeply for a 'set' with this many cycles");
    }
    return Value::frame(next_temporary_++);
  }

  // Takes a temporary unless the node is a leaf, and so bounds its own recursion.
  Value value_of(Id id) {
    if (tree_[id].is_leaf()) return tree_[id].value;
    const Value temporary = take_temporary();
    evaluate(id, temporary, temporary);
    return temporary;
  }

  // The operand that is worked out first, in the node's own accumulator.
  [[nodiscard]] Id first_of(const Node& node) const {
    if (node.is_choice()) return node.c;
    return tree_[node.a].temporaries >= tree_[node.b].temporaries ? node.a : node.b;
  }

  // Walks the first operands in a loop, so a long chain needs no stack. Only the last step writes `out`.
  void evaluate(Id root, Value out, Value accumulator) {
    std::vector<Id> spine;
    Id id = root;
    for (; !tree_[id].is_leaf(); id = first_of(tree_[id])) spine.push_back(id);

    Value value = tree_[id].value;
    const uint32_t free_temporary = next_temporary_;
    for (; !spine.empty(); spine.pop_back()) {
      const Node node = tree_[spine.back()];
      const Value result = spine.size() == 1 && !node.is_choice() ? out : accumulator;
      apply(node, value, result);
      value = result;
      next_temporary_ = free_temporary;
    }
    move(out, value);
  }

  void apply(const Node& node, Value first, Value result) {
    if (node.is_choice()) {
      move(result, first);
      const Value if_true = value_of(node.b);
      emit(Op::kMoveIf, place_of(result), value_of(node.a), if_true);
    } else if (first_of(node) == node.a) {
      emit(node.op, place_of(result), first, value_of(node.b));
    } else {
      emit(node.op, place_of(result), value_of(node.a), first);
    }
  }

  // Reads all else before `out` takes the second branch, which is free if that is `out` itself.
  void choose_in_place(Node node, Value out) {
    if (tree_.is(node.b, out) && tree_.is(node.c, out)) return;
    if (tree_.is(node.b, out)) {
      node.a = tree_.logical_not(node.a);
      std::swap(node.b, node.c);
    }
    const Value condition = value_of(node.a);
    const Value if_true = value_of(node.b);
    evaluate(node.c, out, take_temporary());
    emit(Op::kMoveIf, place_of(out), condition, if_true);
  }

  void require_part(Id id, bool wanted) {
    const uint32_t free_temporary = next_temporary_;
    if (tree_[id].is_comparison() && !wanted) {
      id = tree_.logical_not(id);
      wanted = true;
    }
    if (const Node node = tree_[id]; node.is_comparison()) {
      const Value a = value_of(node.a);
      emit(requirement_for(node.op), {}, a, value_of(node.b));
    } else {
      emit(wanted ? Op::kRequireNotEqual : Op::kRequireEqual, {}, value_of(id), Value::constant(0));
    }
    next_temporary_ = free_temporary;
  }

  Block& block_;
  Expression& tree_;
  uint32_t next_temporary_;
};

// The assignments of one `set` that are still to be emitted.
class Waiting {
 public:
  explicit Waiting(std::vector<Assignment> assignments) : list_(std::move(assignments)) {
    // So that the order in the text makes no difference to the code.
    std::ranges::sort(list_, {}, [](const Assignment& one) { return one.target.number; });
    for (const Assignment& one : list_) count_reads(one, 1);
  }

  [[nodiscard]] bool empty() const { return list_.empty(); }

  // One whose var no other still reads.
  std::optional<Assignment> take_ready() {
    const auto found = std::ranges::find_if(
        list_, [this](const Assignment& one) { return readers_[one.target.number] == 0; });
    if (found == list_.end()) return std::nullopt;
    return take(found);
  }

  // When none is ready, each has a reader, and going from reader to reader must come round.
  Assignment take_from_cycle() {
    VarSet seen;
    auto current = list_.begin();
    while (!seen.test(current->target.number)) {
      const Value var = current->target;
      seen.set(var.number);
      current = std::ranges::find_if(list_, [var](const Assignment& one) {
        return one.target != var && one.expression.vars_read().test(var.number);
      });
    }
    return take(current);
  }

 private:
  void count_reads(const Assignment& one, int change) {
    for (size_t var = 0; var < limits::kVars; ++var) {
      if (one.expression.vars_read()[var] && one.target != Value::var(var)) readers_[var] += change;
    }
  }

  Assignment take(std::vector<Assignment>::iterator position) {
    Assignment one = std::move(*position);
    list_.erase(position);
    count_reads(one, -1);
    return one;
  }

  std::vector<Assignment> list_;
  std::array<int, limits::kVars> readers_{};  // By var, leaving out its own assignment.
};

}  // namespace

bytecode::Operand place_of(Value value) {
  return bytecode::Operand::of(value.kind == Value::Kind::kVar ? bytecode::kVar : bytecode::kFrame,
                               static_cast<uint32_t>(value.number));
}

void emit_guard(Block& block, Expression expression) { Emitter(block, expression).require(); }

void emit_assignment(Block& block, Assignment assignment) {
  Emitter(block, assignment.expression).assign(assignment.target);
}

void emit_parallel(Block& block, std::vector<Assignment> assignments) {
  Waiting waiting(std::move(assignments));
  Block postponed;
  uint32_t free_temporary = bytecode::kFirstTemporary;
  while (!waiting.empty()) {
    if (auto ready = waiting.take_ready()) {
      Emitter(block, ready->expression, free_temporary).assign(ready->target);
    } else {
      Assignment blocked = waiting.take_from_cycle();
      const Value held = Value::frame(free_temporary++);
      Emitter(block, blocked.expression, free_temporary).assign(held);
      postponed.push_back({Op::kMove, place_of(blocked.target), held});
    }
  }
  block.insert(block.end(), postponed.begin(), postponed.end());
}

}  // namespace agentgpu::program
