//! `plan -f` accepts and refuses the same files as `kubectl apply` with the real API server.

use std::process::Command;

use cloud_mocks::cloud::MockCloud;
use cloud_mocks::cluster::User;
use cloud_mocks::world::World;
use cloud_mocks::{programs, rbac};
use serde_json::{Value, json};

use super::{items, text};

/// Specs in YAML. `LB` and `P80` are short for the type LoadBalancer and for one port.
const VALID: &[&str] = &[
    "LB, P80",
    "LB, ports: [{port: 80.0}]",
    "LB, ports: [{port: 53, protocol: UDP, targetPort: dns, nodePort: 30053}]",
    "LB, ports: [{name: a, port: 53, protocol: UDP}, {name: b, port: 53, appProtocol: a.io/b}]",
    "LB, ports: [{port: 65535, targetPort: 0, nodePort: 0, protocol: '', name: null}]",
    "LB, P80, loadBalancerSourceRanges: [' 10.0.0.0/8 ', '10.1.2.3/16', 'fd00::/8']",
    "LB, P80, externalTrafficPolicy: Local, healthCheckNodePort: 30054",
    "LB, P80, sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 9}}",
    "LB, P80, ipFamilies: [IPv6, IPv4], ipFamilyPolicy: PreferDualStack",
    "LB, P80, loadBalancerClass: example.com/lb, allocateLoadBalancerNodePorts: false",
    "LB, P80, selector: {a.io/b: '', c: null}, trafficDistribution: PreferClose",
    "P80, externalIPs: [203.0.113.1], externalTrafficPolicy: Local",
    "type: NodePort, P80, externalTrafficPolicy: Local",
    "type: ExternalName, externalName: example.com.",
    "clusterIP: None",
];
const INVALID: &[&str] = &[
    "type: loadbalancer, P80",
    "LB",
    "LB, ports: [{port: 80, protocol: udp}]",
    "LB, ports: [{port: 70000}]",
    "LB, ports: [{port: -1}]",
    "LB, ports: [{port: 80.5}]",
    "LB, ports: [{port: '80'}]",
    "LB, ports: [{targetPort: 80}]",
    "LB, ports: [{port: 80, targetPort: 70000}]",
    "LB, ports: [{port: 80, targetPort: '8080'}]",
    "LB, ports: [{port: 80, targetPort: much-too-long-a-name}]",
    "LB, ports: [{port: 80, targetport: 8080}]",
    "LB, ports: [{port: 80, nodePort: 70000}]",
    "LB, ports: [{port: 80, nodePort: 30999}]",
    "LB, ports: [{port: 80, name: HTTP}]",
    "LB, ports: [{port: 80, appProtocol: 'a b'}]",
    "LB, ports: [{port: 80}, {port: 81}]",
    "LB, ports: [{name: a, port: 80}, {name: a, port: 81}]",
    "LB, ports: [{name: a, port: 80}, {name: b, port: 80}]",
    "LB, ports: [{name: a, port: 80, nodePort: 30055}, {name: b, port: 81, nodePort: 30055}]",
    "LB, ports: {port: 80}",
    "LB, P80, loadbalancerSourceRanges: [10.0.0.0/8]",
    "LB, P80, loadBalancerSourceRanges: 10.0.0.0/8",
    "LB, P80, loadBalancerSourceRanges: [10.0.0.1]",
    "LB, P80, externalTrafficPolicy: local",
    "LB, P80, internalTrafficPolicy: local",
    "LB, P80, healthCheckNodePort: 30056",
    "LB, P80, sessionAffinity: ClientIp",
    "LB, P80, sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 86401}}",
    "LB, P80, ipFamilies: [ipv4]",
    "LB, P80, ipFamilies: [IPv4, IPv4], ipFamilyPolicy: PreferDualStack",
    "LB, P80, ipFamilies: [IPv4, IPv6]",
    "LB, P80, ipFamilies: [IPv4, IPv6], ipFamilyPolicy: SingleStack",
    "LB, P80, ipFamilyPolicy: DualStack",
    "LB, P80, trafficDistribution: Near",
    "LB, P80, clusterIP: None",
    "LB, P80, clusterIP: nowhere",
    "LB, P80, externalIPs: [127.0.0.1]",
    "LB, P80, loadBalancerClass: 'a b'",
    "LB, P80, allocateLoadBalancerNodePorts: 'false'",
    "LB, P80, selector: {app: 'a b'}",
    "LB, P80, selector: {matchLabels: {app: web}}",
    "P80, loadBalancerSourceRanges: [10.0.0.0/8]",
    "P80, loadBalancerClass: example.com/lb",
    "P80, allocateLoadBalancerNodePorts: true",
    "P80, externalTrafficPolicy: Local",
    "ports: [{port: 80, nodePort: 30057}]",
    "type: ExternalName",
];
/// Each is added to the metadata of a valid Service.
const METADATA: &[(&str, bool)] = &[
    ("annotations: {Example.com/Key: 'true', empty: null}, creationTimestamp: null", true),
    ("labels: {a: 'no', a: 'yes'}", true),
    ("annotations: {a: true}", false),
    ("annotations: {a: 60}", false),
    ("annotations: {a: off}", false),
    ("annotations: {a/b/c: d}", false),
    ("annotations: {service.beta.kubernetes.io/load-balancer-source-ranges: any}", false),
    ("annotation: {a: b}", false),
    ("labels: {a: b/c}", false),
];
/// Each is applied over a `Local` LoadBalancer Service that exists.
const UPDATES: &[(&str, bool)] = &[
    ("LB, P80, externalTrafficPolicy: Local", true),
    ("LB, P80, ipFamilies: [IPv4, IPv6], ipFamilyPolicy: RequireDualStack", true),
    ("type: ClusterIP, P80", true),
    ("LB, P80, loadBalancerClass: example.com/lb", false),
    ("LB, P80, clusterIP: 10.96.0.77", false),
    ("LB, P80, ipFamilies: [IPv6]", false),
    ("LB, P80, externalTrafficPolicy: Local, healthCheckNodePort: 30058", false),
];

fn manifest(name: &str, metadata: &str, spec: &str) -> String {
    let spec = spec.replace("LB", "type: LoadBalancer").replace("P80", "ports: [{port: 80}]");
    format!(
        "apiVersion: v1\nkind: Service\nmetadata: {{name: {name}, {metadata}}}\nspec: {{{spec}}}\n"
    )
}

/// The plan of a user who may only read.
async fn plan(world: &World<impl MockCloud>, path: &std::path::Path) -> (i32, Value) {
    let visitor = format!("--kubeconfig={}", world.cluster.kubeconfig(User::Visitor).display());
    super::run(world, "plan", &[&visitor, "-f", path.to_str().unwrap()]).await
}

async fn allow_reads(world: &World<impl MockCloud>) {
    let reads = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]});
    rbac::grant(&world.cluster, "reader", &json!({"kind": "User", "name": "visitor"}), &[reads])
        .await;
    world.register_initialised(&world.cloud.launch()).await;
}

#[tokio::test]
async fn a_service_is_refused_exactly_if_the_api_server_refuses_it() {
    let world = crate::on_aws().await;
    allow_reads(&world).await;
    let taken = json!({"spec": {"type": "NodePort", "ports": [{"port": 80, "nodePort": 30999}]}});
    world.create("taken", taken).await;
    let mut cases = Vec::new();
    let specs = VALID.iter().map(|it| (*it, true)).chain(INVALID.iter().map(|it| (*it, false)));
    for (n, (spec, is_valid)) in specs.enumerate() {
        cases.push((format!("spec-{n}"), "", spec, is_valid));
    }
    for (n, (metadata, is_valid)) in METADATA.iter().enumerate() {
        cases.push((format!("metadata-{n}"), metadata, "LB, P80", *is_valid));
    }
    for (n, (spec, is_valid)) in (0..).zip(UPDATES) {
        let ports = json!([{"port": 80, "nodePort": 31000 + n}]);
        let old = json!({"ports": ports, "externalTrafficPolicy": "Local", "healthCheckNodePort": 31100 + n});
        let name = world.create(&format!("update-{n}"), json!({"spec": old})).await.name;
        cases.push((name, "", spec, *is_valid));
    }
    for name in ["Upper", "1st", "a.b", "a_b", &"x".repeat(64)] {
        cases.push((name.into(), "", "LB, P80", false));
    }
    let mut files: Vec<_> = cases
        .into_iter()
        .map(|(name, metadata, spec, is_valid)| (manifest(&name, metadata, spec), name, is_valid))
        .collect();
    for (name, right, wrong) in [
        ("kind", "kind: Service", "kind: service"),
        ("version", "apiVersion: v1", "apiVersion: v2"),
        ("period", "apiVersion: v1", "apiVersion: v1."),
        ("group", "apiVersion: v1", "apiVersion: apps/v1"),
        ("top", "spec:", "annotations: {}\nspec:"),
    ] {
        files.push((manifest(name, "", "LB, P80").replace(right, wrong), name.into(), false));
    }
    let folder = world.cluster.folder().join("cases");
    std::fs::create_dir(&folder).unwrap();
    for (file, name, _) in &files {
        world.cluster.write(&format!("cases/{name}.yaml"), file);
    }

    let (status, plan) = plan(&world, &folder).await;
    let applied = Command::new(programs::cluster().join("kubectl"))
        .env_clear()
        .env("HOME", world.cluster.folder())
        .env("KUBECONFIG", world.cluster.kubeconfig(User::Admin))
        .args(["apply", "--output=name", "--filename"])
        .arg(&folder)
        .output()
        .unwrap();

    let accepted = String::from_utf8(applied.stdout).unwrap();
    let mut disagreements = Vec::new();
    for (file, name, is_valid) in &files {
        let by_server = accepted.lines().any(|line| line == format!("service/{name}"));
        // The provider's own errors do not start with the file name.
        let mut errors = items(&plan["subjects"]).iter().flat_map(|it| items(&it["errors"]));
        let refusal = errors.find(|error| text(error).contains(&format!("cases/{name}.yaml: ")));
        if (by_server, refusal.is_none()) != (*is_valid, *is_valid) {
            disagreements
                .push(format!("{file}the server accepts it: {by_server}; we say {refusal:?}"));
        }
    }
    assert_eq!(disagreements, [""; 0], "{}", String::from_utf8_lossy(&applied.stderr));
    assert_eq!(status, 1);
    for words in [
        "spec.loadbalancerSourceRanges: unknown field",
        r#"spec.ports[0].protocol: \"udp\" is not supported; use TCP, UDP, SCTP"#,
        "spec.ports[0].port: invalid type",
    ] {
        assert!(plan.to_string().contains(words), "{words}: {plan:#}");
    }
}

#[tokio::test]
async fn a_file_of_1100_objects_is_planned_in_each_form() {
    let world = crate::on_azure().await;
    allow_reads(&world).await;
    let object = |n: usize| {
        let kind = if n.is_multiple_of(50) { "LoadBalancer" } else { "ClusterIP" };
        let labels: Value = (0..150).map(|key| (format!("key-{key}"), "value")).collect();
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": format!("web-{n}"), "labels": labels},
            "spec": {"type": kind, "ports": [{"port": 80}]},
        })
    };
    let objects: Vec<_> = (0..1100).map(object).collect();
    let texts: Vec<_> = objects.iter().map(Value::to_string).collect();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    let utf16 = format!("\u{feff}{list}").encode_utf16().flat_map(u16::to_le_bytes).collect();

    for file in [texts.join("\n---\n").into_bytes(), texts.join("\n").into_bytes(), utf16] {
        let path = world.cluster.folder().join("many");
        std::fs::write(&path, file).unwrap();

        let (status, plan) = plan(&world, &path).await;

        assert_eq!((status, items(&plan["subjects"]).len()), (2, 22), "{plan:#}");
    }
}
