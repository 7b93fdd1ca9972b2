// The calls of llama.h that take structures, whose layout changes between releases. Python's ctypes makes the others.
#include <memory>

#include "ggml/tensors.h"
#include "llama.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

namespace {

using namespace kvpack::ggml;

enum Role { kKeyRows, kValueRows, kSinkLogits, kQueries };
// A float32 tensor of a layer's attention. The queries come last.
using Watch = void (*)(Role, int layer, const void* data, const int64_t* sizes, const size_t* strides, bool interleaved,
                       float scale, float softcap);

bool show_attention(ggml_tensor* op, bool is_asking, void* watcher) {
  const bool attends = op->op == GGML_OP_FLASH_ATTN_EXT;
  if (!attends && op->op != GGML_OP_SET_ROWS) return !is_asking;
  const auto name = cache_name_of(root_of(attends ? op->src[kKeySource] : op));
  if (is_asking || !name) return name || !is_asking;
  const AttentionParameters parameters = attends ? parameters_of(op) : AttentionParameters{};
  const auto show = [&](Role role, const ggml_tensor* tensor) {
    reinterpret_cast<Watch>(watcher)(role, name->layer, tensor->data, tensor->ne, tensor->nb,
                                     has_interleaved_rotary(tensor), parameters.scale, parameters.softcap);
  };
  if (attends && op->src[kSinks]) show(kSinkLogits, op->src[kSinks]);
  show(attends ? kQueries : name->side == kKeys ? kKeyRows : kValueRows, op->src[0]);
  return true;
}

ggml_type type_named(const char* name) {
  int type = 0;
  while (type < GGML_TYPE_COUNT &&
         (!ggml_type_name(ggml_type(type)) || std::strcmp(ggml_type_name(ggml_type(type)), name)))
    type++;
  return ggml_type(type);
}

}  // namespace

// With a null backend, this is llama.cpp as it comes.
EXPORT llama_model* kvpack_load_model(const char* path, const char* backend, bool only_vocabulary) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) { level == GGML_LOG_LEVEL_ERROR&& std::fputs(text, stderr); },
      nullptr);
  if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) ggml_backend_load_all();
  if (backend && !ggml_backend_dev_by_name("KVPACK")) {
    const ggml_backend_reg_t loaded = ggml_backend_load(backend);
    if (!loaded) return nullptr;
    *static_cast<bool*>(ggml_backend_reg_get_proc_address(loaded, "kvpack_announces_packing")) = false;
  }
  ggml_backend_dev_t devices[] = {backend ? ggml_backend_dev_by_name("KVPACK") : nullptr, nullptr};
  llama_model_params settings = llama_model_default_params();
  settings.devices = devices, settings.n_gpu_layers = -1, settings.vocab_only = only_vocabulary;
  settings.progress_callback = [](float, void*) { return true; };
  return llama_model_load_from_file(path, settings);
}

// A `hollow` context stops each pass after its first operation, which fills its cells with zeros in no time.
EXPORT llama_context* kvpack_new_context(llama_model* model, const char* key_type, const char* value_type, Watch watch,
                                         int cells, int sequences, int threads, bool packed, bool flash, bool unified,
                                         bool hollow) {
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = cells, settings.n_seq_max = sequences, settings.kv_unified = unified, settings.swa_full = false;
  settings.n_threads = settings.n_threads_batch = threads;
  settings.type_k = type_named(key_type), settings.type_v = type_named(value_type), settings.offload_kqv = packed;
  settings.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  if (watch) settings.cb_eval = show_attention, settings.cb_eval_user_data = reinterpret_cast<void*>(watch);
  if (hollow) settings.cb_eval = [](ggml_tensor*, bool is_asking, void*) { return is_asking; };
  return llama_init_from_model(model, settings);
}

// Each entry is a token, its position, its sequence, and whether its logits are wanted.
EXPORT int kvpack_decode(llama_context* context, const int32_t (*entries)[4], int count) {
  const std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext*)> batch(llama_batch_ext_init(context),
                                                                           llama_batch_ext_free);
  for (int i = 0; i < count; i++) {
    const auto& [token, position, sequence, wanted] = entries[i];
    const llama_pos positions[] = {position, position, position, 0};  // for models with several axes
    if (llama_batch_ext_add_token(batch.get(), sequence, token) != i) return -1;
    llama_batch_ext_set_pos(batch.get(), i, positions), llama_batch_ext_set_output_logits(batch.get(), i, wanted);
  }
  const int status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get());
  llama_synchronize(context);
  return status;
}
