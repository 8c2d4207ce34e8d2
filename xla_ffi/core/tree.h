// A walk down a tree of drafted tokens, whose nodes are the last axis of a problem's batch.
//
// Only the rows that the walk reaches are read, and only their results are written.
#pragma once

#include "core/problem.h"

namespace jax_sample {

class Walk {
 public:
  // The rows that each walk may reach. A problem that has no tree walks from each row to no other.
  static JAX_SAMPLE_ANYWHERE uint32_t nodes(const Problem& p) {
    return p.parents.width > 0 ? p.parents.width : 1;
  }

  JAX_SAMPLE_INLINE Walk(const Problem& p, uint32_t sequence) : p_(p), root_(sequence * nodes(p)) {}

  JAX_SAMPLE_INLINE uint32_t row() const { return root_ + node_; }
  JAX_SAMPLE_INLINE bool is_at_root() const { return node_ == 0; }

  // Goes to the first child that has the token drawn at this node, and returns whether there is
  // one. `Group` is as SortedRow's. It looks only at later nodes, so it ends whatever the parents.
  template <class Group>
  JAX_SAMPLE_INLINE bool follow(int32_t token, Group& group) {
    const uint32_t count = nodes(p_);
    const int32_t* parents = p_.row_of(p_.parents, root_, count);
    const int32_t* tokens = p_.row_of(p_.node_tokens, root_, count);
    uint32_t child = count;
    JAX_SAMPLE_NO_UNROLL
    for (uint32_t at = node_ + 1 + group.lane(); at < count && token >= 0; at += group.lanes()) {
      if ((parents[at] == int32_t(node_)) & (tokens[at] == token)) child = min(child, at);
    }
    child = group.template reduce<Min>(child);
    if (group.lane() == 0) p_.path.set(root_ + depth_, node_);
    node_ = child, ++depth_;
    if (child < count) return true;
    JAX_SAMPLE_NO_UNROLL
    for (uint32_t at = depth_ + group.lane(); at < count; at += group.lanes())
      p_.path.set(root_ + at, -1);
    return false;
  }

 private:
  const Problem& p_;
  const uint32_t root_;
  uint32_t node_ = 0, depth_ = 0;
};

}  // namespace jax_sample
