//! W3C trace context: which trace a transaction belongs to, and what its calls pass on.
//!
//! The trace is the one that the request in hand arrived with. With the `opentelemetry` feature, the current
//! span's comes first.

use http::{HeaderMap, HeaderName, HeaderValue};
use rescind_proto::Xid;
use tracing::Span;

const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
const SAMPLED: u8 = 1;

tokio::task_local! {
    static INCOMING: Option<Trace>;
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Trace {
    pub id: [u8; 16],
    parent: [u8; 8],
    flags: u8,
    state: Option<HeaderValue>,
}

impl Trace {
    pub fn current() -> Option<Self> {
        #[cfg(feature = "opentelemetry")]
        if let Some(trace) = Self::of_current_span() {
            return Some(trace);
        }
        INCOMING.try_with(Clone::clone).ok().flatten()
    }

    /// All that a context or a piece of work says of its trace is the id, so the parent stands for the transaction.
    pub fn of_transaction(xid: Xid, trace_id: &[u8]) -> Option<Self> {
        let parent = (xid.lease ^ xid.sequence).max(1).to_be_bytes();
        Some(Self { id: trace_id.try_into().ok()?, parent, flags: SAMPLED, state: None })
    }

    /// The standard has a malformed header ignored.
    pub fn extract(headers: &HeaderMap) -> Option<Self> {
        let trace = Self::parse(headers.get(TRACEPARENT)?.to_str().ok()?)?;
        Some(Self { state: headers.get(TRACESTATE).cloned(), ..trace })
    }

    pub fn parse(traceparent: &str) -> Option<Self> {
        fn field<const N: usize>(text: Option<&str>) -> Option<[u8; N]> {
            let mut bytes = [0; N];
            hex::decode_to_slice(text?, &mut bytes).ok().map(|()| bytes)
        }
        let mut fields = traceparent.trim().split('-');
        let [version] = field(fields.next())?;
        let (id, parent, [flags]) = (field(fields.next())?, field(fields.next())?, field(fields.next())?);
        let well_formed = version != 0xff && (version != 0 || fields.next().is_none());
        (well_formed && id != [0; 16] && parent != [0; 8]).then_some(Self { id, parent, flags, state: None })
    }

    /// Leaves alone what the caller's own instrumentation has set.
    pub fn inject(self, headers: &mut HeaderMap) {
        if !headers.contains_key(TRACEPARENT) {
            let text = format!("00-{}-{}-{:02x}", hex::encode(self.id), hex::encode(self.parent), self.flags);
            headers.insert(TRACEPARENT, text.try_into().expect("hexadecimal digits make a header value"));
            headers.extend(self.state.map(|state| (TRACESTATE, state)));
        }
    }

    pub fn scope<F: Future>(trace: Option<Self>, future: F) -> impl Future<Output = F::Output> {
        INCOMING.scope(trace, future)
    }

    /// Puts a new span in this trace.
    #[cfg(not(feature = "opentelemetry"))]
    pub fn adopt(&self, _span: &Span) {}
}

#[cfg(feature = "opentelemetry")]
mod otel {
    use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId};
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use super::{Span, Trace};

    impl Trace {
        pub(super) fn of_current_span() -> Option<Self> {
            let context = Span::current().context();
            let span = context.span();
            let span = Some(span.span_context()).filter(|span| span.is_valid())?;
            Some(Self {
                id: span.trace_id().to_bytes(),
                parent: span.span_id().to_bytes(),
                flags: span.trace_flags().to_u8(),
                state: Some(span.trace_state().header())
                    .filter(|it| !it.is_empty())
                    .and_then(|it| it.try_into().ok()),
            })
        }

        /// Puts a new span in this trace, unless it is there already by way of the current one.
        pub fn adopt(&self, span: &Span) {
            if Self::of_current_span().is_none_or(|current| current.id != self.id) {
                let state = self.state.as_ref().and_then(|state| state.to_str().ok()?.parse().ok());
                let (id, parent) = (TraceId::from_bytes(self.id), SpanId::from_bytes(self.parent));
                let remote = SpanContext::new(
                    id,
                    parent,
                    TraceFlags::new(self.flags),
                    true,
                    state.unwrap_or_default(),
                );
                // It fails only where nothing exports this span.
                let _ = span.set_parent(opentelemetry::Context::new().with_remote_span_context(remote));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traceparent_passes_through_and_a_malformed_one_is_ignored() {
        let good = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        let mut headers = HeaderMap::new();
        Trace::parse(good).unwrap().inject(&mut headers);
        assert_eq!(headers[TRACEPARENT], good);

        assert!(Trace::parse(&format!("01{}-more", &good[2..])).is_some());
        let no_id = good.replace("0af7651916cd43dd8448eb211c80319c", &"0".repeat(32));
        for bad in ["", &good[..54], &format!("{good}-more"), &format!("ff{}", &good[2..]), &no_id] {
            assert_eq!(Trace::parse(bad), None, "{bad}");
        }
    }
}
