#include "binding/describe.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "binding/attributes.h"
#include "core/sort_workspace.h"
#include "core/tile_workspace.h"
#include "cuda/dispatch.h"

namespace jax_sample {
namespace {

namespace nb = nanobind;
using Names = std::vector<std::string_view>;

void raise_if_failed(const Status& status) {
  if (!status.ok()) throw std::invalid_argument(status.message);
}

const char* type_name(const void*) { return "logits"; }
const char* type_name(const float*) { return "float32"; }
const char* type_name(const int32_t*) { return "int32"; }
const char* type_name(const uint32_t*) { return "uint32"; }

// A tuple for each buffer: its name, role, type, width and default.
nb::list buffers() {
  Buffers none;
  Settings absent;
  nb::dict defaults;
  for_each_setting(none, absent, [&](const char* name, auto&, auto* value, int32_t width) {
    if (width == 1) defaults[name] = *value;
  });
  nb::list table;
  const auto add_as = [&](const char* role) {
    return [&, role](const char* name, const auto& buffer, int32_t width) {
      table.append(nb::make_tuple(name, role, type_name(buffer.data),
                                  width == kAnyWidth ? nb::none() : nb::cast(width),
                                  defaults.attr("get")(name)));
    };
  };
  for_each_operand(none, add_as("operand"));
  for_each_result(none, add_as("result"));
  return table;
}

// The bytes of each workspace that a CUDA call should ask for.
nb::dict workspaces(std::string_view implementation, const Names& operands, const Names& results,
                    uint32_t rows, uint32_t logit_rows, int32_t vocab, nb::dict given) {
  // This is a problem with no data, and with no more of a layout than a route's choice needs.
  Problem problem;
  const auto mark_those_in = [](const Names& names) {
    return [&names](const char* name, auto& buffer, int32_t) {
      if (std::count(names.begin(), names.end(), name)) buffer.width = 1;
    };
  };
  for_each_operand(problem, mark_those_in(operands));
  for_each_result(problem, mark_those_in(results));
  problem.batch = {rows, 0b11, {logit_rows, rows / std::max(logit_rows, 1u)}};
  problem.logits = {nullptr, logit_rows == rows ? 0b11u : 0b01u, vocab};

  Attributes attributes;
  for (const auto [name, value] : given) {
    raise_if_failed(read_attribute(attributes, nb::cast<std::string_view>(name),
                                   [value = value](auto& to) { return nb::try_cast(value, to); }));
  }
  raise_if_failed(set_options(attributes, problem));

  Workspaces wanted = implementation == "cub"
                          ? Workspaces{{nullptr, SortWorkspace(rows, vocab).bytes}}
                          : cuda::wanted_workspaces(problem);
  nb::dict sizes;
  for_each_workspace(wanted, [&](const char* name, const Workspace& workspace) {
    if (workspace.bytes) sizes[name] = workspace.bytes;
  });
  return sizes;
}

}  // namespace

void define_descriptions(nb::module_& module) {
  module.def("buffers", &buffers);
  module.def("workspaces", &workspaces);
  module.def("sort_workspace_size",
             [](int64_t rows, int64_t vocab) { return SortWorkspace(rows, vocab).bytes; });
  module.def("tile_workspace_size", &tile_workspace_size);
}

}  // namespace jax_sample
