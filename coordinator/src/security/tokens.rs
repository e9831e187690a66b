//! One role's bearer tokens. Several are valid at once, which is how one replaces another with no downtime.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::watch;

const MIN_EXPOSED_LENGTH: usize = 16;

/// The tokens that one role may present. Clones follow the same file.
#[derive(Clone)]
pub struct Tokens(Arc<Source>);

struct Source {
    given: Vec<String>,
    file: Option<PathBuf>,
    is_exposed: bool,
    current: watch::Sender<Vec<String>>,
    is_failing: AtomicBool,
}

/// 256 random bits, as text.
pub(crate) fn new_token() -> String {
    hex::encode(rand::random::<[u8; 32]>())
}

impl Source {
    fn read(&self) -> Result<Vec<String>> {
        let mut tokens: Vec<String> = self.given.iter().map(|token| token.trim().to_owned()).collect();
        tokens.retain(|token| !token.is_empty());
        if let Some(path) = &self.file {
            let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
            let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
            let given = tokens.len();
            tokens.extend(lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(str::to_owned));
            ensure!(tokens.len() > given, "{} holds no token", path.display());
        }
        for token in &tokens {
            ensure!(
                token.bytes().all(|byte| byte.is_ascii_graphic()),
                "a token must be printable ASCII, with no spaces"
            );
            let is_long_enough = !self.is_exposed || token.len() >= MIN_EXPOSED_LENGTH;
            ensure!(
                is_long_enough,
                "beyond loopback, a token must have at least {MIN_EXPOSED_LENGTH} characters"
            );
        }
        Ok(tokens)
    }
}

impl Tokens {
    pub(crate) fn load(given: &[String], file: Option<&Path>, is_exposed: bool) -> Result<Self> {
        let (current, is_failing) = Default::default();
        let source =
            Source { given: given.to_vec(), file: file.map(Path::to_owned), is_exposed, current, is_failing };
        source.current.send_replace(source.read()?);
        Ok(Self(Arc::new(source)))
    }

    /// A file that has become empty or unreadable changes nothing, so a slip never opens a port or closes it.
    pub(super) fn reload(&self, role: &str) {
        let read = self.0.read();
        let was_failing = self.0.is_failing.swap(read.is_err(), Ordering::Relaxed);
        match read {
            Ok(tokens) if tokens != *self.0.current.borrow() => {
                tracing::info!(role, count = tokens.len(), "the tokens have changed");
                self.0.current.send_replace(tokens);
            }
            Err(error) if !was_failing => tracing::warn!(role, "keeping the tokens as they were: {error:#}"),
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.current.borrow().is_empty()
    }

    /// The one to present to others.
    pub fn first(&self) -> Option<String> {
        self.0.current.borrow().first().cloned()
    }

    /// Whether this is one of them. The time taken tells nothing of them, not even a length.
    pub fn accepts(&self, token: &str) -> bool {
        let offered = Sha256::digest(token);
        let matches = |known: &String| bool::from(Sha256::digest(known)[..].ct_eq(&offered[..]));
        self.0.current.borrow().iter().fold(false, |found, known| found | matches(known))
    }

    /// Resolves once the tokens have changed so that this one is no longer among them.
    pub(crate) async fn revoked(&self, token: &str) {
        let _ = self
            .0
            .current
            .subscribe()
            .wait_for(|all| !all.is_empty() && !all.iter().any(|known| known == token))
            .await;
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.0.current.borrow().iter().any(|token| other.accepts(token))
    }
}
