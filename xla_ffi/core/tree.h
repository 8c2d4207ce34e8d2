// A walk down a tree of drafted tokens, whose nodes are the last axis of a problem's batch.
//
// Only the rows that the walk reaches are read, and only their results are written.
#pragma once

#include "core/problem.h"

namespace jax_sample {

constexpr uint32_t kEndOfWalk = ~0u;

// The rows that each walk may reach. A problem that has no tree walks from each row to no other.
JAX_SAMPLE_ANYWHERE uint32_t tree_nodes(const Problem& p) {
  return p.parents.width > 0 ? p.parents.width : 1;
}

// Adds `row` to the path, and returns that of its first child that has the token drawn there.
// `Group` is as SortedRow's. This looks only at later nodes, so a walk ends whatever the parents.
template <class Group>
JAX_SAMPLE_INLINE uint32_t follow(const Problem& p, uint32_t tree, uint32_t row, uint32_t depth,
                                  int32_t token, Group& group) {
  const uint32_t count = tree_nodes(p), root = tree * count, node = row - root;
  // An operand with every axis but the nodes' has a row for each tree, which needs no division.
  const auto of_tree = [&](const Operand<int32_t>& operand) {
    return operand.axes + 1 == p.batch.all_axes ? operand.data + root
                                                : p.row_of(operand, root, count);
  };
  const int32_t *parents = of_tree(p.parents), *tokens = of_tree(p.node_tokens);
  uint32_t child = count;
  JAX_SAMPLE_NO_UNROLL
  for (uint32_t at = node + 1 + group.lane(); at < count && token >= 0; at += group.lanes()) {
    if ((parents[at] == int32_t(node)) & (tokens[at] == token)) child = min(child, at);
  }
  child = group.template reduce<Min>(child);
  if (group.lane() == 0) p.path.set(root + depth, node);
  if (child < count) return root + child;
  JAX_SAMPLE_NO_UNROLL
  for (uint32_t at = depth + 1 + group.lane(); at < count; at += group.lanes())
    p.path.set(root + at, -1);
  return kEndOfWalk;
}

}  // namespace jax_sample
