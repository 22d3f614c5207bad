//! Validation of the list of load balancers in the config.

use cloud_api::ConfigFile;
use serde_json::json;

use super::{home, keys};
use crate::{plain, rig, rig_with};

const KEY: &str = "multipleStandardLoadBalancerConfigurations";

#[tokio::test]
async fn a_list_that_cannot_be_served_is_refused_with_its_reason() {
    let mut rig = rig().await;
    let with = |more| keys(&[("prod", json!({})), ("blue", more)]);
    let expression = |it| with(json!({ "nodeSelector": { "matchExpressions": [it] } }));
    let mut of_interfaces = with(json!({}));
    of_interfaces["loadBalancerBackendPoolConfigurationType"] = json!(null);
    for (keys, words) in [
        (json!({ KEY: "prod" }), "is not a list"),
        (of_interfaces, "needs loadBalancerBackendPoolConfigurationType: nodeIP"),
        (keys(&[("blue", json!({}))]), "one entry must be named prod"),
        (with(json!({ "name": "PROD" })), "two entries have the name PROD"),
        (with(json!({ "name": "prod-internal" })), "another entry's internal load balancer"),
        (with(json!({ "name": "../x" })), r#"entry 2: name: "../x" is not"#),
        (with(json!({ "primaryVMSet": null })), "entry 2: primaryVMSet is missing"),
        (with(json!({ "primaryVMSet": "Prod-Set" })), "two entries have the primaryVMSet"),
        (with(json!({ "allowServicePlacement": "no" })), "is not true or false"),
        (with(json!({ "serviceLabelSelector": { "a": "b" } })), r#""a" is not matchLabels"#),
        (expression(json!({ "key": "a", "operator": "in" })), r#"the operator "in" is not"#),
        (expression(json!({ "key": "a", "operator": "In" })), "needs values"),
        (expression(json!({ "operator": "Exists" })), "has no key"),
    ] {
        rig.setup.config = Some(ConfigFile::new("azure.json", &rig.cloud.config_with(keys)));

        let error = rig.try_restart().await.unwrap_err().to_string();

        assert!(error.contains(KEY) && error.contains(words), "{error}");
    }
}

#[tokio::test]
async fn keys_are_read_in_any_case_and_gos_status_fields_are_passed_over() {
    let mut keys = keys(&[]);
    keys[KEY] = json!([
        { "Name": "prod", "primaryvmset": "a", "AllowServicePlacement": false },
        { "name": "blue", "primaryVMSet": "b", "nodeSelector": null, "activeNodes": null },
    ]);
    let (rig, web) = (rig_with(keys).await, plain("web"));

    rig.apply(&web).await;

    assert_eq!(home(&rig, &web), "blue");
}

#[tokio::test]
async fn an_empty_list_means_one_load_balancer() {
    let (rig, web) = (rig_with(json!({ KEY: [] })).await, super::local(plain("web")));

    rig.apply(&web).await;

    assert_eq!(super::pools(&rig, "prod"), ["prod"]);
}
