//! `rescind init`: all that a small cluster needs to listen beyond loopback.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use crate::{
    folder::{create_private_dir, write_private},
    security::new_token,
    settings::{check_address, is_loopback},
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const AUTHORITY_DAYS: u32 = 3650;
/// The longest that Apple's systems accept.
const CERTIFICATE_DAYS: u32 = 825;
const DEFAULT_PORT: u16 = 7450;

#[derive(clap::Args)]
pub(super) struct Init {
    /// Where services and peers will reach each node; the port is 7450 if left out, and HTTP takes the next
    #[arg(required = true, value_name = "HOST[:PORT]", value_delimiter = ',', value_parser = parse_node)]
    nodes: Vec<Place>,
    /// The folder to fill. Run again on the same one, it keeps what is there and makes what is missing
    #[arg(long, value_name = "DIR", default_value = "rescind-cluster")]
    out: PathBuf,
}

#[derive(Clone)]
struct Place {
    /// In brackets, if it is an IPv6 address.
    host: String,
    port: u16,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

fn parse_node(text: &str) -> Result<Place, String> {
    let text = text.trim();
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => {
            (host, port.parse().ok().filter(|&port| port < u16::MAX).ok_or("the port is not valid")?)
        }
        None => (text, DEFAULT_PORT),
    };
    let place = Place { host: host.to_owned(), port };
    check_address(&place.to_string()).map(|()| place)
}

impl Init {
    pub(super) fn run(self) -> Result<()> {
        let addresses: Vec<String> = self.nodes.iter().map(Place::to_string).collect();
        ensure!(
            addresses.iter().collect::<std::collections::BTreeSet<_>>().len() == addresses.len(),
            "a node is named twice"
        );
        let authority = Authority::open(&self.out.join("authority"))?;
        let share = |folder: &Path, roles: &[&str]| {
            roles.iter().try_for_each(|role| {
                let name = format!("{role}-token");
                let token = keep(&self.out.join("authority").join(&name), || Ok(new_token() + "\n"))?;
                keep(&folder.join(name), || Ok(token)).map(drop)
            })
        };
        for (place, id) in self.nodes.iter().zip(1..) {
            let folder = self.out.join(format!("node{id}"));
            let names = [place.host.trim_matches(['[', ']']), "localhost", "127.0.0.1"];
            authority.equip(&folder, &format!("Rescind node {id}"), &names)?;
            share(&folder, &["service", "admin", "viewer", "peer"])?;
            keep(&folder.join("rescind.toml"), || Ok(settings_file(id, place, &addresses)))?;
        }
        for (role, tokens) in [("service", &["service"][..]), ("admin", &["admin", "viewer"])] {
            authority.equip(&self.out.join(role), &format!("Rescind {role}"), &[])?;
            share(&self.out.join(role), tokens)?;
        }
        let (out, http) =
            (self.out.display(), Place { port: self.nodes[0].port + 1, ..self.nodes[0].clone() });
        println!("Made {out}. Keep {out}/authority off the servers: it can sign more certificates.\n");
        println!("Copy {out}/nodeN to node N, and there run:\n  rescind serve --config nodeN/rescind.toml\n");
        println!("Give services {out}/service, the addresses {}, and:", addresses.join(","));
        println!("  RESCIND_TOKEN_FILE=service/service-token RESCIND_TLS_CA=service/ca.pem\n");
        println!(
            "Give admins {out}/admin. The dashboard is at https://{http}/, and takes admin/admin-token."
        );
        Ok(())
    }
}

/// The file's text, which is made only if there is no file.
fn keep(path: &Path, make: impl FnOnce() -> Result<String>) -> Result<String> {
    if !path.exists() {
        write_private(path, make()?.as_bytes())?;
    }
    Ok(fs::read_to_string(path)?)
}

fn settings_file(id: u64, place: &Place, addresses: &[String]) -> String {
    let peers: String =
        addresses.iter().zip(1..).map(|(address, id)| format!("    \"{id}={address}\",\n")).collect();
    let (port, http_port) = (place.port, place.port + 1);
    let interface = match (is_loopback(&place.to_string()), place.host.as_str()) {
        (true, "localhost") => "127.0.0.1",
        (true, host) => host,
        (false, host) if host.starts_with('[') => "[::]",
        (false, _) => "0.0.0.0",
    };
    format!(
        r#"# Paths are relative to this file.
id = {id}
peers = [
{peers}]
listen = "{interface}:{port}"
http = "{interface}:{http_port}"
data-dir = "data"

token-file = "service-token"
admin-token-file = "admin-token"
viewer-token-file = "viewer-token"
peer-token-file = "peer-token"

tls-cert = "cert.pem"
tls-key = "key.pem"
tls-ca = "ca.pem"
mutual-tls = false
"#
    )
}

struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    fn open(folder: &Path) -> Result<Self> {
        create_private_dir(folder)?;
        let key = key(&folder.join("ca-key.pem"))?;
        let mut params = params("Rescind cluster authority", &[], AUTHORITY_DAYS)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = keep(&folder.join("ca.pem"), || Ok(params.self_signed(&key)?.pem()))?;
        Ok(Self { certificate, issuer: Issuer::new(params, key) })
    }

    /// Gives a folder a key and a certificate. Only one with host names can act as a server.
    fn equip(&self, folder: &Path, name: &str, hosts: &[&str]) -> Result<()> {
        create_private_dir(folder)?;
        let key = key(&folder.join("key.pem"))?;
        let mut params = params(name, hosts, CERTIFICATE_DAYS)?;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.extended_key_usages.extend((!hosts.is_empty()).then_some(ExtendedKeyUsagePurpose::ServerAuth));
        keep(&folder.join("cert.pem"), || Ok(params.signed_by(&key, &self.issuer)?.pem()))?;
        keep(&folder.join("ca.pem"), || Ok(self.certificate.clone())).map(drop)
    }
}

fn key(path: &Path) -> Result<KeyPair> {
    Ok(KeyPair::from_pem(&keep(path, || Ok(KeyPair::generate()?.serialize_pem()))?)?)
}

fn params(name: &str, hosts: &[&str], days: u32) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts.iter().map(|&host| host.to_owned()).collect::<Vec<_>>())?;
    params.distinguished_name.push(DnType::CommonName, name);
    // From yesterday, for hosts whose clocks are behind.
    let start = SystemTime::now() - DAY;
    (params.not_before, params.not_after) = (start.into(), (start + DAY * days).into());
    Ok(params)
}
