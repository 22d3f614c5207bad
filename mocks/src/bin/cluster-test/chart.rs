//! Installs our chart with Helm.

use std::process::Command;

use cloud_mocks::cloud::CLUSTER;
use cloud_mocks::cluster::User;
use cloud_mocks::process::run;
use cloud_mocks::programs;
use serde_json::{Value, json};

use crate::image;
use crate::node::DEVICE_ROOT;
use crate::rig::Rig;
use crate::vpc::{GATEWAY, POD_RANGE};

pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
pub const RELEASE: &str = "cloud-controller";
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart");

/// The flags that match the controller and `doctor` to the fake's shortened delays. The read lag
/// covers the 4 s for which an NLB still uses a deregistered target.
pub const CLOCK_FLAGS: [&str; 2] = ["--cloud-read-lag=5s", "--resync-period=10s"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    /// With `--drain-cordoned-nodes`, as the manual describes.
    Usual,
    /// With the disk driver too.
    WithDisks,
    /// With the webhook for readiness gates too.
    WithGates,
    /// The default, with which a cordon does not start a drain.
    IgnoringCordons,
}

/// Installs or upgrades the release. The controller runs on the Nodes that get replaced.
pub fn install(rig: &Rig, variant: Variant) {
    run(&mut upgrade(rig, &values(rig, variant)));
    rig.kubectl(&format!("rollout status deployment/{RELEASE} -n kube-system --timeout=180s"));
}

/// A Helm command for the cluster. `args` is split at spaces.
pub fn helm(rig: &Rig, args: &str) -> Command {
    let mut helm = Command::new(programs::helm());
    helm.args(args.split_whitespace()).arg("--namespace=kube-system");
    helm.env("HOME", rig.cluster.folder()).env("KUBECONFIG", rig.cluster.kubeconfig(User::Admin));
    helm
}

/// `helm upgrade --install` of our chart.
pub fn upgrade(rig: &Rig, values: &Value) -> Command {
    let mut helm = helm(rig, &format!("upgrade --install {RELEASE}"));
    helm.args([CHART, "--values"]).arg(rig.cluster.write("values.json", &values.to_string()));
    helm
}

pub fn values(rig: &Rig, variant: Variant) -> Value {
    let mut flags = CLOCK_FLAGS.to_vec();
    flags.extend((variant != Variant::IgnoringCordons).then_some("--drain-cordoned-nodes"));
    let idle = image::IDLE.split_once('/').unwrap();
    json!({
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
    })
}
