//! A step's input and output as JSON.

use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, ErrorKind};

const MAX_BYTES: usize = 64 << 10;

/// Also gives the value as phase two will read it. One that can't be read back, such as a NaN, would fail
/// there for ever.
pub(super) fn store<T: Serialize + DeserializeOwned>(
    value: T,
    what: &str,
    step: &str,
) -> Result<(String, T), Error> {
    let refuse = |why: String| Error::new(ErrorKind::Unsupported, format!("the {what} of step {step} {why}"));
    let json = serde_json::to_string(&value).map_err(|error| refuse(format!("is not JSON: {error}")))?;
    if json.len() > MAX_BYTES {
        let size = json.len();
        return Err(refuse(format!(
            "takes {size} bytes of JSON, over the limit of {MAX_BYTES}; pass a reference"
        )));
    }
    let copy = serde_json::from_str(&json)
        .map_err(|error| refuse(format!("does not read back from its JSON: {error}")))?;
    Ok((json, copy))
}

/// The error goes to the coordinator, so it leaves out serde's own, which quotes values.
pub(super) fn load<T: DeserializeOwned>(json: &str, what: &str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|error| {
        let (kind, column) = (std::any::type_name::<T>(), error.column());
        format!("the stored {what} does not fit this service's {kind}, at column {column} of its JSON")
    })
}
