//! Rescind's coordinator: a raft group that holds global row locks, and each transaction's one decision.
//!
//! The `rescind` program runs it as a server, and [`embed`] runs one inside a test or a demo.
//!
//! [`state`], [`leader`] and [`raft`] make up a [`node`], which has no I/O or clock of its own. The [`server`]
//! gives it a [`folder`], sockets and ticks.

mod admin;
mod backup;
pub mod cli;
pub mod folder;
pub mod leader;
pub mod node;
mod otlp;
pub mod raft;
mod rpc;
pub mod security;
pub mod server;
pub mod settings;
pub mod state;

pub use server::{Embedded, embed};

/// The format of the data folder, of log entries, snapshots and backups. A newer one is refused.
pub const FORMAT_VERSION: u32 = 1;
