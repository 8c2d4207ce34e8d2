#include "cpu/verify.h"

#include "core/block_rule.h"
#include "cpu/passes.h"

namespace jax_sample::cpu {
namespace {

// These two return -1 if the residual is empty.
int32_t draw_by_noise(const Verification& v, uint32_t row, const Residual& residual,
                      const Loops& loops) {
  const Distribution& target = residual.target;
  return with_edited_source(v.target, target.edits().count, [&](auto source) {
    using Source = decltype(source);
    Candidate best = Residual::worst();
    if constexpr (std::is_same_v<typename Source::Value, float>) {
      Passes<Source> passes(v.target.logits_of<Source>(row), loops);
      // The few heaviest tokens go first. Their best score puts most of the others out of reach.
      const SortKeyOf<float> heavy = max(target.cut(), residual.scale.cut_at(Draw::kHeavyZ));
      best = passes.draw_in_window({heavy, Order<float>::kNothing}, residual, best);
      const SortKeyOf<float> reach = max(target.cut(), residual.reach(Draw::score(best)));
      if (reach < heavy) best = passes.draw_in_window({reach, heavy - 1}, residual, best);
    }
    return best == Residual::worst() ? -1 : Order<float>::index(best);
  });
}

Weight weigh_tile(const Residual& residual, uint32_t tile) {
  Weight sum = 0;
  for (int32_t at = 0; at < kTileTokens; ++at) {
    const int32_t token = tile * kTileTokens + at;
    sum += residual.weight(residual.target.kept_logit(token), token);
  }
  return sum;
}

int32_t invert_cdf(const Verification& v, uint32_t number, const Residual& residual) {
  const auto weight = [&](int32_t token) {
    return residual.weight(residual.target.kept_logit(token), token);
  };
  Weight *tile_weights = v.tile_weights + uint64_t(number) * v.tiles, total = 0;
  for (uint32_t tile = 0; tile < v.tiles; ++tile)
    total += tile_weights[tile] = weigh_tile(residual, tile);
  if (total == 0) return -1;
  Weight target = uint128_t(residual.noise.cdf_uniform()) * total >> 64;
  uint32_t tile = 0;
  for (; target >= tile_weights[tile]; ++tile) target -= tile_weights[tile];
  int32_t token = tile * kTileTokens;
  for (; target >= weight(token); ++token) target -= weight(token);
  return token;
}

void find_statistics(const Sequence& sequence, uint32_t at, const Loops& loops) {
  const Verification& v = sequence.verification();
  solve_row(v.target, sequence.target_row(at), loops);
  if (v.draft.logits && sequence.drafted(at) >= 0)
    solve_row(v.draft, sequence.draft_row(at), loops);
}

// These two return the position of the last draw. The rows that cannot be reached are never read.
uint32_t stop_by_token(const Sequence& sequence, const Loops& loops) {
  for (uint32_t at = 0;; ++at) {
    find_statistics(sequence, at, loops);
    if (Position(sequence, at).judge() != Position::Verdict::kAccepted) return at;
  }
}

uint32_t stop_by_block(const Sequence& sequence, const Loops& loops) {
  const BlockRule rule(sequence);
  for (uint32_t at = 0; at == 0 || rule.goes_on(at - 1); ++at) {
    find_statistics(sequence, at, loops);
    Position position(sequence, at);
    position.judge();
    rule.record(at, position);
  }
  return rule.stop(rule.find_doubts(), [&](SequenceState& doubt) {
    Weight total = 0;
    for (uint32_t tile = 0; tile < sequence.verification().tiles; ++tile)
      total += weigh_tile(BlockRule::residual_of(doubt), tile);
    return total;
  });
}

void verify_sequence(const Verification& v, uint32_t number, const Loops& loops) {
  const Sequence sequence(v, number);
  const uint32_t at = (v.by_block ? stop_by_block : stop_by_token)(sequence, loops);
  if (Position(sequence, at).judge() == Position::Verdict::kInvalid)
    return sequence.write(-1, -1, 0, 1);
  Residual residual = Residual::at(sequence, at);
  const auto draw = [&] {
    return v.tile_weights ? invert_cdf(v, number, residual)
                          : draw_by_noise(v, sequence.target_row(at), residual, loops);
  };
  int32_t token = draw();
  if (token < 0) residual.ignore_draft(), token = draw();
  sequence.write(at, token, 0, 1);
}

}  // namespace

void verify(const Verification& v, const Loops& loops, const ThreadPool& pool) {
  make_edits(v.target, pool), make_edits(v.draft, pool);
  const int64_t rows = 2 * int64_t(v.draft_tokens.width) + 1;
  for_each_item(v.sequences.batch.rows, rows * v.target.vocab.size, pool,
                [&](uint32_t number) { verify_sequence(v, number, loops); });
}

}  // namespace jax_sample::cpu
