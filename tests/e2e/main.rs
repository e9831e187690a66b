//! End-to-end tests: real databases and real processes, a module for each topic.
//!
//! Those that need a database server are ignored by plain `cargo test`, and run by `tests/run`.

mod harness;
