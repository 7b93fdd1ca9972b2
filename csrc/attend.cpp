// Splits attention over sequences, heads, query rows and context, and merges the parts.
#include <algorithm>
#include <optional>
#include <vector>

#include "latent/latent.h"
#include "operations.h"
#include "parallel.h"

namespace kvpack {
namespace {

// Up to 8 threads the split does not depend on their number, and so neither does the rounding of the result.
constexpr int kLeastTasks = 16;
constexpr int kTasksPerThread = 2;
// The last quarter of the work comes in tasks of a quarter the size, so that the threads finish together.
constexpr int kTailShare = 4;
// Fewer pages would not pay for rotating the queries and the output.
constexpr int kLeastPagesPerTask = 32;
// In query rows times pages. Less is done before a second thread has woken up.
constexpr int kLeastParallelWork = 12;
// From here on a chunk attends to itself with a query row in each lane, as a latent does, which is a matrix product.
constexpr int kLongChunkTokens = 32;

struct Job {
  Tile tile;
  int first_page, pages;
  int64_t bytes;  // of those pages
  Range own;      // the positions in a long chunk that its first part attends to. The pages then leave the chunk out.
  int parts = 1;
  size_t partials = 0;  // where its parts' results lie, if it has several

  bool has_own() const { return own.first < own.last; }
};

struct Task {
  int job, part;
};

// The two calls that a long chunk is split into.
struct LongChunk {
  explicit LongChunk(const Call& call) : own{call, false, false, {}}, past(call) { past.k = past.v = {}; }

  LatentCall own;
  Call past;
};

std::vector<Job> list_jobs(const Call& call) {
  const int group = static_cast<int>(call.q.heads / call.kv.kv_heads);
  std::vector<Job> jobs;
  for (int sequence = 0; sequence < call.kv.sequences; sequence++) {
    const Span& span = call.kv.spans[sequence];
    const bool is_long = call.k.data && span.tokens >= kLongChunkTokens;
    for (int head = 0; head < call.kv.kv_heads; head++) {
      const int64_t bytes = page_bytes(format_of(call.kv.keys, head), call.kv.keys.width, true) +
                            page_bytes(format_of(call.kv.values, head), call.kv.values.width, false);
      for (int row = 0; row < span.tokens * group; row += kTileRows) {
        const int rows = std::min(kTileRows, span.tokens * group - row);
        const int first = visible_to(call, span, row / group).first;
        const int end = visible_to(call, span, (row + rows - 1) / group).last, last = is_long ? span.length : end;
        const int pages = first < last ? (last - 1) / kPageTokens + 1 - first / kPageTokens : 0;
        jobs.push_back(
            {{sequence, head, row, rows}, first / kPageTokens, pages, pages * bytes, {std::max(first, last), end}});
      }
    }
  }
  return jobs;
}

}  // namespace

void attend(const Kernels& kernels, const Call& call, int threads) {
  std::vector<Job> jobs = list_jobs(call);
  int64_t bytes = 0, work = 0;
  for (const Job& job : jobs) bytes += job.bytes, work += int64_t{job.pages + job.has_own()} * job.tile.rows;
  // By bytes, because heads may differ in bits.
  const int64_t task_bytes = bytes / std::max(kLeastTasks, kTasksPerThread * threads) + 1;

  int64_t bytes_left = bytes;
  const size_t row_floats = partial_floats(call.kv.values.width);
  size_t partial_count = 0;
  std::vector<Task> tasks;
  for (Job& job : jobs) {
    const int most_parts = (job.pages + kLeastPagesPerTask / 2) / kLeastPagesPerTask;
    const int64_t size = (bytes_left -= job.bytes) < bytes / kTailShare ? task_bytes / kTailShare + 1 : task_bytes;
    job.parts = std::max(1, std::min(most_parts, static_cast<int>((job.bytes + size / 2) / size)));
    job.partials = partial_count;
    if (job.parts > 1) partial_count += job.parts * job.tile.rows * row_floats;
    for (int part = 0; part < job.parts; part++) tasks.push_back({static_cast<int>(&job - jobs.data()), part});
  }
  const std::unique_ptr<float[]> partials(new float[partial_count]);
  std::vector<std::atomic<int>> parts_done(jobs.size());

  std::optional<LongChunk> long_chunk;
  if (std::any_of(jobs.begin(), jobs.end(), [](const Job& job) { return job.has_own(); })) long_chunk.emplace(call);
  const size_t kernel_bytes = std::max(kernels.scratch_bytes, kernels.latent->scratch_bytes);
  const size_t scratch_bytes = kernel_bytes + kTileRows * partial_floats(kMaxWidth) * sizeof(float);
  for_each_task(
      tasks.size(), work < kLeastParallelWork ? 1 : threads, scratch_bytes, [&](size_t i, std::byte* scratch) {
        const Task& task = tasks[i];
        const Job& job = jobs[task.job];
        const auto boundary = [&](int part) {
          return job.first_page + static_cast<int>(int64_t{job.pages} * part / job.parts);
        };
        float* results = job.parts > 1 ? &partials[job.partials] : reinterpret_cast<float*>(scratch + kernel_bytes);
        float* const partial = results + task.part * job.tile.rows * row_floats;
        const bool with_own = job.has_own() && task.part == 0;
        if (with_own) kernels.latent->attend(long_chunk->own, job.tile, job.own, partial, scratch);
        if (job.pages || !with_own) {
          const Range pages{boundary(task.part), boundary(task.part + 1)};
          kernels.attend(job.has_own() ? long_chunk->past : call, job.tile, pages, partial, with_own, scratch);
        }
        if (++parts_done[task.job] == job.parts) kernels.finish(call, job.tile, results, job.parts);
      });
}

}  // namespace kvpack
