//! moto, and the hand-over from and to the Go provider for AWS.

use std::process::Command;

use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::{CLUSTER, MockCloud};
use cloud_mocks::cluster::User;
use cloud_mocks::process::{Process, until};
use cloud_mocks::programs;
use cloud_mocks::world::{Exposed, World};
use serde_json::{Map, Value, json};

mod moto;

const NLB: (&str, &str) = ("type", "nlb");
const CERTIFICATE: (&str, &str) = ("ssl-cert", "arn:aws:acm:us-east-1:123456789012:certificate/1");
const TLS_POLICY: (&str, &str) = ("ssl-negotiation-policy", "ELBSecurityPolicy-TLS-1-2-2017-01");
const CROSS_ZONE: (&str, &str) = ("cross-zone-load-balancing-enabled", "true");

fn annotated(pairs: &[(&str, &str)], spec: Value) -> Value {
    let entry = |&(suffix, value): &(&str, &str)| {
        (format!("service.beta.kubernetes.io/aws-load-balancer-{suffix}"), value.into())
    };
    json!({"metadata": {"annotations": Map::from_iter(pairs.iter().map(entry))}, "spec": spec})
}

fn varied(prefix: &str) -> Vec<(String, Value)> {
    let two = json!({"ports": [{"name": "http", "port": 80}, {"name": "https", "port": 443}]});
    let local = json!({"externalTrafficPolicy": "Local"});
    let narrow = json!({"loadBalancerSourceRanges": ["203.0.113.0/24", "192.0.2.0/25"]});
    let tags = ("additional-resource-tags", "team=web,empty=");
    let logs = [
        ("access-log-enabled", "true"),
        ("access-log-s3-bucket-name", "logs"),
        ("access-log-s3-bucket-prefix", "prod"),
    ];
    let probe = [
        ("healthcheck-protocol", "HTTP"),
        ("healthcheck-path", "/ready"),
        ("healthcheck-interval", "10"),
    ];
    let tuned = [
        ("proxy-protocol", "*"),
        ("connection-idle-timeout", "120"),
        ("connection-draining-enabled", "true"),
        ("connection-draining-timeout", "30"),
        ("access-log-emit-interval", "5"),
        CROSS_ZONE,
        tags,
    ];
    let tls = [CERTIFICATE, TLS_POLICY, ("ssl-ports", "https"), ("backend-protocol", "http")];
    let all = [
        ("plain", annotated(&[], two.clone())),
        ("local", annotated(&[], local.clone())),
        ("inner", annotated(&[("internal", "true")], narrow.clone())),
        ("tls", annotated(&tls, two.clone())),
        ("tuned", annotated(&[&tuned[..], &logs, &probe].concat(), json!({}))),
        ("nlb", annotated(&[NLB], two.clone())),
        ("nlb-local", annotated(&[NLB, CROSS_ZONE, ("connection-idle-timeout", "60")], local)),
        ("nlb-inner", annotated(&[NLB, ("internal", "true")], narrow)),
        ("nlb-tls", annotated(&[&[NLB, tags][..], &tls].concat(), two)),
        ("nlb-udp", annotated(&[NLB], json!({"ports": [{"port": 53, "protocol": "UDP"}]}))),
        ("nlb-tuned", annotated(&[&[NLB][..], &logs, &probe].concat(), json!({}))),
    ];
    all.map(|(name, overlay)| (format!("{prefix}-{name}"), overlay)).into()
}

/// A config that points every API that Go can call at the fake, and needs no instance metadata.
fn config(cloud: &MockAws) -> String {
    cloud.config_overriding(&["ec2", "elasticloadbalancing", "autoscaling", "kms", "sts"])
}

fn start_go(world: &World<MockAws>) -> Process {
    let config = world.cluster.write("go.conf", &config(&world.cloud));
    Process::spawn(
        Command::new(programs::go_controller())
            .env_clear()
            .envs(world.cloud.env())
            .args(["--cloud-provider=aws", "--controllers=service,route", "--leader-elect=false"])
            .args(["--secure-port=0", "--v=2"])
            .args(ROUTES)
            .arg(format!("--cluster-name={CLUSTER}"))
            .arg(format!("--cloud-config={}", config.display()))
            .arg(format!("--kubeconfig={}", world.cluster.kubeconfig(User::Admin).display())),
    )
}

const ROUTES: [&str; 3] =
    ["--configure-cloud-routes=true", "--allocate-node-cidrs=true", "--cluster-cidr=10.244.0.0/16"];

async fn expose_all(world: &World<MockAws>, prefix: &str) -> Vec<Exposed> {
    let mut services = Vec::new();
    for (name, overlay) in varied(prefix) {
        services.push(world.create(&name, overlay).await);
    }
    for service in &services {
        world.address(service).await;
    }
    services
}

async fn delete_all(world: &World<MockAws>, services: &[Exposed]) {
    futures::future::join_all(services.iter().map(|service| world.delete(service))).await;
}

async fn add_node(world: &World<MockAws>, pods: &str) {
    let machine = world.cloud.launch();
    let spec = json!({"taints": [], "providerID": machine.provider_id, "podCIDR": pods});
    world.register_as(&machine, json!({"spec": spec})).await;
    until("its Pods have a route", async || world.cloud.routes().contains_key(pods)).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a peer: make interop"]
async fn we_take_over_from_go_without_a_write_and_go_takes_it_back() {
    let world = World::new(crate::BINARY, MockAws::start().await).await;
    let mut ours = world.command_with_config(&config(&world.cloud));
    ours.args(ROUTES);
    let go = start_go(&world);
    add_node(&world, "10.244.0.0/24").await;
    add_node(&world, "10.244.1.0/24").await;
    let mut services = expose_all(&world, "go").await;
    world.quiet().await;
    drop(go);

    let mut controller = world.start_without_writes(&mut ours).await;

    add_node(&world, "10.244.2.0/24").await;
    let ports = json!([{"name": "http", "port": 80}, {"name": "alt", "port": 8080}]);
    let change = json!({"spec": {"ports": ports, "loadBalancerSourceRanges": ["198.51.100.0/24"]}});
    for service in [&services[0], &services[5]] {
        world.edit(service, change.clone()).await;
        let changed = world.balancer(service, "it has changed", |balancer| {
            let mut listeners = balancer.listeners.values();
            balancer.listeners.keys().eq(&[80, 8080])
                && listeners
                    .all(|l| l.reachable.len() == 3 && l.sources.iter().eq(["198.51.100.0/24"]))
        });
        changed.await;
    }
    controller.logged("delete target group").await;
    let kept = [services.remove(5), services.remove(0)];
    delete_all(&world, &services).await;
    let mut services = Vec::from(kept);
    services.extend(expose_all(&world, "our").await);
    world.quiet().await;
    controller.terminate().await;

    let handed_back = world.cloud.snapshot();
    let go = start_go(&world);
    let ensured = || go.log().matches("reason=\"EnsuredLoadBalancer\"").count();
    until("Go has been through every Service", async || ensured() >= services.len()).await;
    let now = world.cloud.snapshot();
    assert_eq!(Vec::from_iter(handed_back.difference(&now)), [""; 0]);
    // This Go release adds health check rules even where all sources are already allowed.
    let added = now.difference(&handed_back).filter(|line| !line.contains("rule/nlb/health="));
    assert_eq!(Vec::from_iter(added), [""; 0]);
    delete_all(&world, &[services.remove(7), services.remove(2)]).await;
    drop(go);

    let _controller = world.start_without_writes(&mut ours).await;
    delete_all(&world, &services).await;
    assert_eq!(world.cloud.leftovers(), [""; 0]);
}
