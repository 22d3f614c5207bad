//! The real binary while things fail around it.

use std::time::Duration;

use cloud_mocks::cloud::MockCloud;
use cloud_mocks::cluster::User;
use cloud_mocks::process::{Process, Signal, until};
use cloud_mocks::tap::Fault;
use cloud_mocks::world::{Exposed, World, node_path};
use serde_json::json;

use crate::election::ELECT;
use crate::services::reaches;

on_both_clouds!(
    sigkill_in_a_burst_leaves_nothing_behind,
    a_frozen_leader_that_wakes_late_writes_nothing_more,
    a_cloud_that_never_answers_holds_up_neither_a_retry_nor_shutdown,
    no_secret_shows_at_the_highest_verbosity,
    what_changed_while_the_watches_were_down_is_found_and_nothing_else_is_touched,
);

async fn burst(world: &World<impl MockCloud>) -> Vec<Exposed> {
    let nlb = json!({"metadata": {"annotations": {"service.beta.kubernetes.io/aws-load-balancer-type": "nlb"}}});
    let mut services = Vec::new();
    for n in 0..6 {
        let overlay = if n % 2 == 0 { nlb.clone() } else { json!({}) };
        services.push(world.create(&format!("web-{n}"), overlay).await);
    }
    services
}

async fn writes_reach(world: &World<impl MockCloud>, count: usize) {
    until("the controller is in the midst of its writes", async || {
        world.cloud.tap().writes().len() >= count
    })
    .await;
}

async fn sigkill_in_a_burst_leaves_nothing_behind(world: World<impl MockCloud>) {
    let machine = world.cloud.launch();
    world.register_initialised(&machine).await;
    world.cloud.tap().set_latency(Duration::from_millis(150));
    let services = burst(&world).await;
    let (doomed, kept) = services.split_at(3);

    // The controller is killed while creating, and again while deleting what was half created.
    let controller = world.start(&[]);
    writes_reach(&world, 4).await;
    drop(controller);
    for service in doomed {
        world.cluster.delete(&service.path()).await;
    }
    world.cloud.tap().forget();
    let controller = world.start(&[]);
    writes_reach(&world, 2).await;
    drop(controller);

    let controller = world.start(&[]);
    for service in kept {
        reaches(&world, service, &[&machine]).await;
        world.address(service).await;
    }
    for service in doomed {
        until("it is gone", async || world.cluster.get(&service.path()).await.is_none()).await;
    }
    drop(controller);
    let _controller = world.start_without_writes(&mut world.command()).await;
    for service in kept {
        world.delete(service).await;
    }
    assert_eq!(world.cloud.leftovers(), [""; 0]);
}

async fn a_frozen_leader_that_wakes_late_writes_nothing_more(world: World<impl MockCloud>) {
    world.register_initialised(&world.cloud.launch()).await;
    let frozen = world.start(&ELECT);
    frozen.logged("leading").await;
    world.cloud.tap().inject(|call| call.write.then_some(Fault::Slow(Duration::from_secs(10))));
    let services = burst(&world).await;
    writes_reach(&world, 1).await;
    // A call in flight may still take effect, so freeze the leader only once all have arrived.
    world.quiet().await;
    frozen.signal(Signal::STOP);
    world.cloud.tap().heal();

    let _successor = world.start(&ELECT);
    for service in &services {
        world.address(service).await;
        world.delete(service).await;
    }
    world.quiet().await;
    world.cloud.tap().forget();
    // The old leader wakes with responses pending, and would go on to create what is now deleted.
    frozen.signal(Signal::CONT);

    assert!(frozen.failure().await.contains("the Lease was lost"));
    assert_eq!((world.cloud.tap().writes(), world.cloud.leftovers()), (vec![], vec![]));
}

async fn a_cloud_that_never_answers_holds_up_neither_a_retry_nor_shutdown(
    world: World<impl MockCloud>,
) {
    let mut controller = world.start(&[]);
    world.add_node().await;
    let mut hung = false;
    world.cloud.tap().inject(move |call| {
        (call.write && !std::mem::replace(&mut hung, true)).then_some(Fault::Hang)
    });

    world.expose("web", json!({})).await;

    world.cloud.tap().forget();
    world.cloud.tap().inject(|_| Some(Fault::Hang));
    world.create("stuck", json!({})).await;
    until("a call hangs", async || !world.cloud.tap().calls().is_empty()).await;
    let stopped = tokio::time::timeout(Duration::from_secs(15), controller.terminate()).await;
    assert!(stopped.unwrap().success());
}

async fn no_secret_shows_at_the_highest_verbosity(world: World<impl MockCloud>) {
    let port = cloud_mocks::process::free_port();
    let kubeconfig = world.cluster.kubeconfig(User::Controller);
    let account = json!({"metadata": {"name": "cloud-controller-manager"}});
    let accounts = "/api/v1/namespaces/kube-system/serviceaccounts";
    world.cluster.create(accounts, &account).await;
    let token = world
        .cluster
        .create(&format!("{accounts}/cloud-controller-manager/token"), &json!({"spec": {}}))
        .await;
    let token = token["status"]["token"].as_str().unwrap();
    let text = std::fs::read_to_string(&kubeconfig)
        .unwrap()
        .replace(r#""token":"controller""#, &format!(r#""token":"{token}""#));
    std::fs::write(kubeconfig, text).unwrap();
    let mut command = world.command();
    command
        .args(["--v=99", &format!("--secure-port={port}")])
        .envs([("RUST_LOG", "trace"), ("AWS_SESSION_TOKEN", "made-up-session")]);
    let controller = Process::spawn(&mut command);
    world.add_node().await;
    let web = world.expose("web", json!({})).await;
    world.cloud.tap().inject(|_| Some(Fault::Refuse(cloud_mocks::tap::Refusal::Denied)));
    world.edit(&web, json!({"spec": {"ports": [{"port": 443}]}})).await;
    world.event("web", "SyncLoadBalancerFailed").await;

    let (certificate, key) = world.cluster.issue("root", "system:masters");
    let identity = reqwest::Identity::from_pem((certificate + &key).as_bytes()).unwrap();
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_danger_accept_invalid_certs(true)
        .identity(identity);
    let metrics = client
        .build()
        .unwrap()
        .get(format!("https://127.0.0.1:{port}/metrics"))
        .send()
        .await
        .unwrap();
    let service = world.cluster.get(&web.path()).await;
    let (log, metrics) = (controller.log(), metrics.text().await.unwrap());
    assert!(log.contains("DEBUG") && metrics.contains("api_request_errors"), "{metrics}");
    let shown =
        format!("{log} {metrics} {:?} {service:?}", world.events("web").await).to_lowercase();
    for secret in [token, "made-up", "access-token", "bearer ", "signature="] {
        assert!(!shown.contains(&secret.to_lowercase()), "{secret} shows");
    }
}

async fn what_changed_while_the_watches_were_down_is_found_and_nothing_else_is_touched(
    mut world: World<impl MockCloud>,
) {
    let controller = world.start(&[]);
    let (stays, leaves) = (world.add_node().await, world.add_node().await);
    let (web, deleted) =
        (world.expose("web", json!({})).await, world.expose("deleted", json!({})).await);
    reaches(&world, &web, &[&stays, &leaves]).await;
    world.quiet().await;
    world.cloud.tap().forget();

    world.cluster.stop_api_server();
    controller.logged("watching nodes").await;
    world.quiet().await;
    assert_eq!(world.cloud.tap().calls(), []);

    // A restarted API server knows no resourceVersion from before its start, so old watches expire.
    controller.signal(Signal::STOP);
    world.cluster.start_api_server().await;
    world.cluster.delete(&node_path(&leaves)).await;
    world.cluster.delete(&deleted.path()).await;
    world.cluster.stop_api_server();
    world.cluster.start_api_server().await;
    controller.signal(Signal::CONT);

    reaches(&world, &web, &[&stays]).await;
    until("the Service is gone", async || world.cluster.get(&deleted.path()).await.is_none()).await;
    assert!(controller.log().contains("too old resource version"), "{}", controller.log());
    assert_eq!(world.cloud.balancer(&deleted.uid), None);
}

#[tokio::test]
async fn an_expired_azure_token_is_replaced_with_a_federated_token_that_has_rotated() {
    let world = crate::on_azure().await;
    let rotate = |token: &str| {
        let mut state = world.cloud.state();
        state.federated_token = token.into();
        state.tokens.clear();
        world.cloud.file("token", token)
    };
    let _controller =
        Process::spawn(world.command().env("AZURE_FEDERATED_TOKEN_FILE", rotate("first")));
    world.add_node().await;

    rotate("second");

    world.expose("web", json!({})).await;
    assert!(world.cloud.state().sign_ins.len() >= 2);
}

#[tokio::test]
async fn expired_aws_credentials_are_fetched_again() {
    let world = crate::on_aws().await;
    let keys = |id: &str, expiry: &str| {
        let keys = json!({"Version": 1, "AccessKeyId": id, "SecretAccessKey": "made-up", "SessionToken": "t", "Expiration": expiry});
        world.cluster.write("keys.json", &keys.to_string())
    };
    let soon = (jiff::Timestamp::now() + Duration::from_secs(5))
        .strftime("%Y-%m-%dT%H:%M:%SZ")
        .to_string();
    let path = keys("first", &soon);
    let profile = format!("[default]\ncredential_process = /bin/cat {}\n", path.display());
    let mut command = world.command();
    command
        .env_remove("AWS_ACCESS_KEY_ID")
        .env_remove("AWS_SECRET_ACCESS_KEY")
        .env("PATH", "/bin:/usr/bin");
    let _controller =
        Process::spawn(command.env("AWS_CONFIG_FILE", world.cluster.write("profile", &profile)));
    world.add_node().await;
    tokio::time::sleep(Duration::from_secs(6)).await;

    // This fails, and then recovers, only if the credentials are read again from their source.
    std::fs::remove_file(&path).unwrap();
    let web = world.create("web", json!({})).await;
    crate::services::condition(&world, &web, "PermissionDenied").await;
    keys("second", "2999-01-01T00:00:00Z");

    world.address(&web).await;
}
