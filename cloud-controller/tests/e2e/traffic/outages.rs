//! Injected outages. For each, a condition is False and both forms of `doctor` name the cause.

use cloud_mocks::cloud::{MockCloud, Probe};
use cloud_mocks::inspect::{Inspect, Tampering};
use cloud_mocks::tap::{Fault, Refusal};
use cloud_mocks::world::World;
use serde_json::{Value, json};

use super::{HEALTHY, NLB, NODE_PORT, READY, Scene, annotated};

const RESYNC: [&str; 1] = ["--resync-period=2s"];
const STEPS: [&str; 8] =
    ["controller", "address", "firewall", "listener", "probe", "members", "node port", "endpoints"];

/// The exit status and the findings.
async fn doctor(world: &World<impl MockCloud>, args: &[&str]) -> (i32, Vec<Value>) {
    let (status, output, log) =
        world.tool("doctor", world.command(), &[args, &["-o", "json"]].concat()).await;
    let report: Value = serde_json::from_str(&output).unwrap_or_else(|_| panic!("{output}{log}"));
    (status, report["findings"].as_array().unwrap().clone())
}

fn line(finding: &Value) -> String {
    ["severity", "subject", "message", "remedy"]
        .map(|key| finding[key].as_str().unwrap())
        .join(": ")
}

/// `doctor service` passes every step before `step`, and ends there with `words` and a remedy.
async fn stops_at(world: &World<impl MockCloud>, step: &str, words: &str) {
    let (status, findings) = doctor(world, &["service", "default/web"]).await;
    let lines: Vec<_> = findings.iter().map(line).collect();
    let last = findings.last().unwrap();
    assert_eq!((status, &last["subject"]), (1, &json!(step)), "{lines:#?}");
    assert!(line(last).contains(words) && last["remedy"] != "", "{lines:#?}");
    assert_eq!(findings.iter().filter(|it| it["severity"] == "problem").count(), 1, "{lines:#?}");

    let (status, findings) = doctor(world, &[]).await;
    let lines: Vec<_> = findings.iter().map(line).collect();
    let names =
        |line: &String| line.starts_with("problem: Service default/web") && line.contains(words);
    assert!(status == 1 && lines.iter().any(names), "{lines:#?}");
}

async fn serving<C: MockCloud>(world: World<C>, overlay: Value) -> Scene<C> {
    let scene = Scene::new(world, &RESYNC, overlay).await;
    scene.serves().await;
    scene
}

/// Each outage is fixed as its remedy says before the next is injected.
async fn outside_edits(world: World<impl Inspect>, overlay: Value) {
    let scene = serving(world, overlay).await;
    let (status, findings) = doctor(&scene.world, &["service", "default/web"]).await;
    let passed: Vec<_> = findings.iter().filter(|it| it["severity"] == "ok").collect();
    let passed: Vec<_> = passed.iter().map(|it| it["subject"].as_str().unwrap()).collect();
    assert_eq!((status, &passed[..]), (0, &STEPS[..]), "{findings:#?}");

    for (tampering, step) in [
        (Tampering::Close, "firewall"),
        (Tampering::DropListeners, "listener"),
        (Tampering::DropMembers, "members"),
    ] {
        scene.world.cloud.tamper(&scene.web.uid, tampering);

        assert!(scene.says(READY, "False", "Drifted").await.contains("--drift=repair"));
        stops_at(&scene.world, step, "change any annotation").await;

        scene.world.edit(&scene.web, annotated(&[("mended", step)])).await;
        scene.serves().await;
    }
}

#[tokio::test]
async fn a_closed_firewall_a_lost_listener_and_lost_members_on_a_classic_load_balancer() {
    outside_edits(crate::on_aws().await, json!({})).await;
}

#[tokio::test]
async fn a_closed_firewall_a_lost_listener_and_lost_members_on_an_nlb() {
    outside_edits(crate::on_aws().await, annotated(&[NLB])).await;
}

#[tokio::test]
async fn a_closed_firewall_a_lost_listener_and_lost_members_on_azure() {
    outside_edits(crate::on_azure().await, json!({})).await;
}

async fn is_gone(scene: &Scene<impl MockCloud>) {
    scene.says(READY, "False", "NotFound").await;
    scene.says(HEALTHY, "False", "NotFound").await;
    stops_at(&scene.world, "address", "is gone").await;
}

#[tokio::test]
async fn a_deleted_load_balancer_on_aws() {
    let scene = serving(crate::on_aws().await, json!({})).await;
    scene.world.cloud.delete_balancers();
    is_gone(&scene).await;
}

#[tokio::test]
async fn a_deleted_load_balancer_on_azure() {
    let scene = serving(crate::on_azure().await, json!({})).await;
    scene.world.cloud.lose("loadBalancers/prod");
    is_gone(&scene).await;
}

#[tokio::test]
async fn target_node_labels_that_match_no_node() {
    let labels = "service.beta.kubernetes.io/aws-load-balancer-target-node-labels";
    let scene = Scene::new(crate::on_aws().await, &[], annotated(&[(labels, "role=wbe")])).await;

    let message = scene.says(READY, "False", "NoMembers").await;

    assert!(message.contains(&format!("{labels} matches no Node")), "{message}");
    stops_at(&scene.world, "members", "matches no Node").await;
}

#[tokio::test]
async fn nodes_that_are_behind_another_load_balancer() {
    let world = crate::on_azure().await;
    let pools = json!({"properties": {"backendAddressPools": [{"name": "outbound"}]}});
    let other = world.cloud.put("loadBalancers/other", pools);
    let pool = json!([{"id": other["properties"]["backendAddressPools"][0]["id"]}]);
    let machine = world.cloud.launch();
    world.register_initialised(&machine).await;
    world.cloud.edit(&format!("networkInterfaces/{}-nic", machine.node_name), |nic| {
        let configuration = &mut nic["properties"]["ipConfigurations"][0]["properties"];
        configuration["loadBalancerBackendAddressPools"] = pool;
    });
    let _controller = world.start(&[]);

    let web = world.create("web", json!({})).await;

    let message = super::says(&world, &web.path(), [READY, "False", "NoMembers"]).await;
    assert!(message.contains("behind the load balancer other"), "{message}");
    stops_at(&world, "members", "behind the load balancer other").await;
}

#[tokio::test]
async fn the_default_service_of_ingress_nginx_whose_probe_gets_404() {
    let ports = json!([{"port": 80, "nodePort": NODE_PORT, "appProtocol": "http"}]);
    let scene = serving(crate::on_azure().await, json!({"spec": {"ports": ports}})).await;

    for node in &scene.nodes {
        scene.world.cloud.set_probe(&node.ip, NODE_PORT, Probe::Status(404));
    }

    let message = scene.says(HEALTHY, "False", "NoHealthyTarget").await;
    assert!(message.contains("HTTP :30080/: Down_Probe_HttpStatusCodeError"), "{message}");
    stops_at(&scene.world, "probe", "azure-load-balancer-health-probe-request-path").await;
}

on_both_clouds!(a_dead_node_port, no_ready_pod, a_denied_write, no_controller, another_controller);

async fn a_dead_node_port(world: World<impl MockCloud>) {
    let scene = serving(world, json!({})).await;

    for node in &scene.nodes {
        for port in [NODE_PORT, 10256] {
            scene.world.cloud.set_probe(&node.ip, port, Probe::Refused);
        }
    }

    assert!(scene.says(HEALTHY, "False", "NoHealthyTarget").await.starts_with("0 of 3"));
    stops_at(&scene.world, "node port", "kube-proxy").await;
}

async fn no_ready_pod(world: World<impl MockCloud>) {
    let scene = serving(world, super::local(json!({}))).await;

    scene.set_pods(&[]).await;

    scene.says(HEALTHY, "False", "NoEndpoints").await;
    stops_at(&scene.world, "endpoints", "no ready endpoint").await;
}

async fn a_denied_write(world: World<impl MockCloud>) {
    world.cloud.tap().inject(|call| call.write.then_some(Fault::Refuse(Refusal::Denied)));

    let scene = Scene::new(world, &[], json!({})).await;

    scene.says(READY, "False", "PermissionDenied").await;
    stops_at(&scene.world, "controller", "PermissionDenied").await;
}

async fn no_controller(world: World<impl MockCloud>) {
    world.register_initialised(&world.cloud.launch()).await;
    world.create("web", json!({})).await;
    let problems = async || {
        let (_, findings) = doctor(&world, &["--leader-elect=true"]).await;
        findings.iter().map(line).filter(|it| it.starts_with("problem")).collect::<Vec<_>>()
    };

    let found = problems().await;

    let [lease, service] = &found[..] else { panic!("{found:#?}") };
    assert!(lease.contains("cloud-controller-manager: no controller holds it"), "{lease}");
    assert!(
        service.contains("default/web: it has no address, and no controller holds"),
        "{service}"
    );
    stops_at(&world, "address", "no controller has reported").await;

    let controller = world.start(&["--leader-elect=true"]);
    controller.logged("every Service has been synced once").await;
    assert!(problems().await.iter().all(|line| !line.contains("no controller")));
}

async fn another_controller(world: World<impl MockCloud>) {
    world.create("web", json!({"spec": {"loadBalancerClass": "example.com/mesh"}})).await;

    stops_at(&world, "controller", "waits for the controller of the class example.com/mesh").await;

    let (status, findings) = doctor(&world, &["service", "default/wbe"]).await;
    assert_eq!((status, &findings[0]["message"]), (1, &json!("there is no Service default/wbe")));
    let (status, _, log) = world.tool("doctor", world.command(), &["service", "web?x=y"]).await;
    assert!(status != 0 && log.contains("expected NAMESPACE/NAME"), "{log}");
}

#[tokio::test]
async fn a_service_that_waits_for_aws_load_balancer_controller() {
    let world = crate::on_aws().await;
    world.create("web", annotated(&[(NLB.0, "external")])).await;
    stops_at(&world, "controller", "waits for another controller").await;
}
