// A call of verify_draft, which is three problems: the target's rows, the draft's, and the draws.
//
// The ordinary routes first find the cut and the total weight of each row of the first two. Then
// core/residual.h decides where each sequence stops, and draws its last token.
#pragma once

#include "core/edit_workspace.h"
#include "core/tile_workspace.h"

namespace jax_sample {

// What the steps of a GPU's verification pass on about one sequence.
struct alignas(16) SequenceState {
  uint64_t best;  // the best Candidate so far
  int32_t stop;   // the position of the last draw, or -1 if the sequence is invalid
  alignas(16) unsigned char residual[304];  // a Residual, if the sequence is valid
};

// The same about one position of a block verification; see core/block_rule.h.
struct BlockPosition {
  // Only while the position is in doubt is its `stop` not -1. `best` adds up the residual's weight.
  SequenceState doubt;
  float ratio;     // p / q of the drafted token, or -1 if the draft ends here
  float uniform;   // the number that accepts the tokens before it
  float survival;  // the probability that those are accepted
};

struct Verification {
  // Their batch is the sequences' and then the positions. A deterministic draft has no logits.
  Problem target, draft;
  // This has only the sequences' batch, keys and noise.
  Problem sequences;

  Operand<int32_t> draft_tokens;
  // For each token of the target, its column in the draft's logits, if they are not the same.
  Operand<int32_t> draft_columns;
  Result<int32_t> num_accepted, verified_tokens;
  bool by_block = false;

  SequenceState* states = nullptr;
  BlockPosition* positions = nullptr;
  Weight* tile_weights = nullptr;  // for a cdf draw: the residual's weight in each tile
  uint32_t tiles = 0;              // in a row
};

// Whether a GPU does all that follows the statistics in one kernel, with at most a warp a sequence.
inline bool has_short_rows(const Verification& v) {
  return v.target.vocab.size <= kTileTokens && !v.by_block &&
         v.sequences.noise.mode != NoiseMode::kCdf;
}

// The name of the result that is `own` below. The draft's names start with "draft_".
constexpr char kVerificationWorkspace[] = "verification_workspace";

struct VerificationWorkspaces {
  Workspaces target, draft;
  Workspace own;
};

// Calls visit(name, operand or result, width) for the buffers that only a verification has.
template <class AnyVerification, class VisitOperand, class VisitResult>
void for_each_own_buffer(AnyVerification& v, VisitOperand operand, VisitResult result) {
  operand("draft_tokens", v.draft_tokens, kAnyWidth);
  operand("draft_columns", v.draft_columns, kAnyWidth);
  result("num_accepted", v.num_accepted, kNoAxis);
  result("verified_tokens", v.verified_tokens, kAnyWidth);
}

// Points what the steps pass on to each other into `workspace`, and returns the bytes that this
// takes. A null workspace only asks for the size.
//
// Exported programs store the size, so it must never grow under the same FFI target name.
inline size_t lay_out_workspace(Verification& v, void* workspace) {
  size_t bytes = 0;
  const auto carve = [&](auto*& array, size_t count) {
    array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(
        reinterpret_cast<uintptr_t>(workspace) + bytes);
    bytes += (count * sizeof(*array) + 15) / 16 * 16;
  };
  const auto ask = [&](const Problem& problem, auto& result) {
    result.width = kNoAxis;
    carve(result.data, problem.batch.rows);
  };
  Problem &target = v.target, &draft = v.draft;
  ask(target, target.row_max), ask(target, target.log_total);
  ask(target, target.cut_logit), ask(target, target.cut_index);
  if (draft.logits.width != kAbsent) ask(draft, draft.row_max), ask(draft, draft.log_total);
  const size_t sequences = v.sequences.batch.rows;
  v.tiles = (target.vocab.size - 1) / kTileTokens + 1;
  if (!has_short_rows(v)) carve(v.states, sequences);
  if (v.sequences.noise.mode == NoiseMode::kCdf) carve(v.tile_weights, sequences * v.tiles);
  if (v.by_block) carve(v.positions, target.batch.rows);
  return bytes;
}

inline Status attach_workspaces(Verification& v, const VerificationWorkspaces& workspaces) {
  const size_t needed = lay_out_workspace(v, workspaces.own.data);
  JAX_SAMPLE_TRY(check_workspace(workspaces.own, needed, "the verification"));
  JAX_SAMPLE_TRY(attach_edit_workspace(v.target, workspaces.target.edits));
  return attach_edit_workspace(v.draft, workspaces.draft.edits);
}

}  // namespace jax_sample
