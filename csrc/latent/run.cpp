// Splits latent attention over sequences, query rows and context, and merges the parts.
#include <algorithm>
#include <string>
#include <vector>

#include "latent/latent.h"
#include "operations.h"
#include "parallel.h"
#include "require.h"

namespace kvpack {
namespace {

// Each part begins by scoring many tokens twice, so there are only as many as keep the threads busy.
constexpr int kTasksPerThread = 2;
// Fewer would not pay for rotating the queries and the output.
constexpr int kLeastTokensPerTask = 8 * kPageTokens;

struct Job {
  Tile tile;
  Range range;  // of positions, or of a selection's entries
  int parts = 1;
  size_t partials = 0;  // where its parts' results lie, if it has several

  int size() const { return std::max(range.last - range.first, 0); }

  // No two parts share a page.
  int boundary(int part) const {
    if (part == parts) return range.first + size();
    return std::max(range.first,
                    static_cast<int>(range.first + int64_t{size()} * part / parts) / kPageTokens * kPageTokens);
  }
};

std::vector<Job> list_jobs(const LatentCall& call) {
  const int group = static_cast<int>(call.q.heads / call.kv.kv_heads);
  std::vector<Job> jobs;
  for (int sequence = 0; sequence < call.kv.sequences; sequence++) {
    const Span& span = call.kv.spans[sequence];
    for (int head = 0; head < call.kv.kv_heads; head++) {
      for (int row = 0, rows; row < span.tokens * group; row += rows) {
        // Each token has a selection of its own.
        rows = std::min(kTileRows, call.sparse ? group - row % group : span.tokens * group - row);
        const Range visible{visible_to(call, span, row / group).first,
                            visible_to(call, span, (row + rows - 1) / group).last};
        jobs.push_back({{sequence, head, row, rows}, call.sparse ? Range{0, call.selected.count} : visible});
      }
    }
  }
  return jobs;
}

void attend_latent(const Kernels& kernels, const LatentCall& call, int threads) {
  std::vector<Job> jobs = list_jobs(call);
  int64_t tokens = 0;
  for (const Job& job : jobs) tokens += job.size();
  const int64_t per_task =
      std::max<int64_t>(kLeastTokensPerTask, threads == 1 ? tokens : tokens / (kTasksPerThread * threads));

  const size_t row_floats = partial_floats(output_width(call));
  size_t partial_count = 0;
  std::vector<std::pair<int, int>> tasks;  // a job and its part
  for (Job& job : jobs) {
    job.parts = std::max(1, static_cast<int>((job.size() + per_task / 2) / per_task));
    job.partials = partial_count;
    if (job.parts > 1) partial_count += job.parts * job.tile.rows * row_floats;
    for (int part = 0; part < job.parts; part++) tasks.emplace_back(&job - jobs.data(), part);
  }
  const std::unique_ptr<float[]> partials(new float[partial_count]);
  std::vector<std::atomic<int>> parts_done(jobs.size());

  Call merging = call;
  merging.kv.values.width = output_width(call);
  const LatentKernels& latent = *kernels.latent;
  const size_t scratch_bytes = latent.scratch_bytes + kTileRows * partial_floats(kMaxWidth) * sizeof(float);
  for_each_task(tasks.size(), threads, scratch_bytes, [&](size_t i, std::byte* scratch) {
    const auto [index, part] = tasks[i];
    const Job& job = jobs[index];
    float* results = job.parts > 1 ? &partials[job.partials] : reinterpret_cast<float*>(scratch + latent.scratch_bytes);
    latent.attend(call, job.tile, {job.boundary(part), job.boundary(part + 1)},
                  results + part * job.tile.rows * row_floats, scratch);
    if (++parts_done[index] == job.parts) kernels.finish(merging, job.tile, results, job.parts);
  });
}

// Checks what sets a latent call apart, and returns the ordinary call that touches the same memory.
Call as_ordinary(const LatentCall& call) {
  const PagedKV& kv = call.kv;
  require(call.q.data && call.out.data, "A call needs queries and an output.");
  Call ordinary = call;
  if (!call.latent) return ordinary;
  require_within("A latent cache's KV head count", kv.kv_heads, 1, 1);
  if (call.q.width != kv.keys.width + kv.values.width || call.out.width != kv.keys.width) {
    throw std::invalid_argument("This latent cache needs q of width " +
                                std::to_string(kv.keys.width + kv.values.width) + " and out of width " +
                                std::to_string(kv.keys.width) + ", not " + std::to_string(call.q.width) + " and " +
                                std::to_string(call.out.width) + ".");
  }
  ordinary.q.width = kv.keys.width, ordinary.out.width = kv.values.width;
  return ordinary;
}

}  // namespace

void run_latent(const Kernels& kernels, const LatentCall& call, int threads) {
  Call ordinary = as_ordinary(call);
  check(ordinary, threads);
  attend_latent(kernels, call, threads);
  if (call.latent) ordinary.q = {};
  if (call.k.data) store(kernels, ordinary, threads);
}

}  // namespace kvpack
