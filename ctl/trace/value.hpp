// A view of parsed JSON. Whatever is missing or of another kind reads as empty, so lookups can be chained.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace agentgpu::ctl::trace {

// The hash of a name that ignores case and underscores: trace_id, traceId and traceID are one key.
constexpr uint64_t key_of(std::string_view name) {
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a.
  for (const char c : name) {
    if (c != '_') hash = (hash ^ (static_cast<unsigned char>(c) | 0x20U)) * 0x100000001b3;
  }
  return hash;
}

struct Key {
  // NOLINTNEXTLINE(google-explicit-constructor): so that a literal is hashed by the compiler.
  consteval Key(const char* name) : hash(key_of(name)) {}
  uint64_t hash;
};

inline bool is_among(uint64_t hash, std::initializer_list<Key> keys) {
  return std::ranges::find(keys, hash, &Key::hash) != keys.end();
}

enum class Kind : uint8_t { kNull, kBoolean, kNumber, kString, kArray, kObject };

// Parsed JSON in one array: the values in the order of their text, each followed by its descendants.
struct JsonTree {
  static constexpr uint32_t kOpen = UINT32_MAX;

  struct Node {
    uint64_t key;
    uint32_t offset;  // Of its name in `text`. Its own text comes next.
    uint32_t name_bytes;
    uint32_t text_bytes;
    uint32_t end;  // The node after its last descendant, or kOpen.
    Kind kind;
  };

  std::vector<Node> nodes;
  std::string text;
};

class Value {
 public:
  Value() = default;
  Value(const JsonTree& tree, uint32_t index) : tree_(&tree), index_(index) {}

  [[nodiscard]] Kind kind() const { return tree_ != nullptr ? node().kind : Kind::kNull; }
  explicit operator bool() const { return kind() != Kind::kNull; }

  // What its parent calls it.
  [[nodiscard]] uint64_t key() const { return node().key; }
  [[nodiscard]] std::string_view name() const { return {&tree_->text[node().offset], node().name_bytes}; }

  // A string's content, or a number or Boolean as it was written, so that no digit is lost.
  [[nodiscard]] std::string_view text() const {
    if (tree_ == nullptr) return {};
    return {&tree_->text[node().offset + node().name_bytes], node().text_bytes};
  }
  // Compares as keys do.
  [[nodiscard]] bool is(std::initializer_list<Key> words) const { return is_among(key_of(text()), words); }

  class Iterator {
   public:
    Iterator(const JsonTree* tree, uint32_t index) : tree_(tree), index_(index) {}
    Value operator*() const { return {*tree_, index_}; }
    void operator++() { index_ = tree_->nodes[index_].end; }
    bool operator!=(uint32_t end) const { return index_ < end; }

   private:
    const JsonTree* tree_;
    uint32_t index_;
  };

  // An array's items or an object's members.
  [[nodiscard]] Iterator begin() const { return {tree_, index_ + 1}; }
  [[nodiscard]] uint32_t end() const {
    return tree_ != nullptr ? std::min(node().end, static_cast<uint32_t>(tree_->nodes.size())) : 0;
  }
  [[nodiscard]] Value front() const { return begin() != end() ? *begin() : Value(); }

  Value operator[](Key key) const {
    for (const Value member : *this) {
      if (member.key() == key.hash) return member;
    }
    return {};
  }

  // The first member that has one of these names and is not null.
  [[nodiscard]] Value any(std::initializer_list<Key> keys) const {
    for (const Key key : keys) {
      if (const Value member = (*this)[key]) return member;
    }
    return {};
  }

  [[nodiscard]] Value otherwise(Value other) const { return *this ? *this : other; }

 private:
  [[nodiscard]] const JsonTree::Node& node() const { return tree_->nodes[index_]; }

  const JsonTree* tree_ = nullptr;
  uint32_t index_ = 0;
};

}  // namespace agentgpu::ctl::trace
