// The workspace that holds a call's records of edits.
#pragma once

#include <algorithm>

#include "core/problem.h"
#include "core/workspace.h"

namespace jax_sample {

// The records that a problem needs, with no memory yet.
inline EditRecords edit_records_for(const Problem& p) {
  EditRecords records = {nullptr, p.logits.axes | p.bitmask.axes};
  for_each_edit_operand(
      p, [&](const char*, const auto& operand, int32_t) { records.axes |= operand.axes; });
  int64_t entries = 1;  // An invalid row takes one edit, even if all the lists are empty.
  for (const int32_t width : {p.bias_tokens.width, p.output_tokens.width, p.earlier_tokens.width,
                              p.prompt_tokens.width}) {
    entries += std::max(width, 0);
  }
  records.capacity = std::min<int64_t>(entries, p.vocab.size);
  records.biases = std::clamp(p.bias_tokens.width, 0, p.vocab.size);
  records.stride = EditLayout(p.vocab.size).size(records.capacity, records.biases);
  return records;
}

inline size_t edit_workspace_size(const Problem& p) {
  if (!has_edits(p)) return 0;
  const EditRecords records = edit_records_for(p);
  return p.batch.rows_in(records.axes) * records.stride * sizeof(uint32_t);
}

// Gives a problem its records, if it has edits. They still have to be made.
inline Status attach_edit_workspace(Problem& p, const Workspace& workspace) {
  if (!has_edits(p)) return {};
  JAX_SAMPLE_TRY(check_workspace(workspace, edit_workspace_size(p), "the list of edits"));
  p.edit_records = edit_records_for(p);
  p.edit_records.data = static_cast<uint32_t*>(workspace.data);
  return {};
}

}  // namespace jax_sample
