//! `doctor`, on a good set-up and on one with mistakes planted in it.

use cloud_mocks::cloud::MockCloud;
use cloud_mocks::rbac;
use cloud_mocks::world::World;
use serde_json::{Value, json};

use super::{items, run, text};

const OURS: (&str, &str) = ("kubernetes.io/cluster/prod", "owned");

/// The report's problems and warnings, each of which must come with a remedy.
fn complaints(report: &Value) -> Vec<String> {
    let findings = items(&report["findings"]).iter();
    let line = |finding: &Value| {
        assert_ne!(finding["remedy"], "", "{finding}");
        ["severity", "subject", "message"].map(|key| text(&finding[key])).join(": ")
    };
    findings
        .filter(|f| f["severity"] == "problem" || f["severity"] == "warning")
        .map(line)
        .collect()
}

async fn is_clean(world: &World<impl MockCloud>) -> Value {
    world.register_initialised(&world.cloud.launch()).await;
    rbac::allow_endpoint_slices(&world.cluster).await;
    let slice = json!({
        "metadata": {"name": "web-1", "labels": {"kubernetes.io/service-name": "web"}},
        "addressType": "IPv4", "endpoints": [{"addresses": ["10.244.0.5"]}],
    });
    world
        .cluster
        .create("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", &slice)
        .await;
    let mut controller = world.start(&[]);
    let draining = "service.beta.kubernetes.io/aws-load-balancer-connection-draining-enabled";
    world.expose("web", json!({"metadata": {"annotations": {draining: "true"}}})).await;
    world.quiet().await;
    controller.terminate().await;
    let account = "--service-account=kube-system/cloud-controller-manager";
    let (status, report) = run(world, "doctor", &[account]).await;
    assert_eq!((status, complaints(&report)), (0, vec![]));
    report
}

/// Each row of `wanted` lists the words that one problem or warning must contain.
fn names(report: &Value, wanted: &[&[&str]]) {
    let complaints = complaints(report);
    for words in wanted {
        let named = complaints.iter().any(|line| words.iter().all(|word| line.contains(word)));
        assert!(named, "{words:?} is not among {complaints:#?}");
    }
}

/// Plants five mistakes in the cluster, and looks for those and for `wanted`.
async fn names_five_more_and(world: &World<impl MockCloud>, driver: &str, wanted: &[&[&str]]) {
    let (lost, (internal, _)) = (world.cloud.launch(), world.cloud.internal_annotation());
    world.register_initialised(&lost).await;
    world.cloud.terminate(&lost);
    let class =
        json!({"metadata": {"name": "fast"}, "provisioner": driver, "parameters": {"turbo": "on"}});
    world.cluster.create("/apis/storage.k8s.io/v1/storageclasses", &class).await;
    let annotated = |key: &str, value| json!({"metadata": {"annotations": {key: value}}});
    world.create("typo", annotated(&format!("{internal}l"), "true")).await;
    let on_azure = "service.beta.kubernetes.io/azure-load-balancer-tcp-idle-timeout";
    let on_aws = "service.beta.kubernetes.io/aws-load-balancer-connection-idle-timeout";
    let key = if world.cloud.provider() == "aws" { on_aws } else { on_azure };
    world.create("refused", annotated(key, "soon")).await;

    let (status, report) = run(world, "doctor", &["--service-account=default/nobody"]).await;

    assert_eq!(status, 1);
    names(&report, wanted);
    names(
        &report,
        &[
            &["problem", "nobody may not patch services/status"],
            &["warning", &lost.node_name, "no instance"],
            &["warning", "StorageClass fast", "turbo"],
            &["warning", "default/typo", internal],
            &["problem", "default/refused", key],
        ],
    );
}

async fn with_config(world: &World<impl MockCloud>, config: &str) -> Value {
    let (status, output, _) =
        world.tool("doctor", world.command_with_config(config), &["-o", "json"]).await;
    assert_eq!(status, 1, "{output}");
    serde_json::from_str(&output).unwrap()
}

#[tokio::test]
async fn on_aws_a_good_set_up_is_clean_and_each_mistake_is_named() {
    use cloud_mocks::storage::MockStorage;
    let world = crate::on_aws().await;
    let report = is_clean(&world).await.to_string();
    for why in ["tagged only for other clusters", "no route to an internet gateway", "ranks higher"]
    {
        assert!(report.contains(why), "{why}: {report}");
    }

    let cloud = &world.cloud;
    let machines = [(); 4].map(|()| cloud.launch());
    for machine in &machines {
        world.register_initialised(machine).await;
    }
    let [untagged, torn, ambiguous, doubled] = machines.each_ref().map(|m| cloud.node_id(m));
    cloud.set_tags(&untagged, &[]);
    cloud.set_tags(&torn, &[OURS, ("KubernetesCluster", "staging")]);
    for (group, tags) in [("sg-a", &[][..]), ("sg-b", &[]), ("sg-c", &[OURS])] {
        cloud.add_group(group, tags);
    }
    cloud.set_groups(&machines[2], &["sg-a", "sg-b"]);
    cloud.set_groups(&machines[3], &["sg-nodes", "sg-c"]);
    (0..50).for_each(|n| cloud.trust("sg-nodes", &format!("sg-{n}")));
    cloud.set_tags("rtb-private", &[]);
    for n in 1..=3 {
        cloud.set_tags(&format!("subnet-000{n}"), &[("kubernetes.io/cluster/staging", "owned")]);
    }
    names_five_more_and(
        &world,
        "ebs.csi.aws.com",
        &[
            &["problem", &untagged, "lacks the cluster's tag"],
            &["warning", &torn, "conflict", "staging"],
            &["problem", &ambiguous, "ambiguous"],
            &["warning", &doubled, "several of its security groups"],
            // One of these rules is for the working Service.
            &["warning", "inbound rules of sg-nodes", "51 of"],
            &["problem", "Routes", "route table"],
            &["warning", "internet-facing load balancers"],
        ],
    )
    .await;

    names(&with_config(&world, "[Global\n").await, &[&["problem", "start-up"]]);
    cloud.allow_only(["ec2:DescribeInstances".to_owned()]);
    names(
        &with_config(&world, &cloud.cloud_config()).await,
        &[&["problem", "subnets", "Describe"]],
    );
}

#[tokio::test]
async fn on_azure_a_good_set_up_is_clean_and_each_mistake_is_named() {
    let world = crate::on_azure().await;
    let cloud = &world.cloud;
    let subnet = |properties: Value| {
        cloud.edit("virtualNetworks/vnet", |vnet| {
            for key in ["networkSecurityGroup", "routeTable"] {
                vnet["properties"]["subnets"][0]["properties"][key] = properties[key].clone();
            }
        });
    };
    let [group, table] = ["networkSecurityGroups/nsg", "routeTables/routes"]
        .map(|name| json!({"id": cloud.get(name)["id"]}));
    subnet(json!({"networkSecurityGroup": group, "routeTable": table}));
    is_clean(&world).await;

    subnet(json!({}));
    cloud.put("loadBalancers/prod-internal", json!({"sku": {"name": "Basic"}}));
    let route = |n: u32| {
        let prefix = format!("172.{}.{}.0/24", 16 + n / 256, n % 256);
        json!({"name": format!("r{n}"), "properties": {"addressPrefix": prefix, "nextHopType": "None"}})
    };
    cloud.put(
        "routeTables/routes",
        json!({"properties": {"routes": Vec::from_iter((0..330).map(route))}}),
    );
    names_five_more_and(
        &world,
        "disk.csi.azure.com",
        &[
            &["warning", "nsg is not attached"],
            &["warning", "routes is not attached"],
            &["problem", "prod-internal", "Basic"],
            &["warning", "routes of routes", "330 of"],
        ],
    )
    .await;

    let lost = json!({"vnetName": "lost", "securityGroupName": "lost"});
    names(
        &with_config(&world, &cloud.config_with(lost)).await,
        &[
            &["problem", "virtual network", "does not exist"],
            &["problem", "security group", "does not exist"],
        ],
    );
    for (overlay, word) in [
        (json!({"subnetName": "lost"}), "subnets/lost does not exist"),
        (json!({"loadBalancerSku": "basic"}), "loadBalancerSku"),
        (json!({"aadClientSecret": "wrong"}), "AADSTS"),
    ] {
        names(&with_config(&world, &cloud.config_with(overlay)).await, &[&["problem", word]]);
    }
}
