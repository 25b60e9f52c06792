//! Compiles a GGUF model into a verified plan.
