#include "latent/entry.h"

#include "latent/latent.h"

namespace kvpack {

PyObject* run_latent_call(Fields arguments) {
  const BoundCache& bound = bound_cache(arguments.object());
  const Tensor q = arguments.tensor("q");
  LatentCall call{{bound.kv, q, arguments.tensor("k"), arguments.tensor("v"), arguments.tensor("out"),
                   arguments.dense<float>("lse", {q.batch, q.heads, q.tokens}),
                   arguments.options(q.heads, static_cast<int>(q.width)), arguments.integer() != 0},
                  arguments.integer() != 0,
                  !arguments.skip_none(),
                  {}};
  if (call.sparse) {
    const Array selected = arguments.array("selected", dlpack::kInt32, 3);
    require(selected.shape[0] == q.batch && selected.shape[1] == q.tokens, "selected must be [batch, tokens, count].");
    require_within("The length of a selection", selected.shape[2], 0, INT32_MAX / 2);
    call.selected = {reinterpret_cast<const int32_t*>(selected.data), static_cast<int32_t>(selected.shape[2]),
                     selected.strides[0], selected.strides[1]};
  }
  {
    const int threads = arguments.int32();
    const ReleasedGil released;
    run_latent(*bound.kernels, call, threads);
  }
  return Py_NewRef(Py_None);
}

}  // namespace kvpack
