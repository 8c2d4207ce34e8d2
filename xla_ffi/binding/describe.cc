#include "binding/describe.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <map>
#include <stdexcept>

#include "binding/decode.h"
#include "core/sort_workspace.h"
#include "cuda/dispatch.h"

namespace jax_sample {
namespace {

namespace nb = nanobind;
// The name of each array's type, and its shape.
using Arrays = std::vector<std::pair<std::string_view, std::vector<int64_t>>>;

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
  Penalties off;
  const auto add_default = [&](const char* name, auto&, auto* value, int32_t width) {
    if (width == 1) defaults[name] = *value;
  };
  for_each_setting(none, absent, add_default);
  for_each_penalty(none, off, add_default);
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
  Verification verification;
  for_each_own_buffer(verification, add_as("operand"), add_as("result"));
  return table;
}

// A call that has shapes and no data.
Call describe_call(Arrays& operands, Arrays& results, nb::dict attributes) {
  static const std::map<std::string_view, ffi::DataType> kTypes = {
      {"float16", ffi::F16}, {"bfloat16", ffi::BF16}, {"float32", ffi::F32},
      {"float64", ffi::F64}, {"int32", ffi::S32},     {"uint32", ffi::U32}};
  std::deque<XLA_FFI_Buffer> described;
  const auto buffers_of = [&](Arrays& arrays) {
    std::vector<ffi::AnyBuffer> buffers;
    for (auto& [type, shape] : arrays) {
      XLA_FFI_Buffer& buffer = described.emplace_back();
      buffer.dtype = XLA_FFI_DataType(kTypes.at(type));
      buffer.rank = shape.size(), buffer.dims = shape.data();
      buffers.emplace_back(&buffer);
    }
    return buffers;
  };
  Call call;
  for (const auto [name, value] : attributes) {
    raise_if_failed(read_attribute(call.attributes, nb::cast<std::string_view>(name),
                                   [value = value](auto& to) { return nb::try_cast(value, to); }));
  }
  raise_if_failed(decode_buffers(buffers_of(operands), buffers_of(results), call));
  return call;
}

// The bytes of each workspace that a call should ask for.
nb::dict workspaces(std::string_view platform, std::string_view implementation, Arrays operands,
                    Arrays results, nb::dict attributes) {
  Call call = describe_call(operands, results, attributes);
  nb::dict sizes;
  const auto add = [&](const std::string& prefix, const Problem& p) {
    Workspaces wanted;
    if (platform != "cuda") {
      wanted.edits.bytes = edit_workspace_size(p);
    } else if (implementation == "cub") {
      wanted.main.bytes = SortWorkspace(p.batch.rows, p.logits.width).bytes;
    } else {
      wanted = cuda::wanted_workspaces(p);
    }
    for_each_workspace(wanted, [&](const char* name, const Workspace& workspace) {
      if (workspace.bytes) sizes[(prefix + name).c_str()] = workspace.bytes;
    });
  };
  if (auto& v = call.verification) {
    sizes[kVerificationWorkspace] = lay_out_workspace(*v, nullptr);
    add("", v->target);
    if (v->draft.logits) add("draft_", v->draft);
  } else {
    add("", call.problem);
  }
  return sizes;
}

}  // namespace

void define_descriptions(nb::module_& module) {
  module.def("buffers", &buffers);
  module.def("workspaces", &workspaces);
  module.def("sort_workspace_size",
             [](int64_t rows, int64_t vocab) { return SortWorkspace(rows, vocab).bytes; });
}

}  // namespace jax_sample
