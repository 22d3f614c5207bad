//! `plan` and `--dry-run`.

use std::collections::BTreeSet;

use cloud_mocks::cloud::MockCloud;
use cloud_mocks::world::World;
use serde_json::{Value, json};

use super::{items, run, text};
use crate::pod_network::{ROUTES, network, set_pod_range};

on_both_clouds!(
    a_plan_is_what_the_controller_then_does_and_is_empty_afterwards,
    a_file_is_previewed_with_the_controllers_own_errors,
    a_dry_run_logs_plans_and_takes_no_lease,
);

/// A security group has no ID until it exists, so a rule that is planned for it gives its name.
fn without_new_id(change: &str) -> String {
    let is_new = |word: &&str| {
        change.contains("create security group rule all traffic")
            && (word.starts_with("sg-0") || word.starts_with("k8s-elb-"))
    };
    Vec::from_iter(change.split(' ').filter(|word| !is_new(word))).join(" ")
}

/// Plans, and then runs the controller until `done`. The controller must log each planned change of
/// a Service, and no other.
async fn carry_out(world: &World<impl MockCloud>, done: impl AsyncFnOnce()) -> Value {
    let (status, plan) = run(world, "plan", &[]).await;
    assert_eq!(status, 2, "{plan:#}");
    let mut planned = BTreeSet::new();
    for subject in items(&plan["subjects"]).iter().filter(|subject| subject["kind"] == "Service") {
        planned.extend(items(&subject["changes"]).iter().map(|change| {
            let words = ["action", "kind", "name"].map(|key| text(&change[key])).join(" ");
            without_new_id(&format!("{}: {words}", text(&subject["name"])))
        }));
    }

    let mut controller = world.start(&ROUTES);
    done().await;
    world.quiet().await;
    controller.terminate().await;

    let log = controller.log();
    let changes = log.lines().filter_map(|line| line.split_once("{service=")?.1.split(" (").next());
    let changes = changes.map(|line| line.replacen('}', "", 1));
    let is_change =
        |line: &String| [": create ", ": update ", ": delete "].iter().any(|a| line.contains(a));
    assert_eq!(
        BTreeSet::from_iter(changes.filter(is_change).map(|line| without_new_id(&line))),
        planned,
        "{log}"
    );
    assert_eq!(run(world, "plan", &[]).await, (0, json!({"subjects": []})));
    plan
}

async fn a_plan_is_what_the_controller_then_does_and_is_empty_afterwards(
    world: World<impl MockCloud>,
) {
    let machine = world.cloud.launch();
    world.register(&machine).await;
    let plan = carry_out(&world, async || _ = world.initialised(&machine).await).await;
    assert!(plan.to_string().contains(&machine.provider_id), "{plan:#}");

    set_pod_range(&world, &machine, "10.244.1.0/24").await;
    let web = world.create("web", json!({})).await;
    let served = async || {
        world.address(&web).await;
        network(&world, &machine, "RouteCreated").await;
    };
    let plan = carry_out(&world, served).await;
    assert!(plan.to_string().contains("10.244.1.0/24"), "{plan:#}");

    world.edit(&web, json!({"spec": {"ports": [{"name": "other", "port": 81}]}})).await;
    let moved =
        async || _ = world.balancer(&web, "it moved", |b| b.listeners.contains_key(&81)).await;
    let plan = carry_out(&world, moved).await;
    assert!(plan.to_string().contains("interrupts traffic"), "{plan:#}");

    world.cluster.delete(&web.path()).await;
    let gone = async || world.cluster.get(&web.path()).await.is_none();
    carry_out(&world, async || cloud_mocks::process::until("web is gone", gone).await).await;
}

async fn a_file_is_previewed_with_the_controllers_own_errors(world: World<impl MockCloud>) {
    world.register_initialised(&world.cloud.launch()).await;
    let preview = async |file: &str| {
        let path = world.cluster.write("services.yaml", file);
        let (status, output, log) =
            world.tool("plan", world.command(), &["-f", path.to_str().unwrap()]).await;
        (status, output + &log)
    };
    let good = "kind: ConfigMap\napiVersion: v1\n---\nkind: Service\napiVersion: v1\nspec:\n  \
                type: LoadBalancer\n  ports: [{port: 80}]\nmetadata:\n  name: web\n";
    let (internal, _) = world.cloud.internal_annotation();

    for (file, status, said) in [
        (good.to_owned(), 2, "Service default/web\n  + create"),
        (format!("\u{feff}{}", good.replace('\n', "\r\n")), 2, "Service default/web\n  + create"),
        (good.replace("LoadBalancer", "ClusterIP"), 0, "No changes."),
        (format!("{good}  annotations: {{{internal}l: 'true'}}"), 1, "did you mean"),
        (format!("{good}  annotations: {{{internal}l: 'false'}}"), 2, "warning:"),
        (good.replace("  ports", "  loadBalancerSourceRanges: [nowhere]\n  ports"), 1, "nowhere"),
        ("kind: [".into(), 1, "cannot read"),
        (String::new(), 1, "holds no Service"),
    ] {
        let answer = preview(&file).await;
        assert!(answer.0 == status && answer.1.contains(said), "{file}\n{answer:?}");
        assert!(!answer.1.contains('\u{1b}'), "colour without a terminal");
    }
    assert_eq!(world.tool("plan", world.command(), &["--no-such-flag"]).await.0, 1);
    assert_eq!(world.cloud.tap().writes(), []);
}

async fn a_dry_run_logs_plans_and_takes_no_lease(world: World<impl MockCloud>) {
    let controller = world.start(&["--dry-run", "--leader-elect"]);
    controller.logged("dry run: No changes.").await;

    world.register_initialised(&world.cloud.launch()).await;
    let web = world.create("web", json!({})).await;

    controller.logged("dry run: Service default/web").await;
    assert_eq!(world.cloud.tap().writes(), []);
    assert!(world.cluster.get(&web.path()).await.unwrap()["metadata"]["finalizers"].is_null());
    let lease =
        "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager";
    assert_eq!(world.cluster.get(lease).await, None);
}
