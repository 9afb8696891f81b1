"""Speed and memory benchmarks against lm-eval, minicons and transformers. `make bench` runs them."""
