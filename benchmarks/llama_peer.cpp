// llama.cpp's side of whole_model.py, which builds this program and talks to it through llama_peer.py.
//
//   llama_peer convert SOURCE TARGET FILE_TYPE
//   llama_peer run MODEL KEY_TYPE VALUE_TYPE FLASH THREADS
//
// `run` answers each line "PAST TOKENS CHUNK" with the seconds for TOKENS more after PAST, taken CHUNK at a time.
#include <llama.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <random>
#include <string>
#include <vector>

namespace {

void require(bool condition, const char* failed) {
  if (condition) return;
  std::cerr << "llama.cpp could not " << failed << ".\n";
  std::exit(1);
}

llama_context* open_context(llama_model* model, const llama_context_params& settings) {
  llama_context* const context = llama_init_from_model(model, settings);
  require(context, "make a context");
  return context;
}

void add_random_tokens(llama_context* context, int count, int chunk) {
  static std::minstd_rand random;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  for (; count > 0; count -= chunk) {
    std::vector<llama_token> tokens(std::min(count, chunk));
    for (llama_token& token : tokens) token = random() % vocabulary;
    require(llama_decode(context, llama_batch_get_one(tokens.data(), tokens.size())) == 0, "decode");
    llama_synchronize(context);
  }
}

// A context that holds `past` tokens of zeros. They cost a step as much as any others, and take no minutes to compute:
// a first context stops each pass after one node, and hands its state to a second that runs as usual.
llama_context* context_after(int past, llama_model* model, const llama_context_params& settings) {
  llama_context* const context = open_context(model, settings);
  if (!past) return context;
  llama_context_params stopping = settings;
  stopping.cb_eval = [](ggml_tensor*, bool is_asking, void*) { return is_asking; };
  llama_context* const filled = open_context(model, stopping);
  add_random_tokens(filled, past, settings.n_batch);
  std::vector<uint8_t> state(llama_state_seq_get_size(filled, 0));
  llama_state_seq_get_data(filled, state.data(), state.size(), 0);
  llama_free(filled);
  require(llama_state_seq_set_data(context, state.data(), state.size(), 0), "restore a state");
  return context;
}

void run(const std::vector<std::string>& words) {
  llama_model* const model = llama_model_load_from_file(words[1].c_str(), llama_model_default_params());
  require(model, "load the model");
  llama_context_params settings = llama_context_default_params();
  settings.type_k = ggml_type(std::stoi(words[2]));
  settings.type_v = ggml_type(std::stoi(words[3]));
  settings.flash_attn_type = words[4] == "1" ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  settings.n_threads = settings.n_threads_batch = std::stoi(words[5]);

  std::map<std::pair<int, int>, llama_context*> contexts;
  for (int past, tokens, chunk; std::cin >> past >> tokens >> chunk;) {
    llama_context*& context = contexts[{past, tokens}];
    if (!context) {
      settings.n_ctx = past + tokens;
      context = context_after(past, model, settings);
      add_random_tokens(context, 1, 1);  // the first step maps the weights in
    }
    const llama_memory_t memory = llama_get_memory(context);
    llama_memory_seq_rm(memory, 0, past, -1);
    const int64_t start = llama_time_us();
    add_random_tokens(context, tokens, chunk);
    const int64_t end = llama_time_us();
    require(llama_memory_seq_pos_max(memory, 0) == past + tokens - 1, "keep every token");
    std::cout << (end - start) / 1e6 << std::endl;
  }
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) { level == GGML_LOG_LEVEL_ERROR&& std::cerr << text; },
      nullptr);
  if (words.size() == 4 && words[0] == "convert") {
    llama_model_quantize_params settings = llama_model_quantize_default_params();
    settings.ftype = llama_ftype(std::stoi(words[3]));
    return llama_model_quantize(words[1].c_str(), words[2].c_str(), &settings);
  }
  require(words.size() == 6 && words[0] == "run", "understand the arguments");
  run(words);
}
