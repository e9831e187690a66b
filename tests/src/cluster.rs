//! Coordinator nodes as real processes on loopback. Nodes are counted from 0 here; their ids from 1.

use std::{
    fs,
    path::PathBuf,
    process::{Child, Command},
    time::Duration,
};

use rescind_proto::{
    ClientMessage, Hello, WIRE_VERSION, client_message, coordinator_client::CoordinatorClient, server_message,
};
use tempfile::TempDir;
use tokio_stream::StreamExt;

use crate::{eventually, free_address, program};

/// The admin token of every node that the harness starts.
pub const ADMIN_TOKEN: &str = "test-admin-token-0123456789abcdef0123456789";

pub struct Cluster {
    nodes: Vec<Node>,
    variables: Vec<(String, String)>,
    folder: TempDir,
}

struct Node {
    address: String,
    advertised: String,
    http: String,
    process: Option<Child>,
}

impl Cluster {
    /// Starts the nodes, and returns once they have a leader.
    pub async fn start(size: usize) -> Self {
        let cluster = Self::start_with(size, &[]).await;
        cluster.leader().await;
        cluster
    }

    /// Starts the nodes with more environment variables, and returns once they listen.
    pub async fn start_with(size: usize, variables: &[(&str, &str)]) -> Self {
        Self::launch(size, variables, str::to_owned).await
    }

    /// As [`Self::start`], but peers know each node by the address that `advertise` gives for its own,
    /// such as a relay's.
    pub async fn start_advertised(size: usize, advertise: impl FnMut(&str) -> String) -> Self {
        let cluster = Self::launch(size, &[], advertise).await;
        cluster.leader().await;
        cluster
    }

    async fn launch(
        size: usize,
        variables: &[(&str, &str)],
        mut advertise: impl FnMut(&str) -> String,
    ) -> Self {
        let new_node = |_| {
            let address = free_address();
            Node { advertised: advertise(&address), address, http: free_address(), process: None }
        };
        let mut cluster = Self {
            nodes: (0..size).map(new_node).collect(),
            variables: variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect(),
            folder: tempfile::tempdir().expect("a temporary folder"),
        };
        for node in 0..size {
            cluster.restart(node).await;
        }
        cluster
    }

    /// Every node's address, as `Rescind::new` takes them.
    pub fn addresses(&self) -> String {
        self.nodes.iter().map(|node| node.address.as_str()).collect::<Vec<_>>().join(",")
    }

    pub fn address(&self, node: usize) -> &str {
        &self.nodes[node].address
    }

    pub fn http_address(&self, node: usize) -> &str {
        &self.nodes[node].http
    }

    pub fn data_dir(&self, node: usize) -> PathBuf {
        self.folder.path().join(format!("node{}", node + 1))
    }

    /// All that the node has printed, over all of its starts.
    pub fn log(&self, node: usize) -> String {
        fs::read_to_string(self.data_dir(node).with_extension("log")).unwrap_or_default()
    }

    pub fn pid(&self, node: usize) -> u32 {
        self.nodes[node].process.as_ref().expect("a running node").id()
    }

    /// The command that [`Self::restart`] runs.
    pub fn serve_command(&self, node: usize) -> Command {
        let mut command = program("rescind");
        command.args(["serve", "--listen", self.address(node), "--http", self.http_address(node)]);
        command.arg("--data-dir").arg(self.data_dir(node));
        if self.nodes.len() > 1 {
            let peers: Vec<_> =
                self.nodes.iter().zip(1..).map(|(node, id)| format!("{id}={}", node.advertised)).collect();
            command.args(["--id", &(node + 1).to_string(), "--peers", &peers.join(",")]);
        }
        command.env("RESCIND_ADMIN_TOKEN", ADMIN_TOKEN).envs(self.variables.iter().cloned());
        command
    }

    /// Starts a node on its old ports and data, killing it first if it runs. Returns once it listens.
    pub async fn restart(&mut self, node: usize) {
        self.kill(node);
        let path = self.data_dir(node).with_extension("log");
        let log = || fs::File::options().create(true).append(true).open(&path).expect("a log file");
        let process = self.serve_command(node).stdout(log()).stderr(log()).spawn().expect("rescind starts");
        let Node { address, http, process: slot, .. } = &mut self.nodes[node];
        let process = slot.insert(process);
        eventually("the node listens", async || {
            assert_eq!(process.try_wait().expect("the node's status"), None, "the node exited");
            [&address, &http].iter().all(|address| std::net::TcpStream::connect(address.as_str()).is_ok())
        })
        .await;
    }

    /// `kill -9`.
    pub fn kill(&mut self, node: usize) {
        if let Some(mut process) = self.nodes[node].process.take() {
            process.kill().and_then(|()| process.wait()).expect("the node dies");
        }
    }

    /// Sends a signal such as `STOP`, `CONT` or `TERM`.
    pub fn signal(&self, node: usize, signal: &str) {
        let status = Command::new("kill").args(["-s", signal, &self.pid(node).to_string()]).status();
        assert!(status.expect("kill runs").success());
    }

    /// Waits until some node serves sessions. Only for a cluster with no service token and no TLS.
    pub async fn leader(&self) -> usize {
        let mut turns = (0..self.nodes.len()).cycle();
        let mut node = 0;
        eventually("a node leads", async || {
            node = turns.next().expect("at least one node");
            let greeting = tokio::time::timeout(Duration::from_secs(3), welcomes(self.address(node)));
            matches!(greeting.await, Ok(Ok(true)))
        })
        .await;
        node
    }
}

async fn welcomes(address: &str) -> anyhow::Result<bool> {
    let hello = Hello { wire_version: WIRE_VERSION, service: "leader-probe".into(), lease: None };
    let hello = ClientMessage { id: 1, body: Some(client_message::Body::Hello(hello)) };
    let mut client = CoordinatorClient::connect(format!("http://{address}")).await?;
    let mut answers =
        client.session(tokio_stream::once(hello).chain(tokio_stream::pending())).await?.into_inner();
    let answer = answers.message().await?.and_then(|message| message.body);
    Ok(matches!(answer, Some(server_message::Body::Welcome(_))))
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for node in 0..self.nodes.len() {
            self.kill(node);
            if std::thread::panicking() {
                let log = self.log(node);
                let mut tail: Vec<_> = log.lines().rev().take(15).collect();
                tail.reverse();
                eprintln!("--- the end of node {}'s log\n{}", node + 1, tail.join("\n"));
            }
        }
    }
}
