//! The end-to-end tests, in one program so that they link once. Slow ones are ignored, and `scripts/test` runs them.

mod architectures;
mod bad_files;
mod choices;
mod conversation;
mod dependencies;
mod emulator;
mod faults;
mod help;
mod kv_formats;
mod logits;
mod mistakes;
mod mutation;
mod other_models;
mod paging;
mod plan_file;
mod recipes;
mod selection;
mod several_gpus;
mod stored;
mod support;
mod tiers;
