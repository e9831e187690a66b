//! A transaction id's order and its spelling.

use std::{cmp::Ordering, fmt, str::FromStr};

use crate::Xid;

/// The text is not a transaction id.
#[derive(Debug, thiserror::Error)]
#[error("a transaction id is three hexadecimal numbers joined by dashes, such as 9f3c01d2a47be650-1a-ea60")]
pub struct ParseXidError;

impl fmt::Display for Xid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{:x}-{:x}", self.lease, self.sequence, self.deadline_at_ms)
    }
}

impl FromStr for Xid {
    type Err = ParseXidError;

    fn from_str(text: &str) -> Result<Self, ParseXidError> {
        let mut parts = text.trim().splitn(3, '-');
        let mut number = || u64::from_str_radix(parts.next().unwrap_or(""), 16).map_err(|_| ParseXidError);
        Ok(Self { lease: number()?, sequence: number()?, deadline_at_ms: number()? })
    }
}

impl Ord for Xid {
    fn cmp(&self, other: &Self) -> Ordering {
        let parts = |xid: &Self| (xid.lease, xid.sequence, xid.deadline_at_ms);
        parts(self).cmp(&parts(other))
    }
}

impl PartialOrd for Xid {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_back_from_its_text() {
        let xid = Xid { lease: 7, sequence: u64::MAX, deadline_at_ms: 60_000 };
        assert_eq!(xid.to_string(), "0000000000000007-ffffffffffffffff-ea60");
        assert_eq!(format!(" {xid}\n").parse::<Xid>().unwrap(), xid);
        for bad in ["", "1-2", "1-2-3-4", "x-2-3"] {
            assert!(bad.parse::<Xid>().is_err(), "{bad}");
        }
    }
}
