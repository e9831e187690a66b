//! Query parameters and request bodies. Most are the CLI's flags too.

use clap::Args;
use serde::{Deserialize, Serialize};

use super::State;

#[derive(Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TransactionFilter {
    #[arg(long)]
    pub state: Option<State>,
    /// Part of the transaction's name
    #[arg(long)]
    pub name: Option<String>,
    /// Part of the name of the service that began it
    #[arg(long)]
    pub service: Option<String>,
    /// A database's id or label
    #[arg(long)]
    pub database: Option<String>,
    /// Such as 30s or 5min
    #[arg(long = "older-than", value_name = "DURATION", value_parser = milliseconds)]
    pub min_age_ms: Option<u64>,
    /// The start of its id or of its trace id
    #[arg(long)]
    pub id: Option<String>,
    #[arg(long)]
    pub offset: Option<usize>,
    /// [default: 50]
    #[arg(long)]
    pub limit: Option<usize>,
}

fn milliseconds(text: &str) -> Result<u64, humantime::DurationError> {
    Ok(humantime::parse_duration(text)?.as_millis().try_into().unwrap_or(u64::MAX))
}

#[derive(Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LockFilter {
    /// A database's id or label
    #[arg(long)]
    pub database: Option<String>,
    /// Part of the table's name
    #[arg(long)]
    pub table: Option<String>,
    #[arg(long)]
    pub offset: Option<usize>,
    /// [default: 50]
    #[arg(long)]
    pub limit: Option<usize>,
}

#[derive(Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Paging {
    #[arg(long)]
    pub offset: Option<usize>,
    /// [default: 50]
    #[arg(long)]
    pub limit: Option<usize>,
}

/// What every action leaves in the audit trail.
#[derive(Args, Clone, Serialize, Deserialize)]
pub struct Justification {
    /// Why, for the audit trail
    #[arg(long)]
    pub reason: String,
    /// Who you are, for the audit trail
    #[arg(long, env = "USER", default_value = "", hide_default_value = true)]
    #[serde(default)]
    pub by: String,
}

#[derive(Serialize, Deserialize)]
pub struct Resolution {
    pub choice: Choice,
    /// An id or a label. May be left out if only one waits for an admin.
    pub database: Option<String>,
    /// Of the [`super::Undo`] that was shown. Needed to restore.
    pub fingerprint: Option<String>,
    #[serde(flatten)]
    pub why: Justification,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Choice {
    KeepCurrent,
    Restore,
}

#[derive(Args, Serialize, Deserialize)]
pub struct NewNode {
    /// An id that the cluster has never used
    pub id: u64,
    /// Where the others reach its --listen address
    pub address: String,
    #[command(flatten)]
    #[serde(flatten)]
    pub why: Justification,
}

#[derive(Args, Serialize, Deserialize)]
pub struct NewLeader {
    /// [default: whichever is furthest along]
    pub id: Option<u64>,
    #[command(flatten)]
    #[serde(flatten)]
    pub why: Justification,
}
