//! `make demo`: the real binary between a real API server and a fake cloud, step by step.

#![allow(clippy::unwrap_used, reason = "a step that fails must end the demo")]

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use cloud_mocks::aws::MockAws;
use cloud_mocks::azure::MockAzure;
use cloud_mocks::cloud::{Machine, MockCloud, Probe};
use cloud_mocks::cluster::User;
use cloud_mocks::csi::{Driver, claim};
use cloud_mocks::harsh::Harshness;
use cloud_mocks::process::{Process, until};
use cloud_mocks::programs;
use cloud_mocks::storage::MockStorage;
use cloud_mocks::world::{Exposed, World};
use serde_json::json;

const READ_LAG: &str = "--cloud-read-lag=2s";

#[tokio::main]
async fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let keep = args.iter().any(|arg| arg == "--keep");
    match args.first().map(String::as_str) {
        Some("aws") => aws(keep).await,
        Some("azure") => azure(keep).await,
        _ => {
            eprintln!("PROVIDER must be aws or azure");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

async fn aws(keep: bool) {
    let mut demo = Demo::start(MockAws::start().await).await;

    step("Two Services get a classic and a network load balancer");
    demo.expose("web", json!({})).await;
    let nlb = json!({"service.beta.kubernetes.io/aws-load-balancer-type": "nlb"});
    let ranges = json!({"loadBalancerSourceRanges": ["203.0.113.0/24"]});
    demo.expose("admin", json!({"metadata": {"annotations": nlb}, "spec": ranges})).await;
    demo.show_cloud().await;
    say(
        "\nCluster tags: subnet-0002 and subnet-0003 carry the legacy tag of the cluster `staging`,",
    );
    say(
        "one before our own tag and one after it, and both are ours. subnet-0000 is only staging's.",
    );

    demo.preview(json!({"ports": [{"name": "http", "port": 8080}]})).await;
    demo.scale_up_and_restart().await;
    demo.disk().await;
    demo.end(keep).await;
}

async fn azure(keep: bool) {
    let mut demo = Demo::start(MockAzure::start().await).await;

    step("Two Services get addresses on the public and the internal load balancer");
    let web = demo.expose("web", json!({})).await;
    let (key, value) = demo.world.cloud.internal_annotation();
    demo.expose("intranet", json!({"metadata": {"annotations": {key: value}}})).await;
    demo.show_cloud().await;

    demo.preview(json!({"sessionAffinity": "ClientIP", "ports": [{"name": "http", "port": 80}]}))
        .await;

    step("web asks for sessionAffinity: ClientIP, and its rule changes in place");
    let rule = || demo.world.cloud.rules(&web.uid).remove(0);
    let distribution = || rule()["properties"]["loadDistribution"].as_str().unwrap().to_owned();
    let before = distribution();
    demo.world.edit(&web, json!({"spec": {"sessionAffinity": "ClientIP"}})).await;
    until("the rule has changed", async || distribution() != before).await;
    say(format!(
        "{}: loadDistribution {before} -> {}",
        rule()["name"].as_str().unwrap(),
        distribution()
    ));
    demo.show_writes().await;

    demo.diagnose().await;
    demo.scale_up_and_restart().await;
    demo.disk().await;

    step("A Premium file share gets a storage account of the kind that it needs");
    let driver = Driver::start(binary(), &demo.world.cloud, None, |command| {
        _ = command.arg("--driver=file")
    })
    .await;
    let mut request = claim("pvc-shared", &demo.machines[0]);
    request.parameters.insert("skuName".into(), "Premium_LRS".into());
    let share = driver.create(request).await;
    for account in demo.world.cloud.accounts() {
        let [name, kind, sku] = [&account["name"], &account["kind"], &account["sku"]["name"]]
            .map(|v| v.as_str().unwrap());
        say(format!("account {name}: kind {kind}, sku {sku}"));
    }
    say(format!("share {}: {} GiB", share.volume_id, share.capacity_bytes >> 30));
    driver.delete(&share).await.unwrap();
    drop(driver);
    demo.end(keep).await;
}

fn binary() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("cloud-controller")
}

/// Waits out the read lag. A new process has no record of the last writes, and would repeat those
/// that it cannot read yet.
async fn reads_catch_up() {
    tokio::time::sleep(Harshness::REAL_TIME.read_lag).await;
}

fn step(title: &str) {
    println!("\n== {title}");
}

fn say(text: impl AsRef<str>) {
    text.as_ref().lines().for_each(|line| println!("{}", format!("   {line}").trim_end()));
}

struct Demo<C> {
    controller: Process,
    world: World<C>,
    machines: Vec<Machine>,
    services: Vec<Exposed>,
}

impl<C: MockStorage> Demo<C> {
    async fn start(cloud: C) -> Self {
        step(&format!(
            "Starting etcd, kube-apiserver, a fake of {} and cloud-controller, all on loopback",
            cloud.provider()
        ));
        say("The fake throttles, enforces our policy files, and its reads lag by up to 2 s.");
        cloud.make_harsh(Harshness::REAL_TIME);
        let world = World::new(binary(), cloud).await;
        let mut demo = Self {
            controller: world.start(&[READ_LAG]),
            world,
            machines: Vec::new(),
            services: Vec::new(),
        };
        step("Two Nodes register, with the uninitialized taint, and are initialised");
        for _ in 0..2 {
            demo.add_node().await;
        }
        demo
    }

    async fn add_node(&mut self) {
        let machine = self.world.add_node().await;
        let node = self.world.node(&machine).await.unwrap();
        let labels = &node["metadata"]["labels"];
        let facts = [
            &node["status"]["addresses"][0]["address"],
            &labels["node.kubernetes.io/instance-type"],
            &labels["topology.kubernetes.io/zone"],
        ];
        say(format!(
            "{}: {}",
            machine.node_name,
            facts.map(|fact| fact.as_str().unwrap()).join(", ")
        ));
        say(format!("  {}", node["spec"]["providerID"].as_str().unwrap()));
        self.machines.push(machine);
    }

    async fn expose(&mut self, name: &str, overlay: serde_json::Value) -> Exposed {
        let service = self.world.expose(name, overlay).await;
        self.services.push(service.clone());
        service
    }

    async fn show_cloud(&self) {
        self.world.quiet().await;
        say(self.world.cloud.describe());
        self.world.cloud.tap().forget();
    }

    /// The writes since the cloud was last shown.
    async fn show_writes(&self) {
        self.world.quiet().await;
        let mut counts = BTreeMap::<_, usize>::new();
        for call in self.world.cloud.tap().writes() {
            *counts.entry(call.operation).or_default() += 1;
        }
        let counts: Vec<_> =
            counts.iter().map(|(operation, count)| format!("{count} x {operation}")).collect();
        say(format!(
            "writes to the cloud: {}",
            if counts.is_empty() { "none".into() } else { counts.join(", ") }
        ));
        self.world.cloud.tap().forget();
    }

    async fn preview(&self, mut spec: serde_json::Value) {
        step(&format!("`plan -f` shows what it would mean to give web {spec}"));
        reads_catch_up().await;
        spec["type"] = "LoadBalancer".into();
        let web = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec});
        let file = self.world.cluster.write("web.json", &web.to_string());
        let flags = ["-f", file.to_str().unwrap()];
        let (status, plan, log) = self.world.tool("plan", self.world.command(), &flags).await;
        assert_eq!(status, 2, "{plan}{log}");
        say(plan);
        self.show_writes().await;
    }

    /// The default Service of ingress-nginx, whose Pods answer Azure's probe of `/` with 404.
    async fn diagnose(&self) {
        const NODE_PORT: u16 = 30080;
        step("`doctor service` finds why an ingress controller gets no traffic");
        let world = &self.world;
        for machine in &self.machines {
            world.cloud.set_probe(&machine.ip, NODE_PORT, Probe::Status(404));
        }
        let labels = json!({"kubernetes.io/service-name": "ingress"});
        let pod = json!({"addresses": ["10.244.0.5"], "nodeName": self.machines[0].node_name});
        let slice = json!({
            "metadata": {"name": "ingress", "labels": labels},
            "addressType": "IPv4", "endpoints": [pod],
        });
        let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
        world.cluster.create(slices, &slice).await;
        let ports = json!([{"port": 80, "nodePort": NODE_PORT, "appProtocol": "http"}]);
        let ingress = world.expose("ingress", json!({"spec": {"ports": ports}})).await;
        reads_catch_up().await;

        let flags = ["service", "ingress"];
        let (status, report, log) = world.tool("doctor", world.command(), &flags).await;
        assert!(status == 1 && report.contains("health-probe-request-path"), "{report}{log}");
        say(report);
        world.delete(&ingress).await;
        world.cloud.tap().forget();
    }

    async fn scale_up_and_restart(&mut self) {
        step("A third Node joins, and the load balancers follow");
        self.add_node().await;
        for service in &self.services {
            self.world
                .balancer(service, "it reaches the new Node", |b| {
                    b.listeners[&80].reachable.len() == 3
                })
                .await;
        }
        self.show_writes().await;

        step("The controller restarts, and finds everything in place");
        reads_catch_up().await;
        assert!(self.controller.terminate().await.success());
        self.controller = self.world.start_without_writes(self.world.command().arg(READ_LAG)).await;
        self.show_writes().await;
    }

    async fn disk(&self) {
        step("The same binary, as a CSI driver, creates a disk and attaches it");
        let (cloud, machine) = (&self.world.cloud, &self.machines[0]);
        let driver = Driver::start(binary(), cloud, None, |_| {}).await;
        let volume = driver.create(claim("pvc-data", machine)).await;
        driver.attach(&volume, cloud.node_id(machine)).await.unwrap();
        for disk in cloud.disks() {
            let (name, (node, slot)) = (disk.id.rsplit('/').next().unwrap(), &disk.attached[0]);
            say(format!("{name}: {} GiB of {}, on {node} at {slot}", disk.gib, disk.kind));
        }
        driver.detach(&volume, cloud.node_id(machine)).await;
        driver.delete(&volume).await.unwrap();
    }

    async fn end(self, keep: bool) {
        if keep {
            step("Everything stays up until you press Ctrl-C. In another terminal:");
            say(format!(
                "export KUBECONFIG={}",
                self.world.cluster.kubeconfig(User::Admin).display()
            ));
            say(format!(
                "{} get nodes,services -o wide",
                programs::cluster().join("kubectl").display()
            ));
            say(format!("tail -f {}", self.controller.log_path().display()));
            return tokio::signal::ctrl_c().await.unwrap();
        }
        step("The Services are deleted");
        for service in &self.services {
            self.world.delete(service).await;
        }
        let leftovers = self.world.cloud.leftovers();
        say(format!(
            "left of them in the cloud: {}",
            if leftovers.is_empty() { "nothing".into() } else { leftovers.join("\n") }
        ));
        assert!(leftovers.is_empty());
    }
}
