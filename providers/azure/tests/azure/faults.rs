//! Rejected calls, lost replies, crashes and concurrent writers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cloud_api::Want;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::{Fault, Refusal};
use serde_json::json;
use tokio::time::{Instant, timeout};

use crate::{DENY, INTERNAL, annotated, plain, rig, rig_with};

#[tokio::test]
async fn a_service_that_azure_refuses_is_found_and_the_others_go_through() {
    let rig = rig().await;
    let bad_tag = annotated("tag", &[80], &[("azure-allowed-service-tags", "Nonsense")]);
    let bad_subnet =
        annotated("subnet", &[80], &[INTERNAL, ("azure-load-balancer-internal-subnet", "none")]);
    for n in 0..8 {
        rig.put(&plain(&format!("public-{n}")));
        rig.put(&annotated(&format!("internal-{n}"), &[80], &[INTERNAL]));
    }
    let bad = [rig.put(&bad_tag), rig.put(&bad_subnet)];

    let reports = rig.settle(&rig.uids()).await;

    for (uid, report) in &reports {
        assert_eq!(report.state.is_err(), bad.contains(uid), "{report:?}");
    }
    assert_eq!(
        reports[&bad[0]].state.clone().unwrap_err().code(),
        Some("SecurityRuleInvalidAddressPrefix")
    );
}

#[tokio::test]
async fn a_write_by_somebody_else_is_never_overwritten() {
    for (keys, resource, read) in [
        (json!({}), "loadBalancers/prod", "GET loadBalancers"),
        (json!({}), "networkInterfaces/node-0-nic", "GET networkInterfaces"),
        (
            json!({ "loadBalancerBackendPoolConfigurationType": "nodeIP" }),
            "loadBalancers/prod",
            "GET loadBalancers",
        ),
    ] {
        let rig = rig_with(keys).await;
        rig.apply(&plain("web")).await;
        rig.add_node();
        let (cloud, done) = (rig.cloud.clone(), Arc::new(AtomicBool::new(false)));
        rig.cloud.tap().observe(move |call| {
            done.fetch_or(call.status == 412, Ordering::SeqCst);
            if call.operation == read && !done.load(Ordering::SeqCst) {
                cloud.edit(resource, |theirs| theirs["tags"] = json!({ "theirs": "1" }));
            }
        });

        rig.apply(&annotated("web", &[443], &[])).await;

        assert!(rig.cloud.tap().calls().iter().any(|call| call.status == 412), "{resource}");
        assert_eq!(rig.cloud.get(resource)["tags"]["theirs"], "1");
        assert_eq!(rig.balancer(&plain("web")).listeners[&443].reachable.len(), 1);
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_crash_or_a_fault_at_any_call_leaves_nothing_behind() {
    let restricted = [INTERNAL, DENY, ("azure-allowed-ip-ranges", "10.9.0.0/16")];
    let mut history =
        [plain("web"), annotated("web", &[443], &restricted), plain("web"), plain("web")];
    history[3].want = Want::Absent;
    let mut rig = rig().await;
    rig.add_node();
    rig.cloud.set_list_lag(Duration::from_millis(500));
    for fault in [Fault::Hang, Fault::LoseReply, Fault::Refuse(Refusal::OperationFails)] {
        for at in 0.. {
            let (hit, mut calls) = (Arc::new(AtomicBool::new(false)), 0);
            let flag = hit.clone();
            rig.cloud.tap().inject(move |call| {
                calls += usize::from(call.api == "arm");
                (calls > at && !flag.swap(true, Ordering::SeqCst)).then_some(fault)
            });
            for step in &history {
                if !hit.load(Ordering::SeqCst) {
                    let _ = timeout(Duration::from_secs(30), rig.try_apply(step)).await;
                }
            }
            rig.cloud.tap().heal();
            rig.restart().await;

            rig.delete(&history[3]).await;

            assert_eq!(rig.cloud.leftovers(), [""; 0], "{fault:?} at call {at}");
            if !hit.load(Ordering::SeqCst) {
                assert!(at > 50);
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_slow_public_ip_holds_up_no_other_service() {
    let (rig, slow, quick) = (rig().await, plain("slow"), plain("quick"));
    let name = format!("prod-{}", slow.uid.cloud_name());
    rig.cloud.tap().inject(move |call| (call.write && call.target == name).then_some(Fault::Hang));
    let started = Instant::now();

    let (slow, took) = tokio::join!(rig.try_apply(&slow), async {
        rig.apply(&quick).await;
        started.elapsed()
    });

    assert!(took < Duration::from_secs(5), "{took:?}");
    assert!(slow.state.unwrap_err().to_string().contains("no answer within"));
}
