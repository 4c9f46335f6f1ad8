// The plan as JSON; docs/api.md defines the fields. Every value is a number or one of our names,
// so nothing needs escaping.
#include <locale>
#include <sstream>

#include "api/plan_state.h"
#include "core/check.h"

namespace splitcore {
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

void write_mask_field(std::ostream& json, const PerSequence& field, bool may_be_unbounded) {
  const auto write_value = [&](int64_t sequence) {
    const int64_t value = value_for(field, sequence);
    json << (may_be_unbounded && value == Mask::kUnbounded ? "null" : std::to_string(value));
  };
  const auto* values = std::get_if<std::vector<int64_t>>(&field);
  values != nullptr ? write_list(json, {0, std::ssize(*values)}, write_value) : write_value(0);
}

void write_problem(std::ostream& json, const Problem& problem) {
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
  json << R"(,"align":")" << (mask.align == Align::kTopLeft ? "top_left" : "bottom_right")
       << R"("}})";
}

void write_block_fields(std::ostream& json, const RowBlock& block) {
  json << R"("sequence":)" << block.sequence << R"(,"kv_heads":)"
       << Range{block.first_head, block.first_head + block.heads} << R"(,"rows":)"
       << Range{block.first_row, block.first_row + block.rows};
}

void write_item(std::ostream& json, const detail::PlanState& plan, const Schedule& schedule,
                const Item& item) {
  const Problem& problem = plan.problem;
  const int64_t sequence = item.block.sequence;
  const Pass pass{&schedule == &plan.passes.pooled, problem.shared_prefix_len,
                  plan.tiling.shape.group};
  const KeySet visible =
      pass.keys_of(item, band_of(problem, sequence), plan.passes.pool_start(sequence));
  const int tile_keys = plan.tiling.model.tiles(item.block.narrow).keys;
  const Range keys = item.keys.value_or(visible.span(item.tiles, tile_keys));
  write_block_fields(json << '{', item.block);
  json << R"(,"keys":)" << keys << R"(,"tiles":)" << item.tiles.size() << R"(,"tile_keys":)"
       << tile_keys << R"(,"split":)" << (item.first_partial_row != Item::kWholeBlock);
  if (const KeySet own = visible.within(keys); !own.prefix.empty()) {
    json << R"(,"skipped":)" << Range{own.prefix.end, own.window.begin};
  }
  json << '}';
}

void write_schedule_fields(std::ostream& json, const detail::PlanState& plan,
                           const Schedule& schedule) {
  write_list(json << R"("workers":)", {0, std::ssize(schedule.worker_items)}, [&](int64_t worker) {
    json << R"({"cost":)" << schedule.worker_costs[worker] << R"(,"items":)";
    write_list(json, schedule.worker_items[worker],
               [&](int64_t item) { write_item(json, plan, schedule, schedule.items[item]); });
    json << '}';
  });
  write_list(json << R"(,"merges":)", {0, std::ssize(schedule.merges)}, [&](int64_t merge) {
    write_block_fields(json << '{', schedule.merges[merge].block);
    json << R"(,"parts":)" << schedule.merges[merge].parts << '}';
  });
}

std::ostringstream json_stream() {
  std::ostringstream json;
  json.imbue(std::locale::classic());
  json << std::boolalpha;
  return json;
}

void write_plan_fields(std::ostream& json, const detail::PlanState& plan) {
  const Passes& passes = plan.passes;
  write_problem(json << R"("problem":)", plan.problem);
  write_schedule_fields(json << ',', plan, passes.main);
  write_list(json << R"(,"pooled":{"queries":)", {0, std::ssize(passes.pool)}, [&](int64_t index) {
    json << '[' << passes.pool[index].sequence << ',' << passes.pool[index].query << ']';
  });
  write_schedule_fields(json << ',', plan, passes.pooled);
  json << '}';
}

}  // namespace

std::string detail::PlanState::shares_json() const {
  std::ostringstream json = json_stream();
  write_plan_fields(json << '{', *this);
  json << '}';
  return json.str();
}

std::string Plan::to_json() const {
  std::ostringstream json = json_stream();
  json << R"({"version":)" << kFormatVersion << R"(,"isa":")"
       << (state_->gpu_tasks ? "cuda" : state_->tiling.kernels->name) << R"(","workspace_bytes":)"
       << workspace_bytes();
  write_plan_fields(json << ',', *state_);
  json << '}';
  return json.str();
}

}  // namespace splitcore
