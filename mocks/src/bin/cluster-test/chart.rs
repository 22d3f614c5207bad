//! Installs our chart with Helm.

use std::process::Command;

use cloud_mocks::cloud::CLUSTER;
use cloud_mocks::cluster::User;
use cloud_mocks::process::run;
use cloud_mocks::programs;
use serde_json::json;

use crate::image;
use crate::node::DEVICE_ROOT;
use crate::rig::Rig;
use crate::vpc::{GATEWAY, POD_RANGE};

pub const RELEASE: &str = "cloud-controller";
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart");

/// The flags of the controller, and of `doctor`, that follow the fake's short clock. The read lag
/// covers the 4 s for which an NLB still uses a deregistered target.
pub const CLOCK_FLAGS: [&str; 2] = ["--cloud-read-lag=5s", "--resync-period=10s"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    /// With `--drain-cordoned-nodes`, as the manual has it.
    Usual,
    /// With the disk driver too.
    WithDisks,
    /// With the webhook for readiness gates too.
    WithGates,
    /// The default, with which a cordon is no mark.
    IgnoringCordons,
}

/// Installs or upgrades the release. The controller runs on the Nodes that get replaced.
pub fn install(rig: &Rig, variant: Variant) {
    let mut flags = CLOCK_FLAGS.to_vec();
    flags.extend((variant != Variant::IgnoringCordons).then_some("--drain-cordoned-nodes"));
    let idle = image::IDLE.split_once('/').unwrap();
    let values = json!({
        "provider": rig.cloud.provider(),
        "clusterName": CLUSTER,
        "image": {"repository": image::REPOSITORY, "tag": "test", "pullPolicy": "Never"},
        "cloudConfig": {"secretName": "cloud-config"},
        "apiServer": {"host": GATEWAY, "port": rig.cluster.port()},
        "clusterCIDR": POD_RANGE,
        "nodeSelector": null,
        "extraArgs": flags,
        "externalLoadBalancers": {
            "enabled": rig.cloud.provider() == "aws",
            "injectReadinessGates": variant == Variant::WithGates,
            "webhookFailurePolicy": "Fail",
        },
        "csi": {
            "disk": {
                "enabled": variant == Variant::WithDisks,
                "extraArgs": [format!("--device-root={DEVICE_ROOT}"), CLOCK_FLAGS[0]],
            },
            "sidecars": {
                "repository": idle.0, "provisioner": idle.1, "attacher": idle.1, "resizer": idle.1,
            },
        },
    });
    run(Command::new(programs::helm())
        .args(["upgrade", "--install", RELEASE, CHART, "--namespace=kube-system", "--values"])
        .arg(rig.cluster.write("values.json", &values.to_string()))
        .env("HOME", rig.cluster.folder())
        .env("KUBECONFIG", rig.cluster.kubeconfig(User::Admin)));
    rig.kubectl(&format!("rollout status deployment/{RELEASE} -n kube-system --timeout=180s"));
}
