//! Opening a stream to one node, with the token and TLS. Files are read each time, so they can be rotated.

use std::{
    error::Error as StdError,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use futures_util::Stream;
use http::uri::Authority;
use rescind_proto::{ClientMessage, MAX_MESSAGE_BYTES, ServerMessage, coordinator_client::CoordinatorClient};
use tonic::{
    Code, Status, Streaming,
    metadata::AsciiMetadataValue,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};

use crate::{Error, ErrorKind};

#[derive(Clone)]
pub(crate) enum Token {
    Text(String),
    File(PathBuf),
}

#[derive(Clone)]
pub(crate) struct Dialer {
    pub token: Option<Token>,
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub plaintext: bool,
}

impl Dialer {
    pub(super) async fn open(
        &self,
        address: &str,
        outgoing: impl Stream<Item = ClientMessage> + Send + 'static,
    ) -> Result<Streaming<ServerMessage>, Error> {
        let (endpoint, authorization) = self.prepare(address)?;
        let channel = endpoint
            .connect()
            .await
            .map_err(|error| Error::new(ErrorKind::Unavailable, root_cause(&error)))?;
        let mut request = tonic::Request::new(outgoing);
        if let Some(authorization) = authorization {
            request.metadata_mut().insert("authorization", authorization);
        }
        let mut client = CoordinatorClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(client.session(request).await.map_err(broken)?.into_inner())
    }

    pub fn prepare(&self, address: &str) -> Result<(Endpoint, Option<AsciiMetadataValue>), Error> {
        let authority = parse_address(address)?;
        let host = authority.host().trim_matches(['[', ']']);
        let loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let tls = !self.plaintext && (self.ca.is_some() || self.certificate.is_some() || !loopback);
        let unusable =
            |error| misconfigured(format!("the TLS settings are unusable: {}", root_cause(&error)));
        let scheme = if tls { "https" } else { "http" };
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{authority}")).map_err(unusable)?;
        if tls {
            endpoint = endpoint.tls_config(self.tls()?.domain_name(host)).map_err(unusable)?;
        }
        Ok((endpoint, self.token.as_ref().map(authorization).transpose()?))
    }

    fn tls(&self) -> Result<ClientTlsConfig, Error> {
        let tls = match &self.ca {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_pem(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        match (&self.certificate, &self.key) {
            (Some(certificate), Some(key)) => {
                Ok(tls.identity(Identity::from_pem(read_pem(certificate)?, read_pem(key)?)))
            }
            (None, None) => Ok(tls),
            _ => Err(misconfigured("set both RESCIND_CLIENT_CERT and RESCIND_CLIENT_KEY, or neither")),
        }
    }
}

/// Why a stream ended: [`ErrorKind::Config`] if the node turned this service away.
pub(super) fn broken(status: Status) -> Error {
    match status.code() {
        Code::Unauthenticated | Code::PermissionDenied => {
            misconfigured(format!("it refused the service token (RESCIND_TOKEN): {}", status.message()))
        }
        _ => Error::new(ErrorKind::Unavailable, status.source().map_or(status.message().into(), root_cause)),
    }
}

fn parse_address(address: &str) -> Result<Authority, Error> {
    if address.contains('@') {
        return Err(misconfigured("a coordinator address holds no credentials; set RESCIND_TOKEN instead"));
    }
    let authority =
        address.parse::<Authority>().ok().filter(|it| it.port().is_some() && !it.host().is_empty());
    authority.ok_or_else(|| {
        misconfigured(format!("the coordinator address {address:?} is not HOST:PORT, such as 127.0.0.1:7450"))
    })
}

fn authorization(token: &Token) -> Result<AsciiMetadataValue, Error> {
    let text = match token {
        Token::Text(text) => text.clone(),
        Token::File(path) => read(path)?,
    };
    let mut value = AsciiMetadataValue::try_from(format!("Bearer {}", text.trim()))
        .map_err(|_| misconfigured("the service token must be one line of printable characters"))?;
    value.set_sensitive(true);
    Ok(value)
}

fn read(path: &Path) -> Result<String, Error> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) => Err(misconfigured(format!("can't read {}: {error}", path.display()))),
    }
}

fn read_pem(path: &Path) -> Result<String, Error> {
    let pem = Some(read(path)?).filter(|text| text.contains("-----BEGIN "));
    pem.ok_or_else(|| misconfigured(format!("{} is not a PEM file", path.display())))
}

fn root_cause(error: &(dyn StdError + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

fn misconfigured(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}
