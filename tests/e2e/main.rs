//! End-to-end tests: real databases and real processes, a module for each topic.
//!
//! Those that need a database server are ignored by plain `cargo test`, and run by `tests/run`.

mod admin;
mod bystanders;
mod cancellation;
mod cases;
mod declarations;
mod endings;
mod failover;
mod groups;
mod habits;
mod harness;
mod idempotency;
mod identity;
mod messages;
mod migrations;
mod node;
mod rights;
mod round_trips;
mod service;
mod services;
mod sessions;
mod shell;
mod shop;
mod size;
mod stage;
mod steps;
mod warm_statements;
