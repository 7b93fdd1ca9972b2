"""llama.cpp on kvpack's ggml backend, which is in csrc/ggml. See docs/llama-cpp.md."""
