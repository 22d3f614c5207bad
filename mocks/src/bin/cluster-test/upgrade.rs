//! The chart through an install, an upgrade with a mistyped flag, and a rollback.

use cloud_mocks::process::run;
use serde_json::Value;

use crate::chart::{self, CONTROL_PLANE, RELEASE, Variant};
use crate::rig::{Rig, condition, items};
use crate::shell::{require, say, wait};

const BAD_FLAG: &str = "--no-such-flag";
const LEASE: &str =
    "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager";
const MANAGERS: &str =
    "/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/component=manager";

pub async fn run_all(rig: &Rig) {
    let [first, second] = &rig.nodes[..] else { panic!("the cluster has two Nodes") };
    let mut values = chart::values(rig, Variant::Usual);
    fail_and_roll_back(rig, &values, 2).await;
    say("ok: a bad upgrade of the Deployment failed, and an old replica kept leading");

    run(&mut chart::helm(rig, &format!("uninstall {RELEASE} --wait")));
    rig.kubectl(&format!("label node {} {CONTROL_PLANE}=", first.name()));
    values.as_object_mut().unwrap().remove("nodeSelector");
    run(chart::upgrade(rig, &values).args(["--wait", "--timeout=180s"]));
    fail_and_roll_back(rig, &values, 1).await;
    say("ok: with one control plane Node, `helm install --wait` passed and a bad upgrade failed");

    rig.kubectl(&format!("label node {} {CONTROL_PLANE}=", second.name()));
    fail_and_roll_back(rig, &values, 2).await;
    say("ok: with two, a bad upgrade failed, and an old replica kept leading");

    chart::install(rig, Variant::Usual);
    rig.kubectl(&format!("label nodes --all {CONTROL_PLANE}-"));
}

async fn fail_and_roll_back(rig: &Rig, values: &Value, replicas: usize) {
    ready(rig, replicas).await;
    let mut upgrade = chart::upgrade(rig, values);
    upgrade.args(["--wait", "--timeout=10s", &format!("--set=extraArgs={{{BAD_FLAG}}}")]);
    assert!(!upgrade.output().unwrap().status.success(), "Helm reported a bad upgrade as done");
    wait("a new replica has crashed", async || {
        let pods = rig.cluster.list(MANAGERS).await;
        let restarts = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"].as_u64();
        require(pods.iter().any(|pod| is_bad(pod) && restarts(pod) >= Some(1)), "none has")
    })
    .await;
    if replicas > 1 {
        ready(rig, replicas - 1).await;
    }
    run(&mut chart::helm(rig, &format!("rollback {RELEASE} --wait --timeout=180s")));
    ready(rig, replicas).await;
}

fn is_bad(pod: &Value) -> bool {
    items(&pod["spec"]["containers"][0]["args"]).contains(&BAD_FLAG.into())
}

/// Waits until this many replicas are ready, and one of them renews the Lease.
async fn ready(rig: &Rig, replicas: usize) {
    wait(&format!("{replicas} replicas are ready"), async || {
        let pods = rig.cluster.list(MANAGERS).await;
        let is_ready = |pod: &&Value| {
            condition(pod, "Ready")["status"] == "True"
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        let count = pods.iter().filter(is_ready).count();
        require(count == replicas, format!("{count} are"))
    })
    .await;
    let lease = async || rig.get(LEASE).await.unwrap()["spec"].take();
    let before = lease().await;
    wait("a replica leads", async || {
        let now = lease().await;
        let is_held = now["holderIdentity"].as_str().is_some_and(|holder| !holder.is_empty());
        require(is_held && now["renewTime"] != before["renewTime"], now)
    })
    .await;
}
