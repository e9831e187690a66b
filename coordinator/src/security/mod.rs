//! Who may connect: tokens for services, admins, viewers and peers, and TLS.
//!
//! On loopback all of it is optional but the admin token. Beyond loopback none of it is but the viewer's.

mod tls;
mod tokens;

use std::path::Path;

use anyhow::{Result, ensure};
pub use tls::Tls;
pub(crate) use tls::crypto_provider;
pub use tokens::Tokens;
pub(crate) use tokens::new_token;

use crate::{
    folder::write_private,
    settings::{Settings, is_loopback},
};

/// A node's credentials.
#[derive(Clone)]
pub struct Security {
    pub service_tokens: Tokens,
    pub admin_tokens: Tokens,
    pub viewer_tokens: Tokens,
    pub peer_tokens: Tokens,
    pub tls: Option<Tls>,
}

impl Security {
    /// Reads the credentials, and refuses settings that would open a port beyond loopback without them.
    pub(crate) fn load(settings: &Settings) -> Result<Self> {
        let given = &settings.security;
        let is_exposed = ![settings.listen, settings.http].iter().all(|address| address.ip().is_loopback())
            || !settings.peers.iter().all(|(_, address)| is_loopback(address));
        let mut security = Self {
            service_tokens: Tokens::load(&given.token, given.token_file.as_deref(), is_exposed)?,
            admin_tokens: Tokens::load(&given.admin_token, given.admin_token_file.as_deref(), is_exposed)?,
            viewer_tokens: Tokens::load(&given.viewer_token, given.viewer_token_file.as_deref(), is_exposed)?,
            peer_tokens: Tokens::load(&given.peer_token, given.peer_token_file.as_deref(), is_exposed)?,
            tls: Tls::load(given)?,
        };
        if is_exposed {
            let needs = [
                ("--tls-cert, --tls-key and --tls-ca", security.tls.is_none()),
                ("a service token", security.service_tokens.is_empty()),
                ("an admin token", security.admin_tokens.is_empty()),
                ("a peer token", security.peer_tokens.is_empty()),
            ];
            let lacks: Vec<&str> =
                needs.iter().filter(|(_, is_lacking)| *is_lacking).map(|(what, _)| *what).collect();
            ensure!(
                lacks.is_empty(),
                "refusing to listen or connect beyond loopback without {}. `rescind init` makes all of them",
                lacks.join("; "),
            );
        }
        let roles = security.roles();
        for (index, (role, tokens)) in roles.iter().enumerate() {
            for (other_role, others) in &roles[..index] {
                ensure!(!tokens.overlaps(others), "the {other_role} token and the {role} token must differ");
            }
        }
        if security.peer_tokens.is_empty() {
            // Whoever can pose as a peer can rewrite the log, so that takes the strongest token there is.
            let has_admin = !security.admin_tokens.is_empty();
            security.peer_tokens =
                if has_admin { &security.admin_tokens } else { &security.service_tokens }.clone();
        }
        Ok(security)
    }

    fn roles(&self) -> [(&str, &Tokens); 4] {
        [
            ("service", &self.service_tokens),
            ("admin", &self.admin_tokens),
            ("viewer", &self.viewer_tokens),
            ("peer", &self.peer_tokens),
        ]
    }

    /// If no admin token was given, takes the data folder's, which it makes if need be.
    pub(crate) fn keep_admin_token(&mut self, data_dir: &Path) -> Result<()> {
        if !self.admin_tokens.is_empty() {
            return Ok(());
        }
        let path = data_dir.join("admin-token");
        if !path.exists() {
            write_private(&path, (new_token() + "\n").as_bytes())?;
        }
        self.admin_tokens = Tokens::load(&[], Some(&path), false)?;
        Ok(())
    }

    /// Reads the token files again.
    pub(crate) fn reload(&self) {
        self.roles().iter().for_each(|(role, tokens)| tokens.reload(role));
    }
}
