//! The Helm chart: Helm accepts it, the API server accepts it, and its Pod could start a cluster.

use std::process::Command;

use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::cluster::{TestCluster, User};
use cloud_mocks::process::{Process, free_port, run, until};
use cloud_mocks::programs;
use cloud_mocks::world::{UNINITIALIZED, World};
use serde_json::{Value, json};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/chart");
const APPS: &str = "/apis/apps/v1/namespaces/kube-system";

fn helm(cluster: &TestCluster, verb: &[&str], values: &Value) {
    let mut helm = Command::new(programs::helm());
    helm.env_clear()
        .env("HOME", cluster.folder())
        .env("KUBECONFIG", cluster.kubeconfig(User::Admin));
    let values = cluster.write("values.json", &values.to_string());
    run(helm.args(verb).args([CHART, "--namespace=kube-system", "--values"]).arg(values));
}

fn texts(list: &Value) -> Vec<String> {
    serde_json::from_value(list.clone()).unwrap()
}

#[tokio::test]
#[ignore = "needs a peer: make interop"]
async fn every_variant_passes_lint_and_the_api_server_and_names_only_flags_that_exist() {
    let cluster = TestCluster::start().await;
    let csi = |file| json!({"disk": {"enabled": true, "snapshots": true}, "file": {"enabled": file, "snapshots": true, "inlineVolumes": true}, "configOnNodes": file});
    for (values, workloads) in [
        (json!({}), 1),
        (json!({"csi": csi(false), "cloudConfig": {"hostPath": "/etc/kubernetes/cloud.conf"}}), 3),
        (
            json!({
                "provider": "azure", "csi": csi(true), "cloudConfig": {"secretName": "azure"},
                "apiServer": {"host": "127.0.0.1"}, "clusterCIDR": "10.244.0.0/16,fd00::/48",
                "env": [{"name": "A", "value": "b"}], "extraArgs": ["--drift=repair"],
            }),
            5,
        ),
        (json!({"externalLoadBalancers": {"enabled": true, "injectReadinessGates": true}}), 1),
        (json!({"manager": {"enabled": false}, "csi": csi(false)}), 2),
    ] {
        helm(&cluster, &["lint", "--strict"], &values);
        helm(&cluster, &["upgrade", "--install", "cloud-controller"], &values);

        let mut installed = cluster.list(&format!("{APPS}/deployments")).await;
        installed.extend(cluster.list(&format!("{APPS}/daemonsets")).await);
        assert_eq!(installed.len(), workloads);
        for workload in installed {
            let args = texts(&workload["spec"]["template"]["spec"]["containers"][0]["args"]);
            run(Command::new(crate::BINARY).env_clear().args(args).arg("--help"));
        }
    }
}

#[tokio::test]
#[ignore = "needs a peer: make interop"]
async fn the_values_for_pods_reach_each_deployment() {
    let cluster = TestCluster::start().await;
    let toleration = json!({"key": "dedicated", "operator": "Exists"});
    let term = json!({"topologyKey": "topology.kubernetes.io/zone"});
    let values = json!({
        "csi": {"disk": {"enabled": true}, "sidecars": {"repository": "example.com/sidecars"}},
        "tolerations": [toleration], "priorityClassName": "ours", "podAnnotations": {"a": "b"},
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
        "extraVolumes": [{"name": "ca", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "ca", "mountPath": "/ca"}],
        "podDisruptionBudget": {"enabled": true}, "replicas": 2,
    });

    helm(&cluster, &["install", "cloud-controller"], &values);

    let deployments = cluster.list(&format!("{APPS}/deployments")).await;
    let budgets = cluster.list("/apis/policy/v1/poddisruptionbudgets").await;
    assert_eq!((deployments.len(), budgets.len()), (2, 2));
    for deployment in deployments {
        let (selector, pod) = (&deployment["spec"]["selector"], &deployment["spec"]["template"]);
        assert!(budgets.iter().any(|budget| budget["spec"]["selector"] == *selector));
        assert_eq!(pod["metadata"]["annotations"], values["podAnnotations"]);
        let spec = &pod["spec"];
        assert_eq!(spec["tolerations"][0], toleration);
        assert_eq!(spec["affinity"], values["affinity"]);
        assert_eq!(spec["priorityClassName"], "ours");
        let mounts = spec["containers"][0]["volumeMounts"].as_array().unwrap();
        assert!(mounts.contains(&values["extraVolumeMounts"][0]));
    }
}

#[tokio::test]
#[ignore = "needs a peer: make interop"]
async fn a_deployment_keeps_an_old_replica_unless_that_would_block_its_only_node() {
    let cluster = TestCluster::start().await;
    let max_unavailable = async |replicas: u32| {
        helm(&cluster, &["upgrade", "--install", "cc"], &json!({"replicas": replicas}));
        let mut spec = cluster.get(&format!("{APPS}/deployments/cc")).await.unwrap()["spec"].take();
        assert_eq!(spec["replicas"], replicas);
        spec["strategy"]["rollingUpdate"]["maxUnavailable"].take()
    };
    let add_node = async |name: &str, role: &str| {
        let labels = json!({format!("node-role.kubernetes.io/{role}"): ""});
        cluster
            .create("/api/v1/nodes", &json!({"metadata": {"name": name, "labels": labels}}))
            .await
    };

    add_node("first", "control-plane").await;
    add_node("worker", "node").await;
    assert_eq!(max_unavailable(2).await, "100%");
    add_node("second", "control-plane").await;
    assert_eq!(max_unavailable(2).await, 1);
    assert_eq!(max_unavailable(3).await, 2);
    assert_eq!(max_unavailable(0).await, 1);
}

#[test]
#[ignore = "needs a peer: make interop"]
fn a_mistyped_value_is_refused_by_name_and_one_of_the_last_release_is_not() {
    let template = |value: &str| {
        let mut helm = Command::new(programs::helm());
        helm.env_clear().args(["template", CHART, "--kube-version=1.34.0", "--set", value]);
        helm.output().unwrap()
    };
    for (value, name) in [
        ("clusterCidr=10.244.0.0/16", "clusterCidr"),
        ("csi.disk.enable=true", "enable"),
        ("provider=gcp", "provider"),
        ("clusterName=null", "clusterName"),
        ("replicas=two", "replicas"),
    ] {
        let output = template(value);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(name), "{value}: {error}");
    }
    assert!(template("csi.sidecars.registrar=registrar:v2").status.success());
}

#[tokio::test]
#[ignore = "needs a peer: make interop"]
async fn with_its_own_flags_and_role_it_starts_a_cluster_of_one_unready_node_and_no_route_table() {
    let (world, port) = (World::new(crate::BINARY, MockAws::start().await).await, free_port());
    let values = json!({"clusterName": "prod", "clusterCIDR": "10.244.0.0/16", "port": port});
    helm(&world.cluster, &["install", "cloud-controller"], &values);
    let manager = world.cluster.get(&format!("{APPS}/daemonsets/cloud-controller")).await.unwrap();
    let pod = &manager["spec"]["template"]["spec"];
    let taints =
        [UNINITIALIZED, "node.kubernetes.io/not-ready", "node-role.kubernetes.io/control-plane"];
    assert!(
        taints.iter().all(|key| pod["tolerations"]
            .as_array()
            .unwrap()
            .iter()
            .any(|t| t["key"] == *key))
    );
    assert_eq!((&pod["hostNetwork"], &pod["dnsPolicy"]), (&json!(true), &json!("Default")));

    let tokens = "/api/v1/namespaces/kube-system/serviceaccounts/cloud-controller/token";
    let token = world.cluster.create(tokens, &json!({"spec": {}})).await["status"]["token"].take();
    let mut kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(world.cluster.kubeconfig(User::Visitor)).unwrap())
            .unwrap();
    kubeconfig["users"][0]["user"]["token"] = token;
    let config =
        world.cloud.cloud_config().replace("[Global]", "[Global]\nRouteTableID = rtb-missing");
    let mut command = world.command_with_config(&config);
    command.args(texts(&pod["containers"][0]["args"])).arg("--leader-elect").arg("--kubeconfig");
    let controller =
        Process::spawn(command.arg(world.cluster.write("pod.kubeconfig", &kubeconfig.to_string())));

    let machine = world.cloud.launch();
    let unready = json!({"spec": {"podCIDR": "10.244.0.0/24"}, "status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    world.register_as(&machine, unready).await;
    world.initialised(&machine).await;
    controller.logged("rtb-missing").await;
    let web = world.expose("web", json!({})).await;
    world.event("web", "EnsuredLoadBalancer").await;
    world.delete(&web).await;
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_danger_accept_invalid_certs(true)
        .build()
        .unwrap();
    let metrics = || {
        client
            .get(format!("https://127.0.0.1:{port}/metrics"))
            .bearer_auth(User::Admin.token())
            .send()
    };
    until("metrics are served", async || {
        metrics().await.is_ok_and(|answer| answer.status() == 200)
    })
    .await;
    assert!(!controller.log().contains("forbidden"), "{}", controller.log());

    let mut flags = texts(&pod["containers"][0]["args"]);
    flags.extend(
        ["--leader-elect", "--service-account=kube-system/cloud-controller"].map(String::from),
    );
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    let (_, report, log) = world.tool("doctor", world.command(), &flags).await;
    assert!(report.contains("cloud-controller may do all that these flags need"), "{report}{log}");
}
