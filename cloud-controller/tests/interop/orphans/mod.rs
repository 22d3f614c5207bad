//! The script of `orphans`, run by the real `aws` and `az` against the fakes.

mod aws;
mod azure;

use std::collections::BTreeSet;
use std::process::Command;

use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::cloud_cli::Shell;
use cloud_mocks::csi::{Driver, claim};
use cloud_mocks::process::{Process, until};
use cloud_mocks::storage::MockStorage;
use cloud_mocks::world::{Exposed, World, node_path};
use serde_json::{Value, json};

const ROUTES: [&str; 2] = ["--configure-cloud-routes", "--cluster-cidr=10.244.0.0/16"];
const REUSED_CIDR: &str = "10.244.2.0/24";

struct Scene<C> {
    world: World<C>,
    config: String,
    shell: Shell,
}

fn service(annotations: &[(&str, &str)], spec: Value) -> Value {
    let annotations = annotations.iter();
    let annotations =
        annotations.map(|(key, value)| (format!("service.beta.kubernetes.io/{key}"), *value));
    json!({"metadata": {"annotations": annotations.collect::<Value>()}, "spec": spec})
}

impl<C: MockCloud + MockStorage> Scene<C> {
    fn command(&self) -> Command {
        let mut command = self.world.command_with_config(&self.config);
        command.args(ROUTES);
        command
    }

    fn start(&self) -> Process {
        Process::spawn(&mut self.command())
    }

    /// Stops the controller once it has done all its work.
    async fn stop(&self, mut controller: Process) {
        let is_settled = async || self.world.tool("plan", self.command(), &[]).await.0 == 0;
        until("the controller has nothing left to do", is_settled).await;
        self.world.quiet().await;
        controller.terminate().await;
    }

    /// Registers a Node, and waits for its route.
    async fn join(&self, machine: &Machine, cidr: &str) {
        self.world
            .register_as(machine, json!({"spec": {"podCIDR": cidr, "podCIDRs": [cidr]}}))
            .await;
        self.world.initialised(machine).await;
        let is_routed = async || self.world.cloud.routes().get(cidr) == Some(&machine.node_name);
        until("the Node has its route", is_routed).await;
    }

    /// Removes Services and a Node by force. No controller may be running.
    async fn leak(&self, services: &[Exposed], machine: &Machine) {
        for service in services {
            self.world.edit(service, json!({"metadata": {"finalizers": null}})).await;
            self.world.cluster.delete(&service.path()).await;
        }
        self.world.cluster.delete(&node_path(machine)).await;
        self.world.cloud.terminate(machine);
    }

    async fn leak_disk(&self, machine: &Machine) {
        let tag = |command: &mut Command| _ = command.arg("--k8s-tag-cluster-id=prod");
        let driver = Driver::start(crate::BINARY, &self.world.cloud, None, tag).await;
        driver.create(claim("pvc-dead", machine)).await;
    }

    async fn orphans(&self, flags: &[&str]) -> String {
        let (status, output, log) = self.world.tool("orphans", self.command(), flags).await;
        assert_eq!(status, 0, "{log}");
        output
    }

    async fn kinds(&self) -> BTreeSet<String> {
        let report: Value = serde_json::from_str(&self.orphans(&["-o", "json"]).await).unwrap();
        let orphans = report["orphans"].as_array().unwrap().iter();
        orphans.map(|orphan| orphan["kind"].as_str().unwrap().to_owned()).collect()
    }

    async fn assert_kinds(&self, wanted: &str) {
        assert_eq!(self.kinds().await, wanted.split(", ").map(str::to_owned).collect());
    }

    /// Checks that no Service or Node lacks anything in the cloud. A sync may still remove what a
    /// script skipped.
    async fn assert_nothing_is_missing(&self, why: &str) {
        let (status, output, log) = self.world.tool("plan", self.command(), &["-o", "json"]).await;
        assert_ne!(status, 1, "{output}{log}{why}");
        let plan: Value = serde_json::from_str(&output).unwrap();
        let subjects = plan["subjects"].as_array().unwrap().iter();
        for change in subjects.flat_map(|subject| subject["changes"].as_array().unwrap()) {
            let mut fields = change["fields"].as_array().unwrap().iter();
            let adds = change["action"] == "create" || fields.any(|field| field["new"] != "");
            assert!(!adds, "{change:#}\n{why}");
        }
    }

    /// Every check must pass, and every command succeed.
    async fn run_in_full(&self, script: &str) {
        let ran = self.shell.run(script).await;
        assert_eq!(ran.status, 0, "{}\n{script}", ran.log);
        self.assert_nothing_is_missing(script).await;
    }

    /// Runs an old script, which must skip something for each of `reasons` and harm nothing.
    async fn run_too_late(&self, script: &str, services: &[Exposed], reasons: &[&str]) {
        self.assert_nothing_is_missing("before the script").await;
        let cloud = &self.world.cloud;
        let served = || {
            let balancers = services.iter().map(|it| cloud.balancer(&it.uid).unwrap());
            (balancers.collect::<Vec<_>>(), cloud.routes())
        };
        let before = served();

        let ran = self.shell.run(script).await;

        let why = format!("{}\n{script}", ran.log);
        assert_eq!((ran.status, served()), (1, before), "{why}");
        self.assert_nothing_is_missing(&why).await;
        for reason in reasons {
            assert!(ran.log.contains(reason), "{reason}: {why}");
        }
    }
}

/// The script as edited by a user who has decided to delete everything.
fn uncommented(script: &str) -> String {
    let is_command = |line: &&str| {
        ["aws ", "az ", "check '", "  aws ", "  az "].iter().any(|it| line.starts_with(it))
    };
    let lines = script.lines().map(|it| it.strip_prefix("# ").filter(is_command).unwrap_or(it));
    lines.collect::<Vec<_>>().join("\n")
}
