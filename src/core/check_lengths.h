// Checks of what is given for each sequence.
#pragma once

#include <span>
#include <string_view>

#include "core/pages.h"

namespace splitcore {

void check_lengths(std::string_view name, std::span<const int64_t> lens, int64_t batch,
                   int64_t capacity);
// The lengths, already checked, must use every packed token.
void check_total(std::string_view name, std::span<const int64_t> lens, int64_t tokens);

PageTable check_page_table(const TensorView& table, int64_t batch, int64_t page_slots);
// How many tokens one sequence's row of the table can hold.
int64_t capacity_of(const PageTable& pages);
// The ids of the pages that hold these tokens must lie in the pool; others may be anything.
void check_page_ids(const PageTable& pages, int64_t sequence, Range tokens, int64_t pool_pages);

}  // namespace splitcore
