#include "ctl/trace/parser.hpp"

#include <fmt/core.h>
#include <yajl/yajl_parse.h>

#include <exception>
#include <memory>
#include <new>
#include <utility>

#include "ctl/trace/limits.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::trace {
namespace {

constexpr size_t kExcerptBytes = 12;

[[noreturn]] void refuse_size() {
  throw BadRecord(fmt::format("one record is larger than the limit of {} MiB", kRecordBytesMax >> 20));
}

// Writes the parser's tokens to a tree, and removes each record from it once that has been read.
class TreeWriter {
 public:
  // With no `is_envelope` there are no records, and the tree keeps everything.
  explicit TreeWriter(JsonTree& tree, bool (*is_envelope)(uint64_t) = nullptr,
                      std::function<void(const Record&)> on_record = {})
      : tree_(tree), is_envelope_(is_envelope), on_record_(std::move(on_record)) {}

  [[nodiscard]] bool is_inside_value() const { return !open_.empty(); }

  void name(std::string_view text) {
    key_ = key_of(text);
    name_bytes_ = static_cast<uint32_t>(text.size());
    tree_.text += text;
  }

  void scalar(Kind kind, std::string_view text) {
    if (open_.empty()) throw BadRecord("a trace is made of JSON objects, and this value is none");
    add(kind, text);
  }

  void open(Kind kind) {
    if (open_.size() == kDepthMax)
      throw BadRecord(fmt::format("nested deeper than the limit of {}", kDepthMax));
    const bool may_be_record = leads_to_records();
    if (may_be_record && !open_.empty()) open_.back().is_envelope = true;
    open_.push_back({static_cast<uint32_t>(tree_.nodes.size()), kind, may_be_record});
    add(kind, {}).end = JsonTree::kOpen;
  }

  void close() {
    const Open closed = open_.back();
    open_.pop_back();
    tree_.nodes[closed.index].end = static_cast<uint32_t>(tree_.nodes.size());
    if (!closed.may_be_record) return;
    if (closed.kind == Kind::kObject) {
      const bool is_listed = open_.empty() || open_.back().kind == Kind::kArray;
      on_record_({Value(tree_, closed.index), envelope(), is_listed, closed.is_envelope});
    }
    tree_.text.resize(tree_.nodes[closed.index].offset);
    tree_.nodes.resize(closed.index);
  }

 private:
  struct Open {
    uint32_t index;
    Kind kind;
    bool may_be_record;
    bool is_envelope = false;
  };

  JsonTree::Node& add(Kind kind, std::string_view text) {
    const size_t count = tree_.nodes.size();
    if (count * sizeof(JsonTree::Node) + tree_.text.size() + text.size() > kRecordBytesMax) refuse_size();
    JsonTree::Node& node = tree_.nodes.emplace_back();
    node.key = std::exchange(key_, 0);
    node.offset = static_cast<uint32_t>(tree_.text.size() - name_bytes_);
    node.name_bytes = std::exchange(name_bytes_, 0);
    node.text_bytes = static_cast<uint32_t>(text.size());
    node.end = static_cast<uint32_t>(count + 1);
    node.kind = kind;
    if (!text.empty()) tree_.text += text;
    return node;
  }

  [[nodiscard]] bool leads_to_records() const {
    if (open_.empty()) return is_envelope_ != nullptr;
    return open_.back().may_be_record && (open_.back().kind == Kind::kArray || is_envelope_(key_));
  }

  [[nodiscard]] Value envelope() const {
    for (size_t depth = open_.size(); depth-- > 0;) {
      if (open_[depth].kind == Kind::kObject) return {tree_, open_[depth].index};
    }
    return {};
  }

  JsonTree& tree_;
  bool (*is_envelope_)(uint64_t);
  std::function<void(const Record&)> on_record_;
  std::vector<Open> open_;
  // Of the value that comes next.
  uint64_t key_ = 0;
  uint32_t name_bytes_ = 0;
};

class Parser {
 public:
  explicit Parser(TreeWriter& writer)
      : writer_(writer), handle_(yajl_alloc(&kCallbacks, nullptr, this), yajl_free) {
    if (!handle_) throw std::bad_alloc();
    yajl_config(handle_.get(), yajl_allow_multiple_values, 1);
  }

  // False for a syntax error. What the writer throws comes out here.
  bool feed(std::string_view text) {
    // YAJL gathers a string that spans chunks, and sets that no limit.
    token_bytes_ += text.size();
    const yajl_status status =
        yajl_parse(handle_.get(), reinterpret_cast<const unsigned char*>(text.data()), text.size());
    if (thrown_) std::rethrow_exception(thrown_);
    if (token_bytes_ > kRecordBytesMax) refuse_size();
    return status == yajl_status_ok;
  }

  // Into the text that was fed last.
  [[nodiscard]] size_t offset() const {
    return std::max<size_t>(yajl_get_bytes_consumed(handle_.get()), 1) - 1;
  }

  [[nodiscard]] std::string syntax_error() const {
    unsigned char* const message = yajl_get_error(handle_.get(), 0, nullptr, 0);
    std::string text = reinterpret_cast<const char*>(message);
    yajl_free_error(handle_.get(), message);
    // It reads "lexical error: CAUSE.\n".
    text.erase(text.find_last_not_of(".\n") + 1);
    return text.substr(text.find(": ") + 2);
  }

 private:
  // An exception must not pass through C.
  template <auto Write, typename... Arguments>
  static int forward(void* context, Arguments... arguments) noexcept {
    Parser& parser = *static_cast<Parser*>(context);
    parser.token_bytes_ = 0;
    try {
      (parser.writer_.*Write)(arguments...);
      return 1;
    } catch (...) {
      parser.thrown_ = std::current_exception();
      return 0;
    }
  }

  static std::string_view view(const void* text, size_t bytes) {
    return {static_cast<const char*>(text), bytes};
  }
  static int scalar(void* context, Kind kind, std::string_view text) {
    return forward<&TreeWriter::scalar>(context, kind, text);
  }

  static const yajl_callbacks kCallbacks;

  TreeWriter& writer_;
  std::unique_ptr<yajl_handle_t, decltype(&yajl_free)> handle_;
  std::exception_ptr thrown_;
  size_t token_bytes_ = 0;
};

const yajl_callbacks Parser::kCallbacks{
    .yajl_null = [](void* self) { return scalar(self, Kind::kNull, {}); },
    .yajl_boolean = [](void* self,
                       int truth) { return scalar(self, Kind::kBoolean, truth ? "true" : "false"); },
    .yajl_integer = nullptr,
    .yajl_double = nullptr,
    .yajl_number =
        [](void* self, const char* text, size_t bytes) {
          return scalar(self, Kind::kNumber, {text, bytes});
        },
    .yajl_string = [](void* self, const unsigned char* text,
                      size_t bytes) { return scalar(self, Kind::kString, view(text, bytes)); },
    .yajl_start_map = [](void* self) { return forward<&TreeWriter::open>(self, Kind::kObject); },
    .yajl_map_key = [](void* self, const unsigned char* text,
                       size_t bytes) { return forward<&TreeWriter::name>(self, view(text, bytes)); },
    .yajl_end_map = forward<&TreeWriter::close>,
    .yajl_start_array = [](void* self) { return forward<&TreeWriter::open>(self, Kind::kArray); },
    .yajl_end_array = forward<&TreeWriter::close>,
};

}  // namespace

void for_each_record(Input& input, bool (*is_envelope)(uint64_t key),
                     const std::function<void(const Record&)>& on_record) {
  JsonTree tree;
  TreeWriter writer(tree, is_envelope, on_record);
  Parser parser(writer);
  try {
    for (std::string_view text = input.chunk(); !text.empty(); text = input.advance()) {
      if (parser.feed(text)) continue;
      const std::string_view rest = text.substr(std::min(parser.offset(), text.size()), kExcerptBytes);
      throw BadRecord(fmt::format("not valid JSON at {}: {}", program::quote(rest), parser.syntax_error()));
    }
    // The line's end makes YAJL give up a token that it was still gathering.
    if (writer.is_inside_value() || !parser.feed("\n"))
      throw BadRecord("the file ends in the middle of a JSON value; is it truncated?");
  } catch (const BadRecord& error) {
    throw std::runtime_error(fmt::format("{}: {}", input.place(parser.offset()), error.what()));
  }
}

Embedded::Embedded(std::string_view text) {
  TreeWriter writer(tree_);
  try {
    is_whole_ = Parser(writer).feed(text) && !writer.is_inside_value();
  } catch (const BadRecord&) {
    is_whole_ = false;  // A model may write anything, and its words must not get the file refused.
  }
}

}  // namespace agentgpu::ctl::trace
