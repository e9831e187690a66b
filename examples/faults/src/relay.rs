//! A stretch of loopback network that can be broken.

use std::net::TcpListener as StdListener;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinHandle,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Open,
    /// Requests arrive, and their replies vanish.
    LosesReplies,
    /// Connections are closed.
    Cut,
}

pub struct Relay {
    pub address: String,
    route: watch::Sender<(String, Flow)>,
    task: JoinHandle<()>,
}

impl Relay {
    pub fn to(target: &str) -> Self {
        let address = rescind_tests::free_address();
        let listener = StdListener::bind(&address).expect("a free port");
        listener.set_nonblocking(true).expect("a socket");
        let listener = TcpListener::from_std(listener).expect("a runtime");
        let (route, watched) = watch::channel((target.to_owned(), Flow::Open));
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, watched.clone()));
            }
        });
        Self { address, route, task }
    }

    /// A relay to a database's server, and the URL that goes through it.
    pub fn before(url: &str) -> anyhow::Result<(Self, String)> {
        let mut url = url::Url::parse(url)?;
        let port = url.port().unwrap_or(crate::book::engine(url.as_str())?.pick(5432, 3306, 0));
        let relay = Self::to(&format!("{}:{port}", url.host_str().unwrap_or("localhost")));
        url.set_host(Some("127.0.0.1"))?;
        let _ = url.set_port(relay.address.rsplit(':').next().and_then(|port| port.parse().ok()));
        Ok((relay, url.into()))
    }

    pub fn set(&self, flow: Flow) {
        self.route.send_modify(|route| route.1 = flow);
    }

    /// Sends new connections elsewhere.
    pub fn retarget(&self, target: &str) {
        self.route.send_modify(|route| route.0 = target.to_owned());
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn carry(mut client: TcpStream, route: watch::Receiver<(String, Flow)>) -> std::io::Result<()> {
    let (target, mut watched) = (route.borrow().0.clone(), route.clone());
    let pump = async {
        let mut server = TcpStream::connect(target).await?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let ((mut requests, mut to_client), (mut replies, mut to_server)) = (client.split(), server.split());
        let pass_replies = async {
            // Bytes after a gap would be nonsense, so a connection that has lost any loses the rest.
            let (mut buffer, mut lost) = (vec![0; 16 << 10], false);
            while let length @ 1.. = replies.read(&mut buffer).await? {
                lost |= route.borrow().1 == Flow::LosesReplies;
                to_client.write_all(&buffer[..if lost { 0 } else { length }]).await?;
            }
            Ok(())
        };
        tokio::select! {
            ended = tokio::io::copy(&mut requests, &mut to_server) => ended.map(drop),
            ended = pass_replies => ended,
        }
    };
    tokio::select! {
        biased;
        () = async { drop(watched.wait_for(|route| route.1 == Flow::Cut).await) } => Ok(()),
        ended = pump => ended,
    }
}
