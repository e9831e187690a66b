//! End-to-end tests: real databases and real processes, a module for each topic.
//!
//! Those that need a database server are ignored by plain `cargo test`, and run by `tests/run`.

mod admin;
mod cancellation;
mod cases;
mod endings;
mod failover;
mod habits;
mod service;
mod harness;
mod declarations;
mod identity;
mod migrations;
mod node;
mod rights;
mod round_trips;
mod shell;
mod shop;
mod size;
mod stage;
mod bystanders;
mod services;
mod sessions;
