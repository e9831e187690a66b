//! Undo records: their form, the table that holds them, and running them.

mod amount;
mod apply;
mod columns;
mod log;
mod orphans;
mod record;
mod report;
mod restore;
mod store;
mod work;

pub(crate) use amount::difference;

pub use log::setup_sql;
pub(crate) use log::{Log, OWN_TABLES, Stamp};
pub(crate) use record::{Field, Inverse, InverseRow, Treatment, Verb};
pub(crate) use report::spell_all;
pub(crate) use store::{Server, Spare, Standing, Store};
