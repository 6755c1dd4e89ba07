// Inputs that keep a few amounts busy with claims. Most values are plausible, and noise makes any of them
// wild.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tests/oracle/input_generator.hpp"

namespace oracle {

class SharingInputs {
 public:
  SharingInputs(Rng& rng, const World& world, InputGenerator& generator, size_t claims);

  void learn(const Program& program);
  [[nodiscard]] std::vector<std::string> keys() const;

  // Within a batch of the generator.
  Input next();

 private:
  [[nodiscard]] const Session* find(const std::string& key) const;
  const std::string& choose_key();
  Input choose_input(const std::string& key);
  Input open_amount();
  Input open_claim();
  int64_t amount_at(const std::string& key);
  void tame(Input& input);
  int64_t plausible(const std::string& name);

  Rng& rng_;
  const World& world_;
  InputGenerator& generator_;
  std::vector<std::string> amount_keys_;
  std::vector<std::string> claim_keys_;
  std::vector<std::string> plain_keys_;
  std::vector<std::vector<std::string>> lines_;  // What most claims need.
  std::set<std::string> amount_programs_;
  std::set<std::string> claim_programs_;
};

}  // namespace oracle
