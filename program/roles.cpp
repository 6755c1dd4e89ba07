#include "program/roles.hpp"

#include <array>
#include <span>

namespace agentgpu::program {
namespace {

constexpr std::array<std::string_view, device::amount_var::kCount> kAmountVars{
    "free", "places", "most", "spent", "used", "held", "holders", "grants", "waiting", "wanted"};
constexpr std::array<std::string_view, device::claim_var::kCount> kClaimVars{"released", "granted", "denied",
                                                                             "owned"};

std::vector<Var> vars_named(std::span<const std::string_view> names, size_t first_kept) {
  std::vector<Var> vars;
  for (const std::string_view name : names)
    vars.push_back({.name = std::string(name), .is_kept = vars.size() >= first_kept});
  return vars;
}

}  // namespace

std::vector<Var> built_in_vars(device::Role role) {
  if (role == device::Role::kNone) return {};
  if (role == device::Role::kAmount) return vars_named(kAmountVars, device::amount_var::kFirstKept);
  std::vector<Var> vars = vars_named(kClaimVars, device::claim_var::kFirstKept);
  vars[device::claim_var::kOwned].first_value = 1;
  return vars;
}

}  // namespace agentgpu::program
