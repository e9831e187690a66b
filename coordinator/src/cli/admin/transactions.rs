//! `rescind tx`: finding transactions, and acting on one.

use anyhow::{Context, bail, ensure};
use clap::{ArgGroup, Args, Subcommand};
use rescind_proto::Xid;
use serde_json::json;

use super::{Console, print, print::Sheet};
use crate::admin::model::*;

#[derive(Subcommand)]
pub enum Command {
    /// List open and recent transactions
    List(TransactionFilter),
    /// Show one transaction: its timeline, its locks, and who waits for whom
    Show {
        xid: Xid,
        /// Also read its inverse SQL and its rows' values, as is always done for one that needs an admin
        #[arg(long)]
        undo: bool,
    },
    /// Roll back a transaction that is open or in doubt
    Rollback(Target),
    /// Run an unfinished rollback or step again now
    Retry(Target),
    /// Give up on a confirm or cancel that keeps failing, once you have done its work by hand
    Skip(Target),
    /// Settle a stopped rollback, and wait until it is done
    Resolve(Resolve),
    /// Keep the writes of a transaction that is in doubt
    Commit(Target),
}

#[derive(Args)]
pub struct Target {
    xid: Xid,
    #[command(flatten)]
    why: Justification,
}

#[derive(Args)]
#[command(group(ArgGroup::new("choice").required(true)))]
pub struct Resolve {
    #[command(flatten)]
    target: Target,
    /// Keep the values that conflict, and undo the rest
    #[arg(long, group = "choice")]
    keep_current: bool,
    /// Put the old values back, over the outside change
    #[arg(long, group = "choice")]
    restore: bool,
    /// Settle only this database, by its id or label [default: each that waits]
    #[arg(long)]
    database: Option<String>,
    /// Restore only if the rows are still as `tx show` printed them with this fingerprint
    #[arg(long, conflicts_with = "keep_current")]
    fingerprint: Option<String>,
}

impl Command {
    pub(super) async fn run(self, console: &Console) -> anyhow::Result<()> {
        let (verb, target) = match self {
            Self::List(filter) => return console.list("transactions", &filter, print::transactions).await,
            Self::Show { xid, undo } => return show(console, xid, undo).await,
            Self::Resolve(resolve) => return resolve.run(console).await,
            Self::Rollback(target) => ("rollback", target),
            Self::Retry(target) => ("retry", target),
            Self::Skip(target) => {
                console.confirm("Leave its step neither confirmed nor cancelled, and delete the record?")?;
                ("skip", target)
            }
            Self::Commit(target) => {
                console.confirm("Keep its writes, and delete its undo records?")?;
                ("commit", target)
            }
        };
        report(console, &console.api.post(&format!("transactions/{}/{verb}", target.xid), &target.why).await?)
    }
}

async fn fetch(console: &Console, xid: Xid) -> anyhow::Result<Transaction> {
    console.api.get(&format!("transactions/{xid}"), &()).await
}

async fn fetch_undo(console: &Console, xid: Xid) -> anyhow::Result<Vec<Undo>> {
    Ok(console.api.get::<Page<Undo>>(&format!("transactions/{xid}/undo"), &()).await?.items)
}

async fn show(console: &Console, xid: Xid, asked_for_undo: bool) -> anyhow::Result<()> {
    let transaction = fetch(console, xid).await?;
    let needs_admin = matches!(transaction.summary.state, State::Stopped | State::InDoubt);
    if !(asked_for_undo
        || needs_admin && console.api.get::<Session>("session", &()).await?.role == Role::Admin)
    {
        return console.show(&transaction, print::transaction);
    }
    let undos = fetch_undo(console, xid).await?;
    let mut both = json!(transaction);
    both["undo"] = json!(undos);
    console.show(&both, |sheet, _| {
        print::transaction(sheet, &transaction);
        undos.iter().for_each(|undo| print::undo(sheet, undo));
    })
}

fn report(console: &Console, transaction: &Transaction) -> anyhow::Result<()> {
    console.show(transaction, |sheet, Transaction { summary, .. }| {
        sheet.row(&[&format!("{}: {}", summary.xid, word(summary.state))]);
    })
}

impl Resolve {
    /// One database, and one role's run of branches, at a time: each has its own preview.
    async fn run(self, console: &Console) -> anyhow::Result<()> {
        let Self { target: Target { xid, why }, restore, database: only, fingerprint: pinned, .. } = self;
        let (choice, question) = match restore {
            true => (Choice::Restore, "Put the BEFORE values back, over what is there NOW?"),
            false => (Choice::KeepCurrent, "Keep what conflicts as it is NOW, and undo the rest?"),
        };
        let mut transaction = fetch(console, xid).await?;
        let next =
            |of: &Transaction| of.awaiting_admin(only.as_deref()).next().map(|database| database.id.clone());
        ensure!(next(&transaction).is_some(), transaction.nothing_to_resolve(only.as_deref()));
        while let Some(database) = next(&transaction) {
            let undos = fetch_undo(console, xid).await?;
            let undo = undos.into_iter().find(|undo| undo.database.id == database);
            let undo = undo.context("its rollback has just moved on; look at it again")?;
            if let Some(error) = undo.error {
                bail!("{error}");
            }
            if !console.json || !console.yes {
                let mut preview = Sheet::default();
                print::undo(&mut preview, &undo);
                preview.write(std::io::stderr())?;
                eprintln!();
            }
            console.confirm(question)?;
            let fingerprint = Some(pinned.clone().unwrap_or(undo.fingerprint));
            let resolution = Resolution { choice, database: Some(database), fingerprint, why: why.clone() };
            transaction = console.api.post(&format!("transactions/{xid}/resolve"), &resolution).await?;
        }
        report(console, &transaction)
    }
}
