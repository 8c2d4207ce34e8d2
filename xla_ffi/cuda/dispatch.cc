#include "cuda/dispatch.h"

#include "core/edit_workspace.h"
#include "core/tile_workspace.h"
#include "cuda/short/layout.h"

namespace jax_sample::cuda {
namespace {

using namespace tuning;

// A tile's end must fit an int32.
constexpr int32_t kMostTiledVocab = 1 << 30;

// Whether the results depend on which tokens the filters keep, beyond the token itself.
bool describes_kept_tokens(const Problem& p) {
  return p.num_kept || p.cut_logit || p.cut_index ||
         (p.task != Task::kSample && p.kind == LogprobKind::kFiltered);
}

bool tiled_draw_accepts(const Problem& p) {
  const bool known =
      p.task != Task::kCdfOrScore &&
      has_only(p, p.logits, p.bitmask, p.key, p.noise_place, p.temperature, p.top_k, p.top_p,
               p.min_p, p.token, p.logprob, p.num_kept, p.row_max, p.log_total);
  // Greedy rows need neither a cut nor noise. Tiles can draw under min-p, but cannot weigh its cut.
  const bool simple = p.all_greedy || (!p.top_k && !p.top_p && p.noise.mode == NoiseMode::kLow &&
                                       !(p.min_p && describes_kept_tokens(p)));
  // Each draw has its own partials, so those of many draws from one row could dwarf the logits.
  const bool one_draw_a_row = p.logits.axes == p.batch.all_axes;
  // These kernels have no code for other layouts, and the rows are their grid's second dimension.
  return known && simple && one_draw_a_row && is_flat(p) && p.batch.rows <= 65535;
}

bool tiled_softmax_accepts(const Problem& p) {
  const bool known =
      p.task == Task::kCdfOrScore &&
      has_only(p, p.logits, p.bitmask, p.key, p.noise_place, p.temperature, p.top_k, p.top_p,
               p.min_p, p.given_token, p.scored_tokens, p.token, p.logprob, p.num_kept, p.row_max,
               p.log_total, p.entropy, p.scored_logprobs, p.scored_ranks, p.cut_logit, p.cut_index,
               p.top_tokens, p.top_logprobs) &&
      p.top_n() <= kMostTiledTopN;
  // Filters may be given if all that they can do is make a row invalid.
  const bool unfiltered = !(p.top_k || p.top_p || p.min_p) || !(p.key || describes_kept_tokens(p));
  // Rows with the same logits share their partials, so nothing that goes into those may differ.
  const AxisSet weighed = p.scored_ranks ? p.batch.all_axes : p.bitmask.axes | p.temperature.axes;
  const int64_t tiles = p.batch.rows_in(p.logits.axes) * tiles_in_row(p.vocab.size);
  return known && unfiltered && (weighed & ~p.logits.axes) == 0 && tiles <= INT32_MAX;
}

bool short_route_accepts(const Problem& p) {
  const bool known =
      has_only(p, p.logits, p.bitmask, p.key, p.noise_place, p.temperature, p.top_k, p.top_p,
               p.min_p, p.random_val, p.given_token, p.scored_tokens, p.token, p.logprob,
               p.num_kept, p.row_max, p.cut_logit, p.cut_index, p.stored_cut, p.top_tokens,
               p.top_logprobs, p.log_total, p.entropy, p.scored_logprobs, p.scored_ranks);
  return known && p.type != LogitType::kFloat64 && p.vocab.size <= kMostShortVocab;
}

bool short_route_pays(const Problem& p) {
  const int64_t vocab = p.vocab.size, rows = p.batch.rows;
  if (p.top_n() * vocab > kMostShortListWork) return false;
  if ((p.top_k || p.top_p) && !p.all_greedy)
    return vocab <= kMostShortVocabWithCut && rows >= kLeastShortRowsWithCut;
  return vocab < kLeastTiledVocab && (vocab <= kAlwaysShortVocab || rows >= vocab / 2);
}

Route fastest_route(const Problem& p) {
  if (p.vocab.size > kMostTiledVocab) return Route::kCluster;
  if (tiled_draw_accepts(p)) return Route::kTiledDraw;
  return tiled_softmax_accepts(p) ? Route::kTiledSoftmax : Route::kCluster;
}

}  // namespace

bool is_flat(const Problem& p) {
  bool flat = p.batch.is_flat(p.noise_axes);
  for_each_operand(
      p, [&](const char*, const auto& operand, int32_t) { flat &= p.batch.is_flat(operand.axes); });
  return flat;
}

bool is_plain_score(const Problem& p) {
  // A temperature of 0 is a filter too.
  const bool unfiltered = p.temperature.width == kAbsent || p.kind != LogprobKind::kFiltered;
  return p.task == Task::kCdfOrScore && unfiltered && is_flat(p) &&
         has_only(p, p.logits, p.bitmask, p.temperature, p.scored_tokens, p.token, p.row_max,
                  p.log_total, p.entropy, p.scored_logprobs, p.scored_ranks);
}

Workspaces tiled_workspaces(const Problem& p) {
  const size_t bytes = tile_workspace_size(p.batch.rows_in(p.logits.axes), p.vocab.size);
  Workspaces needed;
  if (p.key) needed.main.bytes = bytes;
  if (!p.key || has_results_beyond_token(p)) needed.softmax.bytes = bytes;
  return needed;
}

Workspaces wanted_workspaces(const Problem& p) {
  const bool tiled = p.vocab.size >= kLeastTiledVocab && fastest_route(p) != Route::kCluster;
  Workspaces wanted = tiled ? tiled_workspaces(p) : Workspaces{};
  wanted.edits.bytes = edit_workspace_size(p);
  return wanted;
}

Route choose_route(const Problem& p, const Workspaces& workspaces, LaunchOverrides overrides) {
  const Workspaces needed = tiled_workspaces(p);
  const bool lacks_one = (needed.main.bytes && !workspaces.main.bytes) ||
                         (needed.softmax.bytes && !workspaces.softmax.bytes);
  const bool forced = overrides.block_threads || overrides.cluster_blocks > 1;
  const bool pays = !forced && !overrides.block_tiles && short_route_pays(p);
  if ((pays || overrides.row_lanes) && short_route_accepts(p)) return Route::kShort;
  return lacks_one || forced ? Route::kCluster : fastest_route(p);
}

}  // namespace jax_sample::cuda
