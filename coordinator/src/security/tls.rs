//! One certificate serves both ports, and identifies the node to its peers.

use std::{fs, io, net::SocketAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ClientConfig, RootCertStore, ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
    server::TlsStream,
};
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

use crate::settings::SecuritySettings;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A node's certificate, its key, and the authorities that it trusts.
#[derive(Clone)]
pub struct Tls {
    identity: Identity,
    authorities: Certificate,
    is_mutual: bool,
    server: Arc<ServerConfig>,
    client: ClientConfig,
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it needs only a C compiler")]
pub(crate) fn crypto_provider() -> tokio_rustls::rustls::crypto::CryptoProvider {
    tokio_rustls::rustls::crypto::ring::default_provider()
}

fn read(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn certificates(pem: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    all.filter(|all| !all.is_empty()).with_context(|| format!("{} holds no PEM certificate", path.display()))
}

impl Tls {
    pub(super) fn load(settings: &SecuritySettings) -> Result<Option<Self>> {
        let (chain_path, key_path, ca_path) = match (&settings.tls_cert, &settings.tls_key, &settings.tls_ca)
        {
            (Some(chain), Some(key), Some(ca)) => (chain, key, ca),
            (None, None, None) if !settings.mutual_tls => return Ok(None),
            _ => bail!("TLS needs all of --tls-cert, --tls-key and --tls-ca"),
        };
        let (chain_pem, key_pem, ca_pem) = (read(chain_path)?, read(key_path)?, read(ca_path)?);
        let chain = certificates(&chain_pem, chain_path)?;
        let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes()).ok();
        let key = key.with_context(|| format!("{} holds no PEM private key", key_path.display()))?;
        let mut roots = RootCertStore::empty();
        let (_, unusable) = roots.add_parsable_certificates(certificates(&ca_pem, ca_path)?);
        ensure!(unusable == 0, "{} holds a certificate that cannot be read", ca_path.display());
        let roots = Arc::new(roots);

        let provider = Arc::new(crypto_provider());
        let verifier = match settings.mutual_tls {
            true => WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?,
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.clone(), key.clone_key())
            .with_context(|| format!("{} is not the key of {}", key_path.display(), chain_path.display()))?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        Ok(Some(Self {
            identity: Identity::from_pem(chain_pem, key_pem),
            authorities: Certificate::from_pem(ca_pem),
            is_mutual: settings.mutual_tls,
            server: Arc::new(server),
            client,
        }))
    }

    /// For calling another node's HTTP port.
    pub fn client_config(&self) -> ClientConfig {
        self.client.clone()
    }

    pub(crate) fn grpc_client(&self) -> ClientTlsConfig {
        ClientTlsConfig::new().ca_certificate(self.authorities.clone()).identity(self.identity.clone())
    }

    pub(crate) fn grpc_server(&self) -> ServerTlsConfig {
        let config = ServerTlsConfig::new().identity(self.identity.clone()).timeout(HANDSHAKE_TIMEOUT);
        if self.is_mutual { config.client_ca_root(self.authorities.clone()) } else { config }
    }

    pub(crate) fn listener(&self, tcp: TcpListener) -> TlsListener {
        TlsListener { tcp, acceptor: TlsAcceptor::from(self.server.clone()), handshakes: JoinSet::new() }
    }
}

/// Accepts TLS for axum. Handshakes run side by side, so a silent client holds up nobody.
pub(crate) struct TlsListener {
    tcp: TcpListener,
    acceptor: TlsAcceptor,
    handshakes: JoinSet<Option<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl axum::serve::Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            tokio::select! {
                (stream, address) = axum::serve::Listener::accept(&mut self.tcp) => {
                    let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(stream));
                    self.handshakes.spawn(async move { Some((handshake.await.ok()?.ok()?, address)) });
                }
                Some(finished) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = finished {
                        return connection;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
