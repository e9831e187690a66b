//! Whether the functions that a statement or a trigger calls can write.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use super::{Finding, Site};
use crate::{dialect::Result, sql::Call};

/// How long a verdict serves plain reads outside a global transaction, which would else pay a trip for it.
const READS_TRUST_FOR: Duration = Duration::from_secs(5);
/// A migration may overload a built-in function, or put a view in a table's place.
const BUILT_INS_TRUSTED_FOR: Duration = Duration::from_secs(60);
const MAX_VERDICTS: usize = 10_000;

#[derive(Clone, Copy)]
pub(super) enum Trust {
    /// No user-defined function had the name. That means little until a call to it has worked.
    Unproven,
    BuiltIn(Instant),
    Defined(Instant),
}

impl super::Catalog {
    /// Whether the calls are known to be harmless. Only a plain read may be `lenient`.
    pub fn trusts(&self, calls: &[Call], lenient: bool) -> bool {
        calls.is_empty() || {
            let harmless = self.harmless.lock();
            calls.iter().all(|call| match harmless.get(call) {
                Some(Trust::BuiltIn(since)) => since.elapsed() < BUILT_INS_TRUSTED_FOR,
                Some(Trust::Defined(since)) => lenient && since.elapsed() < READS_TRUST_FOR,
                Some(Trust::Unproven) | None => self.options.function_is_harmless(&call.name),
            })
        }
    }

    /// A statement with these calls has worked, so those that the catalog lacks are the database's own.
    pub fn note_working(&self, calls: &[Call]) {
        for call in calls {
            if let Some(trust @ Trust::Unproven) = self.harmless.lock().get_mut(call) {
                *trust = Trust::BuiltIn(Instant::now());
            }
        }
    }
}

impl Site<'_> {
    /// The first function, called directly or not, that may write. With `strict`, or that may raise an error.
    pub async fn harmful_call(&mut self, calls: &[Call], strict: bool) -> Result<Option<Finding>> {
        let catalog = self.catalog;
        let (mut seen, mut pending, mut verdicts) = (HashSet::new(), calls.to_vec(), Vec::new());
        loop {
            pending.retain(|call| {
                !catalog.trusts(std::slice::from_ref(call), false) && seen.insert(call.clone())
            });
            if pending.is_empty() {
                break;
            }
            let routines = catalog.dialect.routines(self.wire, &pending).await?;
            for call in pending.drain(..) {
                let defined =
                    routines.iter().any(|one| catalog.dialect.flavor().same_name(&one.name, &call.name));
                verdicts.push((call, if defined { Trust::Defined(Instant::now()) } else { Trust::Unproven }));
            }
            for routine in routines {
                if let Some(harm) =
                    routine.body.harm.or((strict && routine.body.rejects).then_some("may raise an error"))
                {
                    let remedy = format!(
                        "send its writes as statements, or if it needs no undoing, declare `harmless_function(\"{}\")`",
                        routine.name
                    );
                    return Ok(Some(Finding::new(format!("function {}", routine.name), harm, remedy)));
                }
                pending.extend(routine.body.calls);
            }
        }
        let mut harmless = catalog.harmless.lock();
        if harmless.len() > MAX_VERDICTS {
            harmless.clear();
        }
        harmless.extend(verdicts);
        Ok(None)
    }
}
