"""`--prompt-cache` under llama.cpp, whose server saves and restores a slot only when it is told to."""
