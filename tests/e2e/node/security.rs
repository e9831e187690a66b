//! Tokens, TLS, and what a node does with requests that break the contract.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use rescind_proto::{client_message::Body as Ask, refusal::Code as Refused, server_message::Body as Told, *};
use rescind_tests::{ADMIN_TOKEN, eventually, free_address, program};
use tonic::{
    Code,
    transport::{Certificate, ClientTlsConfig, Identity},
};

use super::{
    Process, Site, assert_refused, files, run,
    wire::{Access, Client, LONG_LEASE, Stream},
};

async fn code(address: &str, access: &Access) -> Code {
    Stream::open(address, access).await.err().map_or(Code::Ok, |status| status.code())
}

/// Sends one message of any type to a method, and returns how the call ends.
async fn call(address: &str, access: &Access, path: &'static str, message: Vec<u8>) -> Code {
    let (channel, request) = access.grpc(address, tokio_stream::once(message)).await.unwrap();
    let mut grpc = tonic::client::Grpc::new(channel);
    grpc.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<Vec<u8>, ()>::default();
    let answers =
        async { grpc.streaming(request, path.parse().unwrap(), codec).await?.into_inner().message().await };
    answers.await.err().map_or(Code::Ok, |status| status.code())
}

const DELIVER: &str = "/rescind.peer.v1.Peer/Deliver";

#[tokio::test]
async fn beyond_loopback_a_node_refuses_to_start_without_tls_and_every_token() {
    let site = Site::new();
    run(program("rescind").current_dir(site.path("")).args(["init", &site.address, "--out", "."])).await;
    let everything = [
        ["--tls-cert=node1/cert.pem", "--tls-key=node1/key.pem", "--tls-ca=node1/ca.pem"].join(" "),
        "--token-file=node1/service-token".into(),
        "--admin-token-file=node1/admin-token".into(),
        "--peer-token-file=node1/peer-token".into(),
    ];
    let serve = |flags: String| {
        let mut command = program("rescind");
        command.current_dir(site.path("")).arg("serve").args(flags.split_whitespace());
        command
    };
    let exposed = |address: &str| address.replace("127.0.0.1", "0.0.0.0");
    let grpc_exposed = format!("--listen={} --http={}", exposed(&site.address), site.http);
    let http_exposed = format!("--listen={} --http={}", site.address, exposed(&site.http));
    for ports in [&grpc_exposed, &http_exposed] {
        for (index, lack) in
            ["--tls-cert", "a service token", "an admin token", "a peer token"].iter().enumerate()
        {
            let mut flags = everything.to_vec();
            flags[index] = ports.clone();
            assert_refused(&mut serve(flags.join(" ")), &["beyond loopback", lack, "rescind init"]).await;
        }
    }
    let weak = format!("{} {grpc_exposed} --token=short", everything.join(" "));
    assert_refused(&mut serve(weak), &["at least 16 characters"]).await;
    assert!(!site.path("rescind-data").exists());
}

#[tokio::test]
async fn each_token_opens_only_its_own_door() {
    let site = Site::new();
    assert_refused(&mut site.serve(&["--token", ADMIN_TOKEN]), &["must differ"]).await;
    let node = Process::start(&mut site.serve(&[
        "--token=service-secret",
        "--peer-token=peer-secret",
        "--log=trace,h2=off",
    ]))
    .await;
    let context = Client::connect(&site.address, Access::token("service-secret")).await.transact([1]).await;
    assert_eq!(code(&site.address, &Access::default()).await, Code::Unauthenticated);
    for token in ["peer-secret", ADMIN_TOKEN, "service-secre", "service-secret2"] {
        assert_eq!(code(&site.address, &Access::token(token)).await, Code::Unauthenticated, "{token}");
    }
    for (token, expected) in [
        ("service-secret", Code::Unauthenticated),
        (ADMIN_TOKEN, Code::Unauthenticated),
        ("peer-secret", Code::InvalidArgument),
    ] {
        assert_eq!(
            call(&site.address, &Access::token(token), DELIVER, Vec::new()).await,
            expected,
            "{token}"
        );
    }
    for token in ["service-secret", "peer-secret"] {
        let mut status = program("rescind");
        assert_refused(
            status.args(["cluster", "status", "--http", &site.http, "--admin-token", token]),
            &["token"],
        )
        .await;
    }
    let log = node.log();
    assert!(["service-secret", "peer-secret", ADMIN_TOKEN].iter().all(|secret| !log.contains(secret)));
    for file in files(&site.path("data")) {
        assert!(!fs::read(file).unwrap().windows(context.tag.len()).any(|bytes| bytes == context.tag));
    }
}

#[tokio::test]
async fn with_no_peer_token_a_service_still_cannot_pose_as_a_peer() {
    let site = Site::new();
    let _node = Process::start(&mut site.serve(&["--token=service-secret"])).await;
    for access in [Access::default(), Access::token("service-secret")] {
        assert_eq!(call(&site.address, &access, DELIVER, Vec::new()).await, Code::Unauthenticated);
    }
}

#[tokio::test]
async fn a_token_is_rotated_with_no_restart_and_its_streams_end() {
    let site = Site::new();
    let file = site.path("tokens");
    fs::write(&file, "\u{feff}# services\r\nold\r\n").unwrap();
    let node = Process::start(&mut site.serve(&["--token-file=tokens"])).await;
    let mut old = Client::connect(&site.address, Access::token("old")).await;

    fs::write(&file, "new\nold\n").unwrap();
    let mut new = Client::connect(&site.address, Access::token("new")).await;
    old.transact([1]).await;
    let open = new.open([2]).await;

    fs::write(&file, "").unwrap();
    eventually("the empty file is noticed", async || node.log().contains("keeping the tokens")).await;
    assert_eq!(code(&site.address, &Access::default()).await, Code::Unauthenticated);

    fs::write(&file, "new").unwrap();
    assert!(old.stream.unwrap().next().await.unwrap_err().message().contains("withdrawn"));
    assert_eq!(code(&site.address, &Access::token("old")).await, Code::Unauthenticated);
    new.commit(&open).await;
}

#[tokio::test]
async fn init_makes_a_cluster_that_runs_over_mutual_tls() {
    let (site, stranger) = (Site::new(), Site::new());
    let addresses = [free_address(), free_address(), free_address()];
    let https = [free_address(), free_address(), free_address()];
    let rescind = |site: &Site, arguments: &[&str]| -> Command {
        let mut command = program("rescind");
        command.current_dir(site.path("")).args(arguments).envs([LONG_LEASE]);
        command
    };
    for site in [&site, &stranger] {
        run(&mut rescind(site, &["init", &addresses.join(","), "--out", "."])).await;
    }
    // A certificate is renewed by deleting it, and nothing else changes.
    let read = |site: &Site, name: &str| fs::read_to_string(site.path(name)).unwrap();
    let kept = || ["node2/peer-token", "service/ca.pem", "node1/cert.pem"].map(|name| read(&site, name));
    let before = kept();
    fs::remove_file(site.path("node2/cert.pem")).unwrap();
    run(&mut rescind(&site, &["init", &addresses.join(","), "--out", "."])).await;
    assert_eq!(kept(), before);
    assert!(
        files(&site.path("")).iter().all(|file| file.metadata().unwrap().permissions().mode() & 0o077 == 0)
    );

    let mut nodes = Vec::new();
    for (http, id) in https.iter().zip(1..) {
        let config = format!("node{id}/rescind.toml");
        nodes.push(
            Process::start(&mut rescind(
                &site,
                &["serve", "--config", &config, "--http", http, "--mutual-tls"],
            ))
            .await,
        );
    }
    let trusting =
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(&site, "service/ca.pem")));
    let identity = |site| Identity::from_pem(read(site, "service/cert.pem"), read(site, "service/key.pem"));
    let access = |tls| Access { tls, ..Access::token(&read(&site, "service/service-token")) };
    Client::connect(&addresses.join(","), access(Some(trusting.clone().identity(identity(&site)))))
        .await
        .transact([1])
        .await;
    for tls in [None, Some(trusting.clone()), Some(trusting.identity(identity(&stranger)))] {
        assert_ne!(code(&addresses[0], &access(tls)).await, Code::Ok);
    }

    // A client that never begins its handshake holds up nobody. Two of these requests are forwarded.
    let _silent = std::net::TcpStream::connect(&https[0]).unwrap();
    let list = |http: &str, flags: &[&str]| {
        rescind(
            &site,
            &[&["tx", "list", "--admin-token-file=admin/admin-token", "--http", http], flags].concat(),
        )
    };
    for http in &https {
        let flags = ["--tls-ca=admin/ca.pem", "--client-cert=admin/cert.pem", "--client-key=admin/key.pem"];
        eventually("an admin is answered", async || {
            Process::spawn(&mut list(http, &flags)).end().await.1.contains("wire")
        })
        .await;
    }
    assert_refused(&mut list(&https[0], &["--tls-ca=admin/ca.pem"]), &[]).await;
    assert_refused(&mut list(&https[0], &[]), &[]).await;

    let mismatched = ["serve", "--config=node1/rescind.toml", "--tls-key=node2/key.pem"];
    assert_refused(&mut rescind(&site, &mismatched), &["is not the key of"]).await;
}

#[tokio::test]
async fn bad_messages_are_refused_and_hurt_nobody_else() {
    let site = Site::new();
    let _node = Process::start(&mut site.serve(&[])).await;
    let (address, access) = (&site.address, Access::default());
    let mut bystander = Client::connect(address, access.clone()).await;
    let open = bystander.open([1]).await;

    let session = "/rescind.v1.Coordinator/Session";
    assert_eq!(call(address, &access, session, vec![1; 10]).await, Code::InvalidArgument);
    assert_eq!(call(address, &access, session, vec![1; MAX_MESSAGE_BYTES + 1]).await, Code::OutOfRange);
    assert_ne!(call(address, &Access::token(ADMIN_TOKEN), DELIVER, vec![0xff; 10]).await, Code::Ok);

    let refused = |told| match told {
        Told::Refusal(refusal) => refusal.code(),
        other => panic!("{other:?}"),
    };
    let newer = Hello { wire_version: WIRE_VERSION + 1, ..Hello::default() };
    for (first, expected) in
        [(Ask::Heartbeat(Heartbeat {}), Refused::Invalid), (Ask::Hello(newer), Refused::NewerVersion)]
    {
        let mut stream = Stream::open(address, &access).await.unwrap();
        assert_eq!(refused(stream.ask(first).await.unwrap()), expected);
        assert!(stream.next().await.is_err());
    }

    let mut client = Client::connect(address, access.clone()).await;
    let good = Register { context: Some(client.begin()), database: "main".into(), ..Register::default() };
    let with_set = |set| Ask::Register(Register { locks: vec![set], ..good.clone() });
    for (request, expected) in [
        (Ask::Register(Register { context: None, ..good.clone() }), Refused::Invalid),
        (Ask::Register(Register { context: Some(Context::default()), ..good.clone() }), Refused::Invalid),
        (Ask::Register(Register { database: String::new(), ..good.clone() }), Refused::Invalid),
        (Ask::Register(Register { database: "x".repeat(5000), ..good.clone() }), Refused::Invalid),
        (
            with_set(LockSet { keys: vec![0; MAX_LOCKS_PER_REQUEST + 1], ..LockSet::default() }),
            Refused::Invalid,
        ),
        (with_set(LockSet { mode: 99, ..LockSet::default() }), Refused::NewerVersion),
        (Ask::Reserve(Reserve { database: "main".into(), ..Reserve::default() }), Refused::Invalid),
        (Ask::Commit(Commit { context: Some(open.clone()) }), Refused::Invalid),
        (Ask::AskOutcome(AskOutcome::default()), Refused::Invalid),
        (Ask::Hello(Hello::default()), Refused::Invalid),
    ] {
        assert_eq!(refused(client.ask(request).await), expected);
    }

    // A lease's id, which every transaction id shows, is not enough to take it over.
    let guess = Lease { id: open.xid.unwrap().lease, secret: vec![0; 32] };
    let hello = Hello { wire_version: WIRE_VERSION, service: String::new(), lease: Some(guess.clone()) };
    let told = Stream::open(address, &access).await.unwrap().ask(Ask::Hello(hello)).await.unwrap();
    assert!(matches!(told, Told::Welcome(Welcome { lease: Some(lease), .. }) if lease.id != guess.id));
    bystander.commit(&open).await;
}
