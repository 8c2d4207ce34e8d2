#include "cpu/repeated_rows.h"

#include "core/settings.h"
#include "cpu/passes.h"

namespace jax_sample::cpu {
namespace {

// The axes along which the rows differ in more than their noise.
AxisSet distinct_axes(const Problem& p) {
  AxisSet axes = 0;
  for_each_operand(p, [&](const char*, const auto& operand, int32_t) {
    const void* address = &operand;
    if (operand && address != &p.key && address != &p.noise_place) axes |= operand.axes;
  });
  return axes;
}

// The draws from `begin` up to `end`, of those that repeat the batch's row `first`.
struct Repeats {
  uint32_t first, begin, end;
  AxisSet axes;

  uint32_t row(const Batch& batch, uint32_t repeat) const {
    return first + batch.first_row_at(repeat, axes);
  }
};

void draw_repeats(const Problem& p, const Repeats& repeats, const Loops& loops) {
  // The cut's index lands where this row's token will go. It is -1 if the row is invalid.
  const uint32_t own_row = repeats.row(p.batch, repeats.begin);
  Problem cutting = p;
  cutting.task = Task::kCdfOrScore, cutting.cut_index = p.token, cutting.token = {},
  cutting.key = {};
  RowState<float> found;
  solve_row(cutting, own_row, loops, &found);
  const auto write_tokens = [&](auto token_of) {
    for (uint32_t repeat = repeats.begin; repeat < repeats.end; ++repeat) {
      const uint32_t row = repeats.row(p.batch, repeat);
      p.token.set(row, token_of(row));
    }
  };
  if (p.token.data[own_row] < 0) return write_tokens([](uint32_t) { return -1; });

  const float maximum = found.filter.maximum;
  const Scale<float> scale(maximum, draw_temperature(p.settings_of(own_row)), p.vocab.weight_unit);
  with_edited_source(p, p.edits_of(own_row).count, [&](auto source) {
    using Source = decltype(source);
    if constexpr (std::is_same_v<typename Source::Value, float>) {
      Passes<Source> passes(p.logits_of<Source>(own_row), loops);
      StreamedRow whole(passes, {maximum});
      // Hashing a listed token takes about as long as a vector loop takes to pass over 64.
      const uint32_t kept = passes.gather({found.kept.cut, Order<float>::at_most(maximum)}).count;
      const bool listed = kept <= std::min<uint32_t>(passes.list_capacity(), 8 + p.vocab.size / 64);
      if (listed) passes.sort(kept, scale, false);
      write_tokens([&](uint32_t row) {
        const Draw draw = {scale, p.noise_of(row, p.settings_of(row))};
        return listed ? passes.sorted(kept, scale.temperature).draw(found.kept.cut, draw)
                      : whole.draw(found.kept.cut, draw);
      });
    }
  });
}

}  // namespace

bool repeated_rows_accept(const Problem& p) {
  constexpr int64_t kLeastRepeats = 8;
  const bool filtered = p.top_k || p.top_p || p.min_p || p.bitmask;
  return p.task == Task::kSample && filtered && !has_results_beyond_token(p) &&
         p.batch.rows_in(p.batch.all_axes & ~distinct_axes(p)) >= kLeastRepeats;
}

void solve_repeated_rows(const Problem& p, const Loops& loops, const ThreadPool& pool) {
  const AxisSet distinct = distinct_axes(p), repeated = p.batch.all_axes & ~distinct;
  const int64_t rows = p.batch.rows_in(distinct), repeats = p.batch.rows_in(repeated);
  // If there are fewer rows than threads, several threads each select a row's cut for themselves.
  const int64_t parts = std::clamp<int64_t>(pool.threads / rows, 1, repeats);
  for_each_item(rows * parts, repeats / parts * p.vocab.size, pool, [&](uint32_t item) {
    const int64_t part = item % parts;
    draw_repeats(p,
                 {p.batch.first_row_at(item / parts, distinct), uint32_t(repeats * part / parts),
                  uint32_t(repeats * (part + 1) / parts), repeated},
                 loops);
  });
}

}  // namespace jax_sample::cpu
