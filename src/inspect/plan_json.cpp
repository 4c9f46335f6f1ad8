// Every string in the JSON is one of our own names, so nothing needs escaping.
#include "inspect/plan_json.h"

#include <locale>
#include <sstream>

#include "core/check.h"

namespace splitcore::inspect {
namespace {

constexpr int kFormatVersion = 1;

std::ostream& operator<<(std::ostream& json, Range range) {
  return json << '[' << range.begin << ',' << range.end << ']';
}

template <class Write>
void write_list(std::ostream& json, Range indices, const Write& write) {
  json << '[';
  for (int64_t index = indices.begin; index < indices.end; ++index) {
    if (index > indices.begin) json << ',';
    write(index);
  }
  json << ']';
}

void write_integers(std::ostream& json, const std::vector<int64_t>& values) {
  write_list(json, {0, std::ssize(values)}, [&](int64_t index) { json << values[index]; });
}

// Writes one value, or a list with one for each sequence. An unbounded edge is written as null.
void write_mask_field(std::ostream& json, const PerSequence& field, bool may_be_unbounded) {
  const auto write_value = [&](int64_t sequence) {
    const int64_t value = value_for(field, sequence);
    json << (may_be_unbounded && value == Mask::kUnbounded ? "null" : std::to_string(value));
  };
  const auto* values = std::get_if<std::vector<int64_t>>(&field);
  values != nullptr ? write_list(json, {0, std::ssize(*values)}, write_value) : write_value(0);
}

void write_problem(std::ostream& json, const AttentionPlan& plan) {
  const Problem& problem = plan.problem();
  const Mask& mask = problem.mask;
  write_integers(json << R"({"q_lens":)", problem.q_lens);
  write_integers(json << R"(,"kv_lens":)", problem.kv_lens);
  json << R"(,"q_heads":)" << problem.q_heads << R"(,"kv_heads":)" << problem.kv_heads
       << R"(,"head_dim":)" << problem.head_dim << R"(,"v_dim":)"
       << problem.v_dim.value_or(problem.head_dim) << R"(,"dtype":")" << problem.dtype
       << R"(","kv_format":)";
  if (problem.kv_format) {
    json << '"' << *problem.kv_format << '"';
  } else {
    json << "null";
  }
  json << R"(,"shared_prefix_len":)" << problem.shared_prefix_len << R"(,"batch_invariant":)"
       << problem.batch_invariant;
  write_mask_field(json << R"(,"mask":{"left":)", mask.left, true);
  write_mask_field(json << R"(,"right":)", mask.right, true);
  write_mask_field(json << R"(,"offset":)", mask.offset, false);
  write_mask_field(json << R"(,"prefix":)", mask.prefix, false);
  if (const BlockMask* blocks = plan.blocks()) {
    write_integers(json << R"(,"block_size":)", {blocks->size().queries, blocks->size().keys});
  }
  json << R"(,"align":")" << (mask.align == Align::kTopLeft ? "top_left" : "bottom_right")
       << R"("}})";
}

void write_block_fields(std::ostream& json, const RowBlock& block) {
  json << R"("sequence":)" << block.sequence << R"(,"kv_heads":)"
       << Range{block.first_head, block.first_head + block.heads} << R"(,"rows":)"
       << Range{block.first_row, block.row(block.rows - 1) + 1};
  if (block.row_step != 1) json << R"(,"row_step":)" << block.row_step;
}

void write_item(std::ostream& json, const AttentionPlan& plan, const Shares& shares,
                const Schedule& schedule, const Item& item) {
  const int64_t index = item.block.sequence;
  const Sequence sequence{.band = plan.workload().sequences[index],
                          .cascade_start = shares.passes.cascade_start(index)};
  const Pass pass{&schedule == &shares.passes.cascade, plan.problem().shared_prefix_len,
                  plan.shape().group};
  const KeySet visible = pass.keys_of(item.block, sequence);
  const int tile_keys = shares.model.tiles(item.block.is_decode).keys;
  const Range keys = shares.keys_of ? shares.keys_of(item) : visible.span(item.tiles, tile_keys);
  write_block_fields(json << '{', item.block);
  json << R"(,"keys":)" << keys << R"(,"tiles":)" << item.tiles.size() << R"(,"tile_keys":)"
       << tile_keys << R"(,"split":)" << (item.first_partial_row != Item::kWholeBlock);
  if (const KeySet own = visible.within(keys); !own.prefix.empty()) {
    json << R"(,"skipped":)" << Range{own.prefix.end, own.window.begin};
  }
  json << '}';
}

void write_schedule_fields(std::ostream& json, const AttentionPlan& plan, const Shares& shares,
                           const Schedule& schedule) {
  write_list(json << R"("workers":)", {0, std::ssize(schedule.worker_items)}, [&](int64_t worker) {
    json << R"({"cost":)" << schedule.worker_costs[worker] << R"(,"items":)";
    write_list(json, schedule.worker_items[worker], [&](int64_t item) {
      write_item(json, plan, shares, schedule, schedule.items[item]);
    });
    json << '}';
  });
  write_list(json << R"(,"merges":)", {0, std::ssize(schedule.merges)}, [&](int64_t merge) {
    write_block_fields(json << '{', schedule.merges[merge].block);
    json << R"(,"parts":)" << schedule.merges[merge].parts << '}';
  });
}

// The stream uses the classic locale, because the program's locale may put separators in numbers.
std::ostringstream json_stream() {
  std::ostringstream json;
  json.imbue(std::locale::classic());
  json << std::boolalpha;
  return json;
}

void write_plan_fields(std::ostream& json, const AttentionPlan& plan, const Shares& shares) {
  const Passes& passes = shares.passes;
  write_problem(json << R"("problem":)", plan);
  write_schedule_fields(json << ',', plan, shares, passes.main);
  write_list(json << R"(,"pooled":{"queries":)", {0, std::ssize(passes.cascade_queries)},
             [&](int64_t index) {
               json << '[' << passes.cascade_queries[index].sequence << ','
                    << passes.cascade_queries[index].query << ']';
             });
  write_schedule_fields(json << ',', plan, shares, passes.cascade);
  json << '}';
}

}  // namespace

std::string shares_json(const AttentionPlan& plan, const Shares& shares) {
  std::ostringstream json = json_stream();
  write_plan_fields(json << '{', plan, shares);
  json << '}';
  return json.str();
}

std::string plan_json(const AttentionPlan& plan) {
  std::ostringstream json = json_stream();
  json << R"({"version":)" << kFormatVersion << R"(,"isa":")" << plan.kernels_name()
       << R"(","workspace_bytes":)" << plan.workspace_bytes();
  write_plan_fields(json << ',', plan, {plan.passes(), plan.model()});
  json << '}';
  return json.str();
}

}  // namespace splitcore::inspect

std::string splitcore::Plan::to_json() const { return inspect::plan_json(*plan_); }
