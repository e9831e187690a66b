//! By how much a counter moved.

use std::fmt;

use crate::dialect::{Dialect, Value};

/// `units` divided by ten to the `scale`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Amount {
    pub units: i128,
    scale: usize,
}

impl Amount {
    fn parse(decimal: &str) -> Option<Self> {
        let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
        Some(Self { units: format!("{whole}{fraction}").parse().ok()?, scale: fraction.len() })
    }

    fn rescaled(&self, scale: usize) -> Option<i128> {
        self.units.checked_mul(10_i128.checked_pow((scale - self.scale).try_into().ok()?)?)
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = format!("{:0>width$}", self.units.unsigned_abs(), width = self.scale + 1);
        let (whole, fraction) = digits.split_at(digits.len() - self.scale);
        write!(
            f,
            "{}{whole}{}{fraction}",
            if self.units < 0 { "-" } else { "" },
            if self.scale > 0 { "." } else { "" }
        )
    }
}

/// `a - b`, if both are exact numbers of a size that can be worked with.
pub(crate) fn difference(dialect: &dyn Dialect, kind: &str, a: &Value, b: &Value) -> Option<Amount> {
    let exact = |value: &Value| match value {
        Value::Int(_) | Value::Bytes(_) => Amount::parse(&dialect.show(kind, value)),
        _ => None,
    };
    let (a, b) = (exact(a)?, exact(b)?);
    let scale = a.scale.max(b.scale);
    Some(Amount { units: a.rescaled(scale)?.checked_sub(b.rescaled(scale)?)?, scale })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_keep_their_sign_and_scale() {
        for decimal in ["0", "-3", "12.50", "-0.007"] {
            assert_eq!(Amount::parse(decimal).unwrap().to_string(), decimal);
        }
        assert_eq!(Amount::parse("NaN"), None);
    }
}
