//! What is particular to AWS.

mod external;

use cloud_mocks::aws::{Metadata, MockAws};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::process::Process;
use cloud_mocks::tls::TlsFront;
use cloud_mocks::world::World;
use serde_json::json;

const TYPE: &str = "service.beta.kubernetes.io/aws-load-balancer-type";

async fn world() -> World<MockAws> {
    World::new(crate::BINARY, MockAws::start().await).await
}

#[tokio::test(flavor = "multi_thread")]
async fn both_kinds_are_made_changed_and_deleted_under_the_published_policy_in_a_shared_vpc() {
    let world = world().await;
    world.cloud.enforce_published_policy();
    let mut controller = world.start(&[]);
    let machine = world.cloud.launch();
    let tags = [("KubernetesCluster", "staging"), ("kubernetes.io/cluster/prod", "shared")];
    world.cloud.set_tags(machine.provider_id.rsplit('/').next().unwrap(), &tags);
    world.cloud.set_tags("sg-nodes", &tags);
    world.cloud.add_group("sg-admin", &[]);
    world.cloud.set_groups(&machine, &["sg-admin", "sg-nodes"]);
    world.register(&machine).await;
    let node = world.initialised(&machine).await;
    assert_eq!(node["metadata"]["labels"]["topology.k8s.aws/zone-id"], "use1-az1");

    let classic = world.expose("classic", json!({})).await;
    let network =
        world.expose("network", json!({"metadata": {"annotations": {TYPE: "nlb"}}})).await;
    let uses = |n| world.cloud.describe().matches(&format!("subnet-000{n}")).count();
    assert_eq!([0, 1, 2, 3, 4].map(uses), [0, 2, 2, 2, 0]);

    world.add_node().await;
    let spec = json!({
        "ports": [{"name": "alt", "port": 8080}],
        "externalTrafficPolicy": "Local",
        "loadBalancerSourceRanges": ["203.0.113.0/24"],
    });
    for service in [&classic, &network] {
        world.edit(service, json!({"spec": spec})).await;
        let changed = world.balancer(service, "it has changed", |balancer| {
            let mut all = balancer.listeners.iter();
            all.all(|(&port, l)| {
                port == 8080 && l.reachable.len() == 2 && l.sources.iter().eq(["203.0.113.0/24"])
            })
        });
        assert_eq!(changed.await.listeners.len(), 1);
    }
    controller.logged("delete target group").await;
    assert_eq!(world.cloud.snapshot().iter().filter(|line| line.ends_with("/healthz")).count(), 2);
    controller.terminate().await;

    let _controller = world.start_without_writes(&mut world.command()).await;
    tokio::join!(world.delete(&classic), world.delete(&network));
    assert_eq!(world.cloud.leftovers(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn overrides_under_old_and_new_names_win_over_the_endpoint_of_the_environment() {
    let (world, other) = (world().await, MockAws::start().await);
    let new = ["EC2", "Elastic Load Balancing", "Elastic Load Balancing v2"];
    for (name, services, endpoint) in [
        ("old", &["ec2", "elasticloadbalancing"][..], other.url()),
        ("new", &new, other.url()),
        ("environment", &[], world.cloud.url()),
    ] {
        let mut command = world.command_with_config(&world.cloud.config_overriding(services));
        let _controller = Process::spawn(command.env("AWS_ENDPOINT_URL", endpoint));
        let service = world.expose(name, json!({})).await;
        assert!(world.cloud.balancer(&service.uid).is_some(), "{name}");
    }
    assert_eq!(other.tap().calls(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_malformed_config_names_the_file_the_line_and_the_key_and_makes_no_call() {
    let world = world().await;
    let config = format!(
        "[Global]\r\n\r\nDisableSecurityGroupIngress = maybe\r\n{}",
        world.cloud.cloud_config()
    );
    let log = Process::spawn(&mut world.command_with_config(&config)).failure().await;
    assert!(log.contains(".conf: line 3: Global.DisableSecurityGroupIngress: \"maybe\""), "{log}");
    assert_eq!(world.cloud.tap().calls(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_authority_of_aws_ca_bundle_is_trusted_and_a_bad_bundle_is_named() {
    let world = world().await;
    let plain = world.cloud.url();
    let front = TlsFront::start(plain.trim_start_matches("http://").parse().unwrap()).await;
    let config = world.cloud.cloud_config().replace(&plain, &front.url);
    let bundle = tempfile::NamedTempFile::new().unwrap();
    let start =
        || Process::spawn(world.command_with_config(&config).env("AWS_CA_BUNDLE", bundle.path()));

    let log = start().failure().await;
    assert!(log.contains("AWS_CA_BUNDLE") && log.contains("no PEM certificate"), "{log}");

    std::fs::write(bundle.path(), &front.authority).unwrap();
    let _controller = start();
    let service = world.expose("web", json!({})).await;
    assert!(world.cloud.balancer(&service.uid).is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn it_starts_with_a_missing_ssl_cert_file_and_credentials_from_imds_version_1() {
    let world = world().await;
    world.cloud.launch();
    world.cloud.set_metadata(Metadata::NoTokens);
    let mut command = world.command();
    command.env("SSL_CERT_FILE", "/nonexistent/ca.crt").env_remove("AWS_ACCESS_KEY_ID");
    command
        .env("AWS_SHARED_CREDENTIALS_FILE", "/nonexistent")
        .env("AWS_CONFIG_FILE", "/nonexistent");
    command.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", world.cloud.url());
    let _controller = Process::spawn(command.env("AWS_EC2_METADATA_DISABLED", "false"));

    world.expose("web", json!({})).await;

    let signers = world.cloud.take_signers();
    assert!(signers.iter().all(|signer| signer.starts_with("instance-key ")), "{signers:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unready_node_whose_name_is_not_that_of_an_instance_gets_a_warning() {
    let world = world().await;
    let _controller = world.start(&[]);

    world.cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "worker-1"}})).await;

    let message = world.event("worker-1", "CheckingNodeFailed").await;
    assert!(message.contains("worker-1"), "{message}");
}
