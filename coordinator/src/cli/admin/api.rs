//! Reaching a node's JSON API.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use reqwest::{Certificate, Identity, RequestBuilder, Response};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    admin::{client_builder, error::ApiError},
    security::{Tokens, crypto_provider},
    settings::is_loopback,
};

/// Longer than a node waits for anything.
const SILENCE: Duration = Duration::from_secs(60);

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// Any node's HTTP address
    #[arg(long, global = true, env = "RESCIND_HTTP", value_name = "ADDR", default_value = "127.0.0.1:7451")]
    http: String,
    /// An admin's or a viewer's token; the variable keeps it out of the process list
    #[arg(
        long,
        global = true,
        env = "RESCIND_ADMIN_TOKEN",
        value_name = "TOKEN",
        value_delimiter = ',',
        hide_env_values = true
    )]
    admin_token: Vec<String>,
    /// The same, in a file [default: admin-token in --data-dir]
    #[arg(long, global = true, env = "RESCIND_ADMIN_TOKEN_FILE", value_name = "FILE")]
    admin_token_file: Option<PathBuf>,
    /// The folder of a node that made its own token
    #[arg(long, global = true, env = "RESCIND_DATA_DIR", value_name = "DIR", default_value = "rescind-data")]
    data_dir: PathBuf,
    /// The authorities that sign the nodes' certificates; turns on TLS
    #[arg(long, global = true, env = "RESCIND_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A certificate to present, for mutual TLS
    #[arg(long, global = true, env = "RESCIND_CLIENT_CERT", value_name = "FILE", requires_all = ["client_key"])]
    client_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, global = true, env = "RESCIND_CLIENT_KEY", value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,
}

pub struct Api {
    client: reqwest::Client,
    origin: String,
    token: String,
}

impl Connection {
    pub fn open(self) -> Result<Api> {
        let address = self.http.trim().trim_end_matches('/');
        // A token never crosses a network in the clear, unless the address itself asks for that.
        let origin = match address.contains("://") {
            true => address.to_owned(),
            false if is_loopback(address) && self.tls_ca.is_none() => format!("http://{address}"),
            false => format!("https://{address}"),
        };
        let _ = crypto_provider().install_default();
        let read = |path: &PathBuf| {
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let pem = |path| read(path).map(|text| format!("{}\n", text.trim_start_matches('\u{feff}')));
        let mut client = client_builder();
        if let Some(ca) = &self.tls_ca {
            client = client.tls_certs_only(Certificate::from_pem_bundle(pem(ca)?.as_bytes())?);
        } else if origin.starts_with("http://") {
            client = client.tls_certs_only([]);
        }
        if let (Some(cert), Some(key)) = (&self.client_cert, &self.client_key) {
            client = client.identity(Identity::from_pem((pem(cert)? + &pem(key)?).as_bytes())?);
        }
        let own = || self.admin_token.is_empty().then(|| self.data_dir.join("admin-token"));
        let tokens = Tokens::load(&self.admin_token, self.admin_token_file.or_else(own).as_deref(), false);
        let no_token = "no token: set RESCIND_ADMIN_TOKEN, or pass --admin-token-file or --data-dir";
        let token = tokens.context(no_token)?.first().context(no_token)?;
        Ok(Api { client: client.build()?, origin, token })
    }
}

impl Api {
    pub async fn get<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<T> {
        self.read(self.send(self.client.get(self.url(path)).query(query).timeout(SILENCE)).await?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.read(self.send(self.client.post(self.url(path)).json(body).timeout(SILENCE)).await?).await
    }

    /// With no time limit, since it may be large.
    pub async fn download(&self, path: &str, body: &impl Serialize) -> Result<bytes::Bytes> {
        Ok(self.send(self.client.post(self.url(path)).json(body)).await?.bytes().await?)
    }

    fn url(&self, path: &str) -> String {
        format!("{}/api/v1/{path}", self.origin)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.bearer_auth(&self.token).send().await.map_err(|error| {
            anyhow!("no answer from {} (--http): {}", self.origin, anyhow!(error).root_cause())
        })?;
        match response.status().is_success() {
            true => Ok(response),
            false => Err(self.read::<ApiError>(response).await?.into()),
        }
    }

    async fn read<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        let status = response.status();
        let stranger = || format!("{} answered {status}, but not as a node's --http port does", self.origin);
        response.json().await.with_context(stranger)
    }
}
