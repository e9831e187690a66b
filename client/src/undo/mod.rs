//! Undo records: their form, the table that holds them, and running them.

mod amount;
mod apply;
mod batch;
mod columns;
mod log;
mod orphans;
mod own;
mod record;
mod rehearse;
mod report;
mod restore;
mod sequence;
mod session;
mod steps;
mod store;
mod together;
mod work;

pub(crate) use amount::difference;

pub use log::setup_sql;
pub(crate) use log::{OWN_TABLES, RecordKey, Stamp, own_table};
pub(crate) use own::OwnTransaction;
pub(crate) use record::{Field, Inverse, InverseRow, Treatment, Verb};
pub(crate) use rehearse::rehearse;
pub(crate) use report::spell_all;
pub(crate) use session::note_session;
pub(crate) use steps::{StepRecord, Tried, handler_id};
pub(crate) use store::{Server, Spare, Standing, Store};
pub(crate) use work::without_values;
