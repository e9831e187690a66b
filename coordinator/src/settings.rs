//! A node's settings: flags over `RESCIND_*` variables over a TOML file over defaults.

use std::{
    collections::BTreeMap,
    fs,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgAction, Args, Command, ValueHint};

use crate::{
    node::{Limits, TICK_MS},
    state::NodeId,
};

/// The settings of `rescind serve`. Each flag's name is also its key in the file.
#[derive(Args, Clone)]
pub struct Settings {
    /// A TOML file of settings, keyed by the flags' names
    #[arg(long, env = "RESCIND_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where services and peers connect
    #[arg(long, env = "RESCIND_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7450")]
    pub listen: SocketAddr,
    /// Where the dashboard, the admin API and the metrics are served
    #[arg(long, env = "RESCIND_HTTP", value_name = "ADDR", default_value = "127.0.0.1:7451")]
    pub http: SocketAddr,
    /// This node's own folder, which is made if need be
    #[arg(long, env = "RESCIND_DATA_DIR", value_name = "DIR", default_value = "rescind-data", value_hint = ValueHint::DirPath)]
    pub data_dir: PathBuf,

    /// This node's number
    #[arg(long, env = "RESCIND_ID", value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..), help_heading = "Cluster")]
    pub id: NodeId,
    /// Every founding node, this one included, such as 1=a:7450,2=b:7450,3=c:7450
    #[arg(long, env = "RESCIND_PEERS", value_name = "ID=ADDR", value_delimiter = ',', value_parser = parse_peer, help_heading = "Cluster")]
    pub peers: Vec<(NodeId, String)>,
    /// With an empty folder, found no cluster, and wait for `rescind cluster add`
    #[arg(long, env = "RESCIND_JOIN", value_parser = clap::builder::BoolishValueParser::new(), help_heading = "Cluster")]
    pub join: bool,
    /// Where others reach --listen [default: this node's entry in --peers, or --listen]
    #[arg(long, env = "RESCIND_ADVERTISE", value_name = "ADDR", value_parser = parse_address, help_heading = "Cluster")]
    pub advertise: Option<String>,
    /// Where other nodes reach --http [default: the advertised host, with that port]
    #[arg(long, env = "RESCIND_ADVERTISE_HTTP", value_name = "ADDR", value_parser = parse_address, help_heading = "Cluster")]
    pub advertise_http: Option<String>,

    #[command(flatten)]
    pub security: SecuritySettings,

    /// How long a silent leader is waited for
    #[arg(long, env = "RESCIND_ELECTION_TIMEOUT", value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration, help_heading = "Limits")]
    pub election_timeout: Duration,
    /// How long a silent client keeps its open transactions
    #[arg(long, env = "RESCIND_LEASE_TIMEOUT", value_name = "TIME", default_value = "7s", value_parser = humantime::parse_duration, help_heading = "Limits")]
    pub lease_timeout: Duration,
    /// Shed new transactions while this many are unfinished
    #[arg(long, env = "RESCIND_MAX_TRANSACTIONS", value_name = "N", default_value_t = Limits::default().transactions, help_heading = "Limits")]
    pub max_transactions: usize,
    /// Shed new transactions while this many keys are locked
    #[arg(long, env = "RESCIND_MAX_LOCKS", value_name = "N", default_value_t = Limits::default().locks, help_heading = "Limits")]
    pub max_locks: usize,
    /// Shed new transactions beyond this many in a second
    #[arg(long, env = "RESCIND_MAX_RATE", value_name = "N", help_heading = "Limits")]
    pub max_rate: Option<u64>,
    /// Take a snapshot, and shorten the log, after this much log
    #[arg(long, env = "RESCIND_SNAPSHOT_BYTES", value_name = "N", default_value_t = Limits::default().snapshot_bytes, help_heading = "Limits")]
    pub snapshot_bytes: u64,

    /// What to log, as a tracing filter
    #[arg(
        long,
        env = "RESCIND_LOG",
        value_name = "FILTER",
        default_value = "warn,rescind=info",
        help_heading = "Telemetry"
    )]
    pub log: String,
    /// Export spans over OTLP/HTTP to this collector, such as http://127.0.0.1:4318
    #[arg(
        long,
        env = "RESCIND_OTLP_ENDPOINT",
        value_name = "URL",
        hide_env_values = true,
        help_heading = "Telemetry"
    )]
    pub otlp_endpoint: Option<String>,
}

/// Credentials and certificates. A token file has one token a line, and is read again while the node runs.
#[derive(Args, Clone)]
#[command(next_help_heading = "Security")]
pub struct SecuritySettings {
    /// What services must present; several may be joined by commas
    #[arg(long, env = "RESCIND_TOKEN", value_delimiter = ',', hide_env_values = true)]
    pub token: Vec<String>,
    /// The same, one a line, in a file that may change while the node runs
    #[arg(long, env = "RESCIND_TOKEN_FILE", value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub token_file: Option<PathBuf>,
    /// What admins must present [default: one is made, and kept in the data folder]
    #[arg(
        long,
        env = "RESCIND_ADMIN_TOKEN",
        value_name = "TOKEN",
        value_delimiter = ',',
        hide_env_values = true
    )]
    pub admin_token: Vec<String>,
    /// The same, in a file
    #[arg(long, env = "RESCIND_ADMIN_TOKEN_FILE", value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub admin_token_file: Option<PathBuf>,
    /// For the read-only role, which sees no row values
    #[arg(
        long,
        env = "RESCIND_VIEWER_TOKEN",
        value_name = "TOKEN",
        value_delimiter = ',',
        hide_env_values = true
    )]
    pub viewer_token: Vec<String>,
    /// The same, in a file
    #[arg(long, env = "RESCIND_VIEWER_TOKEN_FILE", value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub viewer_token_file: Option<PathBuf>,
    /// What nodes present to each other; the first is sent, and any is accepted
    #[arg(
        long,
        env = "RESCIND_PEER_TOKEN",
        value_name = "TOKEN",
        value_delimiter = ',',
        hide_env_values = true
    )]
    pub peer_token: Vec<String>,
    /// The same, in a file
    #[arg(long, env = "RESCIND_PEER_TOKEN_FILE", value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub peer_token_file: Option<PathBuf>,
    /// This node's certificate chain, as PEM; turns on TLS for both ports
    #[arg(long, env = "RESCIND_TLS_CERT", value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "RESCIND_TLS_KEY", value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub tls_key: Option<PathBuf>,
    /// The authorities that sign the other nodes' certificates, and the clients'
    #[arg(long, env = "RESCIND_TLS_CA", value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub tls_ca: Option<PathBuf>,
    /// Require a certificate of every client, on both ports
    #[arg(long, env = "RESCIND_MUTUAL_TLS", value_parser = clap::builder::BoolishValueParser::new())]
    pub mutual_tls: bool,
}

impl Settings {
    /// The defaults, whatever the environment says.
    pub fn defaults() -> Self {
        let command = Self::augment_args(Command::new("serve")).mut_args(|arg| arg.env(None));
        clap::FromArgMatches::from_arg_matches(&command.get_matches_from(["serve"]))
            .expect("the defaults are valid")
    }

    pub(crate) fn limits(&self) -> Result<Limits> {
        let [election_ms, lease_ms] = [self.election_timeout, self.lease_timeout]
            .map(|time| time.as_millis().try_into().unwrap_or(u64::MAX));
        ensure!(
            (10 * TICK_MS..=600_000).contains(&election_ms),
            "election-timeout must be between 500ms and 10m"
        );
        ensure!((1000..=600_000).contains(&lease_ms), "lease-timeout must be between 1s and 10m");
        Ok(Limits {
            election_ms,
            lease_ms,
            snapshot_bytes: self.snapshot_bytes,
            transactions: self.max_transactions,
            locks: self.max_locks,
            rate: self.max_rate,
            ..Limits::default()
        })
    }

    pub(crate) fn peers(&self) -> Result<BTreeMap<NodeId, String>> {
        let peers: BTreeMap<NodeId, String> = self.peers.iter().cloned().collect();
        ensure!(peers.len() == self.peers.len(), "--peers names an id twice");
        ensure!(
            peers.values().collect::<std::collections::BTreeSet<_>>().len() == peers.len(),
            "--peers names an address twice"
        );
        let is_listed = peers.is_empty() || self.join || peers.contains_key(&self.id);
        ensure!(is_listed, "--peers must name this node too, and its --id is {}", self.id);
        Ok(peers)
    }

    /// Where others reach the two ports, once they are bound.
    pub(crate) fn advertised(&self, listen: SocketAddr, http: SocketAddr) -> Result<(String, String)> {
        let listed = self.peers.iter().find(|(id, _)| *id == self.id).map(|(_, address)| address);
        let address = self.advertise.as_ref().or(listed).cloned().unwrap_or_else(|| listen.to_string());
        ensure!(
            !self.join || check_address(&address).is_ok(),
            "others cannot connect to {address}: set --advertise"
        );
        let http_address = self.advertise_http.clone().unwrap_or_else(|| match address.rsplit_once(':') {
            Some((host, _)) if !is_loopback(&address) && !http.ip().is_loopback() => {
                format!("{host}:{}", http.port())
            }
            // The other nodes are on other hosts, and cannot reach this one's loopback.
            _ if !is_loopback(&address) => String::new(),
            _ => http.to_string(),
        });
        Ok((address, http_address))
    }
}

/// Makes a file's settings the defaults of the `serve` command, so that flags and variables still win.
pub(crate) fn with_file(mut serve: Command, path: &Path) -> Result<Command> {
    let text = fs::read_to_string(path)?;
    // The parser's own message quotes the line, which may hold a token.
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = &text[..error.span().map_or(0, |span| span.start)];
        anyhow::anyhow!("line {}: {}", before.matches('\n').count() + 1, error.message())
    })?;
    for (key, value) in table {
        let is_setting =
            |arg: &&clap::Arg| arg.get_long() == Some(&key) && arg.get_env().is_some() && key != "config";
        let Some(arg) = serve.get_arguments().find(is_setting) else {
            bail!("unknown key {key:?}; the keys are the flags that `rescind serve --help` lists");
        };
        let values = match value {
            toml::Value::Array(values) if matches!(arg.get_action(), ArgAction::Append) => values,
            value => vec![value],
        };
        let is_path = matches!(arg.get_value_hint(), ValueHint::FilePath | ValueHint::DirPath);
        let mut defaults: Vec<&'static str> = Vec::new();
        for value in values {
            let text = match value {
                toml::Value::String(text) if is_path => {
                    path.with_file_name("").join(text).to_string_lossy().into()
                }
                toml::Value::String(text) => text,
                toml::Value::Integer(_) | toml::Value::Boolean(_) => value.to_string(),
                _ => bail!("{key} cannot be a TOML {}", value.type_str()),
            };
            let probe = Command::new("serve").arg(
                clap::Arg::new(arg.get_id())
                    .long(&*key.clone().leak())
                    .value_delimiter(arg.get_value_delimiter())
                    .value_parser(arg.get_value_parser().clone()),
            );
            probe.try_get_matches_from(["serve", &format!("--{key}={text}")]).map_err(|error| {
                anyhow::anyhow!(
                    "{}",
                    error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
                )
            })?;
            defaults.push(text.leak());
        }
        let id = arg.get_id().clone();
        serve = serve.mut_arg(id, |arg| arg.default_values(defaults));
    }
    Ok(serve)
}

fn parse_peer(text: &str) -> Result<(NodeId, String)> {
    let (id, address) = text.trim().split_once('=').context("expected ID=HOST:PORT")?;
    let id = id.parse().ok().filter(|&id| id > 0).context("a node's id is a number, at least 1")?;
    Ok((id, parse_address(address).map_err(anyhow::Error::msg)?))
}

fn parse_address(text: &str) -> Result<String, String> {
    check_address(text).map(|()| text.to_owned())
}

fn ip(address: &str) -> Option<IpAddr> {
    address.parse::<SocketAddr>().ok().map(|address| address.ip())
}

/// Refuses what others could not connect to.
pub(crate) fn check_address(address: &str) -> Result<(), String> {
    let is_name =
        |host: &str| !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let is_host = |host| ip(address).map_or_else(|| is_name(host), |ip| !ip.is_unspecified());
    match address.rsplit_once(':') {
        Some((host, port))
            if address.len() < 300 && is_host(host) && port.parse::<std::num::NonZeroU16>().is_ok() =>
        {
            Ok(())
        }
        _ => Err(format!("{address:?} is not a HOST:PORT that others can connect to")),
    }
}

pub(crate) fn is_loopback(address: &str) -> bool {
    ip(address).map_or_else(|| address.starts_with("localhost:"), |ip| ip.is_loopback())
}
