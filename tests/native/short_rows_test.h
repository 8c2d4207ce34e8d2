#pragma once

#include "cases.h"

namespace jax_sample::test {

// The short route must agree with the sort bit for bit, however many lanes a row has.
void test_short_rows(Checks& checks, bool small);

}  // namespace jax_sample::test
