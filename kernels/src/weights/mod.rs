//! Weight types: their GGUF blocks, their repacked layouts, and the way from one to the other.

pub mod layout;
