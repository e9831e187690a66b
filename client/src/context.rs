//! Which transaction a task is in, and how that is spelt in a header.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use prost::Message;
use rescind_proto::{Context, Xid};

use crate::{Error, ErrorKind, transaction::Member};

/// The request header that carries a transaction. Treat its value as a secret while the transaction is open.
pub const CONTEXT_HEADER: &str = "rescind-context";

const FORMAT: &str = "1.";
const MAX_HEADER_BYTES: usize = 512;

tokio::task_local! {
    static CURRENT: Option<Arc<Member>>;
    static AWAITED: ();
}

pub(crate) fn current() -> Option<Arc<Member>> {
    CURRENT.try_with(Clone::clone).ok().flatten()
}

pub(crate) fn scope<F: Future>(member: Option<Arc<Member>>, future: F) -> impl Future<Output = F::Output> {
    CURRENT.scope(member, future)
}

pub(crate) fn sync_scope<T>(member: Arc<Member>, work: impl FnOnce() -> T) -> T {
    CURRENT.sync_scope(Some(member), work)
}

/// Marks work that a shutdown waits for, and that may therefore still begin transactions during one.
pub(crate) fn awaited<F: Future>(work: F) -> impl Future<Output = F::Output> {
    AWAITED.scope((), work)
}

pub(crate) fn is_awaited() -> bool {
    AWAITED.try_get().is_ok()
}

/// The id of the global transaction that this task is in.
pub fn current_xid() -> Option<Xid> {
    CURRENT.try_with(|member| member.as_ref().map(|member| member.xid)).ok().flatten()
}

/// Runs a future outside whichever global transaction is in scope, as for an audit row that must stay.
pub fn outside<F: Future>(future: F) -> impl Future<Output = F::Output> {
    scope(None, future)
}

pub(crate) fn encode(context: &Context) -> String {
    let mut header = FORMAT.to_owned();
    URL_SAFE_NO_PAD.encode_string(context.encode_to_vec(), &mut header);
    header
}

/// Checks the form alone. Only the coordinator can check the tag, which it does before any write commits.
pub(crate) fn decode(header: &[u8]) -> Result<Context, Error> {
    let parse = || {
        let text = header
            .trim_ascii()
            .strip_prefix(FORMAT.as_bytes())
            .filter(|_| header.len() <= MAX_HEADER_BYTES)?;
        let context = Context::decode(&*URL_SAFE_NO_PAD.decode(text).ok()?).ok()?;
        (context.xid.is_some() && !context.tag.is_empty()).then_some(context)
    };
    parse().ok_or_else(|| {
        let message =
            format!("the {CONTEXT_HEADER} value is damaged, or comes from a newer version of Rescind");
        Error::new(ErrorKind::InvalidContext, message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_context_reads_back_and_damaged_ones_are_errors() {
        let xid = Some(Xid { lease: u64::MAX, sequence: u64::MAX, deadline_at_ms: u64::MAX });
        let (name, trace_id) = ("é".repeat(64), vec![7; 16]);
        let mut context = Context {
            xid,
            outer: xid,
            name,
            trace_id,
            began_at_ms: u64::MAX,
            born_at_ms: u64::MAX,
            tag: vec![],
        };
        context.seal(b"secret");
        let header = encode(&context);
        assert_eq!(decode(format!(" {header}\r\n").as_bytes()).unwrap(), context);

        let newer = header.replacen('1', "2", 1);
        for bad in ["", "1.", "1.!!", &header[..header.len() - 4], &newer, &header.repeat(3)] {
            assert_eq!(decode(bad.as_bytes()).unwrap_err().kind(), ErrorKind::InvalidContext, "{bad}");
        }
    }
}
