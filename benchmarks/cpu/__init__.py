"""moeforge on the CPU beside llama.cpp and transformers: `make bench`."""
