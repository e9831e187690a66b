//! Whether the functions that a statement, a table or a trigger may call can write.
//!
//! Each form of statement is judged when it is first met. A function or view that it names is read again on each
//! use. That it names none, and what hides behind operators, casts and types, holds while the version of the
//! database's code stays the same, which one query for the whole pool checks every few seconds.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use super::{Catalog, Finding, Routine, Site};
use crate::{
    dialect::{Result, Value, Wire, has_code},
    sql::{Body, By, Call, Calls},
};

const VERSION_LASTS: Duration = Duration::from_secs(5);
const MAX_VERDICTS: usize = 50_000;

/// The forms that were found harmless.
#[derive(Default)]
pub(super) struct Verdicts {
    by_form: HashMap<u64, Trust>,
    /// The session's variables that a form's functions read.
    sessions: HashMap<u64, Vec<String>>,
    version: Vec<Vec<Value>>,
    version_read: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Trust {
    /// It names nothing user-defined. That means little until it has worked.
    Unproven,
    BuiltIn,
    Defined(Instant),
}

impl Catalog {
    /// Whether the calls are known to be harmless. If `lenient`, a reading of their functions may be seconds old.
    pub fn trusts(&self, calls: &Calls, lenient: bool) -> bool {
        calls.list.is_empty() || {
            let verdicts = self.harmless.read();
            verdicts.version_read.is_some_and(|at| at.elapsed() < VERSION_LASTS)
                && match verdicts.by_form.get(&calls.form) {
                    Some(Trust::BuiltIn) => true,
                    Some(Trust::Defined(since)) => lenient && since.elapsed() < VERSION_LASTS,
                    Some(Trust::Unproven) | None => false,
                }
        }
    }

    /// The session's variables that a body reads, with those of its functions once they have been judged.
    pub fn session_of(&self, body: &Body) -> Vec<String> {
        let called = self.harmless.read().sessions.get(&body.calls.form).cloned();
        called.into_iter().flatten().chain(body.session.iter().cloned()).collect()
    }

    /// A statement with these calls has worked, so those that the catalog lacks are the database's own.
    pub fn note_working(&self, calls: &Calls) {
        if !calls.list.is_empty() && self.harmless.read().by_form.get(&calls.form) == Some(&Trust::Unproven) {
            self.harmless.write().by_form.entry(calls.form).and_modify(|trust| *trust = Trust::BuiltIn);
        }
    }
}

impl Site<'_> {
    /// The first function, called directly or not, that may write. With `strict`, or that may raise an error.
    pub async fn harmful_call(&mut self, calls: &Calls, strict: bool) -> Result<Option<Finding>> {
        let catalog = self.catalog;
        if catalog.trusts(calls, false) {
            return Ok(None);
        }
        let version = self.code_version().await?;
        let mut session = Vec::new();
        let judged = catalog.harmless.read().by_form.contains_key(&calls.form);
        let declared = |name: &str| catalog.options.function_is_harmless(name);
        let (mut seen, mut pending, mut verdicts) = (HashSet::new(), vec![calls.clone()], Vec::new());
        loop {
            pending.retain(|calls| !catalog.trusts(calls, false) && seen.insert(calls.form));
            let mut wanted: Vec<_> = pending.iter().flat_map(|calls| calls.list.clone()).collect();
            wanted.sort();
            wanted.dedup();
            if wanted.is_empty() {
                break;
            }
            let mut routines = catalog.dialect.routines(self.wire, &wanted).await?;
            routines.retain(|routine| !declared(&routine.name));
            let is_defined = |call: &Call| {
                matches!(call.by, By::Name | By::Attribute)
                    && routines.iter().any(|one| catalog.dialect.flavor().same_name(&one.name, &call.name))
            };
            for inner in pending.drain(..) {
                let built_in = if inner.form == calls.form { Trust::Unproven } else { Trust::BuiltIn };
                let defined = inner.list.iter().any(is_defined);
                verdicts.push((inner.form, if defined { Trust::Defined(Instant::now()) } else { built_in }));
            }
            for Routine { name, mut body, probe } in routines {
                // Where the text can be read, it is the judge of a declared function, and of later uses.
                let suffices = body.harm.is_none()
                    && (judged || body.calls.list.iter().any(|call| declared(&call.name)));
                if let Some(probe) = probe.filter(|_| !suffices) {
                    body.harm =
                        self.writes_when_probed(probe).await?.then_some("calls a function that writes");
                }
                if let Some(harm) = body.harm.or((strict && body.raises).then_some("may raise an error")) {
                    let remedy = format!(
                        "send that as statements, or if it needs no undoing, declare `harmless_function(\"{name}\")`"
                    );
                    let named = calls.list.iter().any(|call| call.name.eq_ignore_ascii_case(&name));
                    let how = if named { "" } else { ", and may be called indirectly" };
                    return Ok(Some(Finding::new(
                        format!("function {name}"),
                        format!("{harm}{how}"),
                        remedy,
                    )));
                }
                pending.push(body.calls);
                session.extend(body.session);
            }
        }
        let mut known = catalog.harmless.write();
        if known.by_form.len().max(known.sessions.len()) > MAX_VERDICTS {
            known.by_form.clear();
            known.sessions.clear();
        }
        known.sessions.extend((!session.is_empty()).then_some((calls.form, session)));
        if known.version == version {
            known.by_form.extend(verdicts);
        }
        Ok(None)
    }

    /// Runs the two scripts outside the caller's transaction, which can't be made read-only.
    async fn writes_when_probed(&mut self, [probe, end]: [String; 2]) -> Result<bool> {
        let mut aside = self.catalog.spare.get().map(|spare| spare.aside());
        let wire: &mut dyn Wire = match &mut aside {
            Some(aside) => &mut **aside,
            None => &mut *self.wire,
        };
        wire.pin(true);
        let probed = wire.script(probe).await;
        wire.script(end).await?;
        wire.pin(false);
        match probed {
            Err(error) if has_code(&error, &["25006"]) => Ok(true),
            other => other.map(|_| false),
        }
    }

    /// Forgets every verdict if the code has changed, and every table, since its types may have.
    async fn code_version(&mut self) -> Result<Vec<Vec<Value>>> {
        let (catalog, asked) = (self.catalog, Instant::now());
        let fresh = |known: &Verdicts| known.version_read.is_some_and(|at| at.elapsed() < VERSION_LASTS);
        if let Some(version) =
            Some(catalog.harmless.read()).filter(|known| fresh(known)).map(|one| one.version.clone())
        {
            return Ok(version);
        }
        let sql = catalog.dialect.syntax().code_version;
        let version = if sql.is_empty() { Vec::new() } else { self.wire.script(sql).await? };
        let mut known = catalog.harmless.write();
        if known.version_read.replace(asked).is_some() && known.version != version {
            known.by_form.clear();
            catalog.tables.write().clear();
        }
        known.version.clone_from(&version);
        Ok(version)
    }
}
