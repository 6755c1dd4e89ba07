// The grammar of as much PTX as nvcc writes for kernels whose functions are all inlined.
#include <array>
#include <utility>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/parser/lexer.hpp"
#include "tests/emulator/parser/module.hpp"
#include "tests/emulator/parser/scopes.hpp"

namespace agentgpu::emulator {
namespace {

class Parser {
 public:
  explicit Parser(Module& module) : module_(module), lexer_(*module.text) {}

  void parse_module() {
    while (!lexer_.peek().empty()) {
      if (lexer_.accept(".version") || lexer_.accept(".address_size")) {
        lexer_.take();
      } else if (lexer_.accept(".target")) {
        module_.target = lexer_.take();
      } else if (lexer_.accept(".file")) {
        const uint32_t number = take_count();
        module_.files[number] = lexer_.take_string();
      } else if (lexer_.accept(".section")) {
        parse_strings();
      } else if (lexer_.accept(".weak")) {  // It means nothing within one module.
      } else if (const bool is_extern = lexer_.accept(".extern"); lexer_.accept(".shared")) {
        shared_.push_back(parse_variable());
        lexer_.expect(";");
      } else if (is_extern || lexer_.accept(".global")) {
        while (lexer_.take() != ";") {  // libcu++ declares many that it never uses. A use is refused later.
        }
      } else {
        lexer_.accept(".visible");
        lexer_.expect(".entry");
        parse_entry(module_.entries.emplace_back());
      }
    }
  }

 private:
  using Position = std::array<uint32_t, 3>;  // File, line and column.

  uint32_t take_count() { return static_cast<uint32_t>(lexer_.take_number()); }

  // The names of inlined functions, each a label and then bytes.
  void parse_strings() {
    lexer_.expect(".debug_str");
    lexer_.expect("{");
    while (!lexer_.accept("}")) {
      std::string& bytes = module_.strings[lexer_.take()];
      lexer_.expect(":");
      while (lexer_.accept(".b8") || lexer_.accept(",")) {
        if (const int64_t byte = lexer_.take_number(); byte != 0) bytes += static_cast<char>(byte);
      }
    }
  }

  Variable parse_variable() {
    const uint32_t alignment = lexer_.accept(".align") ? take_count() : 0;
    const uint32_t element_bytes = parse_type();
    if (lexer_.accept(".ptr")) {  // Says what the parameter points to.
      lexer_.accept(".global");
      if (lexer_.accept(".align")) take_count();
    }
    Variable variable{lexer_.take(), element_bytes, alignment != 0 ? alignment : element_bytes};
    if (lexer_.accept("[")) {
      variable.bytes *= lexer_.peek() == "]" ? Variable::kDynamic : take_count();
      lexer_.expect("]");
    }
    return variable;
  }

  // Returns its bytes.
  uint32_t parse_type() {
    for (const uint32_t bytes : {1, 2, 4, 8}) {
      for (const char kind : {'b', 'u', 's'}) {
        if (lexer_.accept(fmt::format(".{}{}", kind, 8 * bytes))) return bytes;
      }
    }
    lexer_.refuse("an integer type");
  }

  void parse_entry(Entry& entry) {
    entry.name = lexer_.take();
    entry.shared = shared_;
    lexer_.expect("(");
    while (lexer_.accept(".param")) {
      entry.parameters.push_back(parse_variable());
      lexer_.accept(",");
    }
    lexer_.expect(")");
    if (lexer_.accept(".maxntid")) {
      entry.threads_max = take_count();
      while (lexer_.accept(",")) entry.threads_max *= take_count();
    }
    if (lexer_.accept(".minnctapersm")) take_count();

    scopes_ = {};
    frame_ = kNoFrame;
    lexer_.expect("{");
    for (scopes_.open(); scopes_.is_open();) parse_body_item(entry);
    entry.registers = scopes_.registers();
  }

  void parse_body_item(Entry& entry) {
    if (lexer_.accept("{")) return scopes_.open();
    if (lexer_.accept("}")) return scopes_.close();
    if (lexer_.accept(".loc")) return parse_location();
    if (!lexer_.peek().starts_with('.')) return parse_label_or_statement(entry);

    if (lexer_.accept(".reg")) {
      parse_registers();
    } else if (lexer_.accept(".param")) {
      scopes_.declare(parse_variable().name, Term::Kind::kCallParameter);
    } else if (lexer_.accept(".shared")) {
      entry.shared.push_back(parse_variable());
    } else if (lexer_.accept(".pragma")) {
      Lexer pragma(lexer_.take_string());
      if (pragma.accept("used_bytes_mask")) used_bytes_ = static_cast<uint16_t>(pragma.take_number());
    } else {
      throw Fault("PTX line {}: unknown directive `{}`", lexer_.line(), lexer_.peek());
    }
    lexer_.expect(";");
  }

  void parse_registers() {
    if (!lexer_.accept(".pred")) parse_type();
    do {
      const std::string_view name = lexer_.take();
      if (lexer_.accept("<")) {
        scopes_.declare_range(name, take_count());
        lexer_.expect(">");
      } else {
        scopes_.declare(name, Term::Kind::kRegister);
      }
    } while (lexer_.accept(","));
  }

  Position parse_position() { return {take_count(), take_count(), take_count()}; }

  // A caller is named by its position, and is the latest frame that had it.
  void parse_location() {
    const Position position = parse_position();
    Frame frame{position[0], position[1]};
    if (lexer_.accept(",")) {
      lexer_.expect("function_name");
      frame.function = lexer_.take();
      lexer_.expect(",");
      lexer_.expect("inlined_at");
      const auto caller = latest_frames_.find(parse_position());
      if (caller != latest_frames_.end()) frame.caller = caller->second;
    }
    frame_ = latest_frames_[position] = static_cast<uint32_t>(module_.frames.size());
    module_.frames.push_back(frame);
  }

  void parse_label_or_statement(Entry& entry) {
    const char* const start = lexer_.peek().data();
    Statement statement;
    statement.ptx_line = lexer_.line();
    if (lexer_.accept("@")) {
      statement.is_guard_negated = lexer_.accept("!");
      statement.guard = parse_term();
    }
    statement.opcode = lexer_.take();
    if (lexer_.accept(":")) {
      if (entry.labels.emplace(statement.opcode, entry.statements.size()).second) return;
      throw Fault("PTX line {}: a second label `{}`", statement.ptx_line, statement.opcode);
    }
    if (lexer_.peek() != ";") {
      do {
        statement.operands.push_back(parse_operand());
      } while (lexer_.accept(","));
    }
    if (lexer_.peek() != ";") lexer_.refuse("`;`");
    statement.text = {start, std::to_address(lexer_.take().begin())};
    statement.frame = frame_;
    statement.used_bytes = std::exchange(used_bytes_, statement.used_bytes);
    entry.statements.push_back(std::move(statement));
  }

  Operand parse_operand() {
    if (lexer_.accept("{")) return parse_list("}");
    if (lexer_.accept("(")) return parse_list(")");
    const bool is_address = lexer_.accept("[");
    Operand operand{{parse_term()}, is_address};
    if (is_address) {
      if (lexer_.accept("+")) operand.offset = lexer_.take_number();
      lexer_.expect("]");
    } else if (lexer_.accept("|")) {
      operand.terms.push_back(parse_term());
    }
    return operand;
  }

  Operand parse_list(std::string_view end) {
    Operand operand;
    do {
      operand.terms.push_back(parse_term());
    } while (lexer_.accept(","));
    lexer_.expect(end);
    return operand;
  }

  Term parse_term() {
    if (lexer_.is_at_number()) return {Term::Kind::kNumber, lexer_.take_number()};
    const std::string_view name = lexer_.take();
    return scopes_.find(name).value_or(Term{Term::Kind::kSymbol, 0, name});
  }

  Module& module_;
  Lexer lexer_;
  std::vector<Variable> shared_;  // Declared outside any kernel.
  Scopes scopes_;
  std::map<Position, uint32_t> latest_frames_;
  uint32_t frame_ = kNoFrame;
  uint16_t used_bytes_ = Statement{}.used_bytes;
};

}  // namespace

Module parse(std::string text) {
  Module module;
  module.text = std::make_unique<const std::string>(std::move(text));
  Parser(module).parse_module();
  return module;
}

}  // namespace agentgpu::emulator
