//! A client's settings: the builder's methods over `RESCIND_*` variables over defaults.

use std::{env, fmt, path::PathBuf, time::Duration};

use crate::{
    Error, ErrorKind, Rescind,
    link::{Dialer, Link, Token},
};

/// Sets up a [`Rescind`]. Made by [`Rescind::builder`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    addresses: String,
    service: String,
    dialer: Dialer,
    waits: Waits,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Waits {
    pub transaction: Duration,
    pub lock: Duration,
    pub quorum: Duration,
    pub shutdown: Duration,
}

impl Builder {
    pub(crate) fn new(addresses: &str) -> Self {
        let text = |name| env::var(name).ok().filter(|value| !value.trim().is_empty());
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let program = || Some(env::current_exe().ok()?.file_stem()?.to_str()?.to_owned());
        Self {
            addresses: addresses.to_owned(),
            service: text("RESCIND_SERVICE").or_else(program).unwrap_or_default(),
            dialer: Dialer {
                token: text("RESCIND_TOKEN").map(Token::Text).or(path("RESCIND_TOKEN_FILE").map(Token::File)),
                ca: path("RESCIND_TLS_CA"),
                certificate: path("RESCIND_CLIENT_CERT"),
                key: path("RESCIND_CLIENT_KEY"),
                plaintext: matches!(text("RESCIND_PLAINTEXT").as_deref(), Some("true" | "1")),
            },
            waits: Waits {
                transaction: Duration::from_secs(60),
                lock: Duration::from_secs(10),
                quorum: Duration::from_secs(5),
                shutdown: Duration::from_secs(10),
            },
        }
    }

    /// This service's name in the dashboard. Default: `RESCIND_SERVICE`, or the program's name.
    pub fn service(mut self, name: impl Into<String>) -> Self {
        self.service = name.into();
        self
    }

    /// The service token. Default: `RESCIND_TOKEN`.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.dialer.token = Some(Token::Text(token.into()));
        self
    }

    /// A file with the service token, read at each connection so that the token can be rotated.
    /// Default: `RESCIND_TOKEN_FILE`.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.dialer.token = Some(Token::File(path.into()));
        self
    }

    /// A PEM file with the authority that signed the nodes' certificates. It turns TLS on for loopback too;
    /// without it, other hosts are checked against the system's authorities. Default: `RESCIND_TLS_CA`.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.dialer.ca = Some(path.into());
        self
    }

    /// PEM files for mutual TLS. Default: `RESCIND_CLIENT_CERT` and `RESCIND_CLIENT_KEY`.
    pub fn tls_identity(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.dialer.certificate = Some(certificate.into());
        self.dialer.key = Some(key.into());
        self
    }

    /// Uses no TLS, even beyond loopback: for a mesh that encrypts for you. Default: `RESCIND_PLAINTEXT=true`.
    pub fn plaintext(mut self) -> Self {
        self.dialer.plaintext = true;
        self
    }

    /// The time to a transaction's deadline, unless its options say otherwise. Default: 60 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.waits.transaction = timeout;
        self
    }

    /// How long one statement waits for global locks. Default: 10 s.
    pub fn lock_wait(mut self, wait: Duration) -> Self {
        self.waits.lock = wait;
        self
    }

    /// How long an outage may last before requests fail fast. A commit waits twice as long. Default: 5 s.
    pub fn quorum_wait(mut self, wait: Duration) -> Self {
        self.waits.quorum = wait;
        self
    }

    /// How long [`Rescind::shutdown`] drains. Default: 10 s.
    pub fn shutdown_wait(mut self, wait: Duration) -> Self {
        self.waits.shutdown = wait;
        self
    }

    /// Checks the settings and reads their files. It connects on first use.
    pub fn build(self) -> Result<Rescind, Error> {
        let addresses: Vec<String> = (self.addresses.split(',').map(str::trim))
            .filter(|address| !address.is_empty())
            .map(str::to_owned)
            .collect();
        if addresses.is_empty() {
            let message = "no coordinator address was given; name at least one, such as 127.0.0.1:7450";
            return Err(Error::new(ErrorKind::Config, message));
        }
        for address in &addresses {
            self.dialer.prepare(address)?;
        }
        Ok(Rescind { link: Link::new(addresses, self.service, self.dialer, self.waits) })
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("service", &self.service)
            .field("waits", &self.waits)
            .finish_non_exhaustive()
    }
}
