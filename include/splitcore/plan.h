#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "splitcore/attention.h"

namespace splitcore {

class AttentionPlan;

/// All that decides how the work is shared.
struct Problem {
  std::vector<int64_t> q_lens;
  std::vector<int64_t> kv_lens;
  int64_t q_heads = 0;
  int64_t kv_heads = 0;
  /// The length of the dot product.
  int64_t head_dim = 0;
  /// By default head_dim.
  std::optional<int64_t> v_dim = {};
  DType dtype = DType::kFloat32;
  std::optional<Format> kv_format = {};
  /// Its tensors are borrowed by each run that does not bring its own.
  Mask mask = {};
  int64_t shared_prefix_len = 0;
  bool batch_invariant = false;
};

struct PlanOptions {
  Device device = Device::kCpu;
  /// The most workers to use, from 1 to 4096. By default `get_num_threads()`, or two for each of
  /// the GPU's multiprocessors.
  std::optional<int64_t> workers = {};
  /// The GPU whose multiprocessors count; by default the current one. The plan runs on any.
  std::optional<int> gpu = {};
};

struct RunOptions {
  /// q_lens must be the planned ones. kv_lens may be shorter than the planned ones.
  Sequences sequences = {};
  Scoring scoring = {};
  /// In place of those in the plan's mask.
  std::optional<TensorView> tree = {};
  std::optional<TensorView> keep = {};
  /// Empty, or at least `workspace_bytes()` on the tensors' device, that nothing else uses until
  /// the work has ended.
  std::span<std::byte> workspace = {};
  Executor* executor = nullptr;
  CudaStream stream = nullptr;
};

/// A problem's visible tiles, cut into equal shares. Immutable, cheap to copy, and safe to run
/// from several threads at once.
class Plan {
 public:
  explicit Plan(Problem problem, const PlanOptions& options = {});

  void run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options = {}) const;

  /// The modelled nanoseconds of each worker in use.
  std::vector<int64_t> worker_costs() const;
  size_t workspace_bytes() const;
  /// The problem, each worker's items and the merges.
  std::string to_json() const;

 private:
  std::shared_ptr<const AttentionPlan> plan_;
};

}  // namespace splitcore
