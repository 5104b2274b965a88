"""The graph that models are written in, and its derivatives. It knows neither torch nor LLVM."""
