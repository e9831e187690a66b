//! Decides how a statement may run: as it is, under global locks, or not at all.

use std::{sync::Arc, time::Duration};

use super::{attempt::Attempts, local::Local, runs_own_statement};
use crate::{
    Error, ErrorKind,
    branch::Branch,
    capture::targets,
    dialect::{Form, Query, Result, Wire, refusal},
    schema::{DELETE, Site, Table},
    sql::{Action, Flavor, Plan},
    undo::Standing,
};

const STANDING_WAIT: Duration = Duration::from_secs(1);

impl Local {
    /// Whether a read can be sent with nothing done first.
    pub fn is_ready_for(&self, plan: &Plan) -> bool {
        self.depth() == 0 && self.home.store.catalog.trusts(&plan.calls, crate::current_xid().is_none())
    }

    /// Gets ready for a statement that takes no global lock, and that the caller then streams.
    pub async fn before_read(&mut self, wire: &mut dyn Wire, plan: &Plan) -> Result<()> {
        self.usable()?;
        self.open(wire, false).await?;
        let catalog = &self.home.store.catalog;
        if !catalog.trusts(&plan.calls, crate::current_xid().is_none()) {
            let mut site = Site { wire, catalog, checked: &mut self.state.checked, role: "", limits: None };
            site.harmful_call(&plan.calls, false)
                .await?
                .map_or(Ok(()), |finding| Err(finding.refusal(None)))?;
        }
        if matches!(plan.action, Action::Setting) && self.depth() == 1 && !self.state.used {
            self.state.settings += &format!(";\n{}", plan.source.text(plan.statement));
        } else {
            self.state.used |= self.depth() > 0;
        }
        Ok(())
    }

    /// Runs any other statement, and leaves its answer with the wire.
    pub async fn execute(&mut self, wire: &mut dyn Wire, plan: &Plan, text: &str) -> Result<()> {
        self.usable()?;
        match &plan.action {
            Action::Refused(why) => return Err(refusal(why)),
            Action::Unreadable(why) => return self.unreadable(wire, text, why).await,
            _ => {}
        }
        let implicit = self.depth() == 0;
        if implicit {
            self.begin()?;
            self.state.implicit = true;
            // Global locks order these, and a stricter default would only make them fail at random.
            if runs_own_statement() && self.syntax().flavor == Flavor::Postgres {
                self.state.opening = Some("BEGIN ISOLATION LEVEL READ COMMITTED".into());
            }
        }
        let result = self.protect(wire, plan).await;
        match &result {
            Ok(()) if implicit => return self.commit(wire).await,
            Ok(()) => self.state.used = true,
            Err(error) => self.note_error(error),
        }
        match &result {
            Err(_) if implicit => drop(self.rollback(wire).await),
            Err(error) => self.note_failure(wire, error),
            Ok(()) => {}
        }
        result
    }

    /// Lets the database word a syntax error, or else run what looks like a read with writing forbidden.
    async fn unreadable(&mut self, wire: &mut dyn Wire, text: &str, why: &str) -> Result<()> {
        self.open(wire, false).await?;
        wire.prepare(text).await.inspect_err(|error| self.note_failure(wire, error))?;
        let opening = text
            .trim_start()
            .chars()
            .take_while(char::is_ascii_alphabetic)
            .collect::<String>()
            .to_lowercase();
        if self.depth() > 0 || !["select", "with"].contains(&opening.as_str()) {
            return Err(refusal(why));
        }
        let [begin, end] = self.syntax().read_only;
        wire.pin(true);
        let answer = match wire.script(begin).await {
            Ok(_) => wire.run(Query::new(Form::Answer, text)).await.map(drop),
            Err(error) => Err(error),
        };
        wire.script(end).await.inspect_err(|_| self.lose(wire))?;
        wire.pin(false);
        answer
    }

    /// Reading it anew takes another connection, which an open transaction may itself be in the way of: on SQLite,
    /// and behind a pooler that has no more.
    async fn standing(&mut self) -> Result<Arc<Standing>> {
        let store = &self.home.store;
        let Some(last) = store.last_standing().filter(|_| self.is_open()) else {
            return store.standing().await;
        };
        if self.syntax().flavor != Flavor::Sqlite && !self.state.waited_for_standing {
            match tokio::time::timeout(STANDING_WAIT, store.standing()).await {
                Ok(standing) => return standing,
                Err(_) => self.state.waited_for_standing = true,
            }
        }
        Ok(last)
    }

    async fn protect(&mut self, wire: &mut dyn Wire, plan: &Plan) -> Result<()> {
        let home = self.home.clone();
        let standing = self.standing().await?;
        let joined = self.state.branch.as_ref().map(Branch::xid);
        match (joined, crate::current_xid()) {
            (Some(own), Some(now)) if own != Some(now) => {
                let place = own.map_or("outside any".into(), |xid| format!("in {xid}"));
                return Err(refusal(format!(
                    "its local transaction began {place}, and can't go on in transaction {now}"
                )));
            }
            (None, Some(_)) => self.state.branch = Branch::current(&home.rescind, &standing.id)?,
            _ => {}
        }
        if self.state.branch.as_ref().and_then(Branch::xid).is_none() {
            if self.passes_through(wire, plan, &standing).await? {
                return Ok(());
            }
            if matches!(plan.action, Action::Write { .. }) && !self.lone_writes {
                let message = "a write outside any global transaction; if one was meant, it was lost in `tokio::spawn` \
                    (use `rescind::spawn`) or at a service without the `JoinLayer`; if not, use `pool.allow_lone_writes()`";
                return Err(Error::new(ErrorKind::NoTransaction, message).into());
            }
            self.state.branch.get_or_insert_with(|| Branch::alone(&home.rescind, &standing.id));
        }
        home.attached(&standing).await?;
        Attempts::new(self, wire, plan, &standing).run().await
    }

    /// Runs a statement as it is, if it can't reach a table in which a write may be undecided.
    async fn passes_through(
        &mut self,
        wire: &mut dyn Wire,
        plan: &Plan,
        standing: &Arc<Standing>,
    ) -> Result<bool> {
        let home = self.home.clone();
        let names: Vec<_> = match &plan.action {
            Action::Write { writes, .. } => writes.iter().filter_map(|write| write.target().name()).collect(),
            Action::LockingRead(selects) => {
                selects.iter().flat_map(|one| &one.tables).filter_map(|item| item.name()).collect()
            }
            _ => Vec::new(),
        };
        let guarded = |table: &Table| table.key.is_some() && standing.takes_part(table);
        let known =
            names.iter().any(|name| home.store.catalog.peek(name).is_some_and(|table| guarded(&table)));
        if known || (standing.listed.is_empty() && !self.lone_writes) {
            return Ok(false);
        }
        self.open(wire, true).await?;
        let site = &mut home.store.site(wire, &mut self.state.checked, standing);
        let passed = async {
            if reaches(site, plan, &guarded).await? || site.harmful_call(&plan.calls, false).await?.is_some()
            {
                return Ok(false);
            }
            site.wire.run(Query::new(Form::Answer, plan.source.original())).await.map(|_| true)
        };
        let passed = passed.await;
        if !matches!(passed, Ok(true)) {
            let rewound = self.rewind(wire).await;
            return passed.and_then(|passed| rewound.map(|()| passed));
        }
        passed
    }
}

async fn reaches(
    site: &mut Site<'_>,
    plan: &Plan,
    guarded: &(dyn Fn(&Table) -> bool + Sync),
) -> Result<bool> {
    // A view has no entries, and may stand for any table.
    let matters = |table: &Table| guarded(table) || (table.opaque.is_some() && table.entries.is_empty());
    let mut neighbours = Vec::new();
    neighbours.extend(
        plan.locking_selects().iter().flat_map(|one| &one.tables).filter_map(|item| item.name()).cloned(),
    );
    for write in if let Action::Write { writes, .. } = &plan.action { &writes[..] } else { &[] } {
        for target in targets(site, write).await? {
            for (table, effect) in site.reach(target.table, target.effect).await? {
                if matters(&table) || !site.trigger_objections(&table, effect.events, 0).await?.is_empty() {
                    return Ok(true);
                }
                // An undecided parent may have to go, and an undecided child may have to return.
                neighbours.extend(
                    table.parents.iter().filter(|_| effect.events != DELETE).map(|key| key.parent.clone()),
                );
                neighbours.extend(
                    table.children.iter().filter(|_| effect.may_orphan(&table)).map(|key| key.child.clone()),
                );
            }
        }
    }
    for name in neighbours {
        if matters(&*site.table(&name, false).await?) {
            return Ok(true);
        }
    }
    Ok(false)
}
