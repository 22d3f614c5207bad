//! Several Standard load balancers.

mod adoption;
mod config;
mod local;
mod moves;
mod nodes;
mod placement;
mod search;

use std::sync::Arc;

use cloud_api::{ConfigFile, Endpoint, Service, TrafficPolicy};
use cloud_mocks::azure::Kind;
use cloud_mocks::cloud::{Machine, MockCloud};
use serde_json::{Value, json};

use crate::{Rig, annotated, rig_with};

const ON: &str = "azure-load-balancer-configurations";

/// The config keys for these load balancers. Each has the scale set `<name>-set` as its primary.
fn keys(entries: &[(&str, Value)]) -> Value {
    let entry = |(name, more): &(&str, Value)| {
        let mut entry = json!({ "name": name, "primaryVMSet": format!("{name}-set") });
        entry.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        entry
    };
    json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": entries.iter().map(entry).collect::<Value>(),
    })
}

async fn reconfigure(rig: &mut Rig, entries: &[(&str, Value)]) {
    rig.setup.config = Some(ConfigFile::new("azure.json", &rig.cloud.config_with(keys(entries))));
    rig.restart().await;
}

/// The load balancers `prod` and `blue`, without selectors, and a Node in the primary set of each.
async fn two() -> (Rig, [Machine; 2]) {
    let rig = rig_with(keys(&[("prod", json!({})), ("blue", json!({}))])).await;
    let machines = ["prod", "blue"].map(|name| add_to_set(&rig, name));
    (rig, machines)
}

fn add_to_set(rig: &Rig, balancer: &str) -> Machine {
    let machine = rig.cloud.launch_in(Kind::Uniform, &format!("{balancer}-set"));
    rig.join(&machine);
    machine
}

fn on(name: &str, balancers: &str, more: &[(&str, &str)]) -> Service {
    annotated(name, &[80], &[&[(ON, balancers)], more].concat())
}

fn local(mut service: Service) -> Service {
    service.traffic_policy = TrafficPolicy::Local { health_check_port: 32700 };
    service
}

/// Gives the Service a Pod on each of the machines, and no other.
fn run_pods(rig: &Rig, service: &Service, machines: &[&Machine]) {
    let pod = |(n, machine): (usize, &&Machine)| {
        let mut endpoint = Endpoint::new([10, 244, 0, n as u8].into(), Arc::default());
        endpoint.node = Some(machine.node_name.clone());
        endpoint
    };
    let endpoints = machines.iter().enumerate().map(pod).collect();
    rig.edit(|cluster| drop(cluster.endpoints.insert(service.uid.clone(), endpoints)));
}

/// The name of the load balancer that has the Service's rules, which must all be on one.
fn home(rig: &Rig, service: &Service) -> String {
    let rules = rig.cloud.rules(service.uid.as_str());
    let balancer =
        |rule: &Value| rule["id"].as_str().unwrap().split('/').nth(8).unwrap().to_owned();
    let mut homes: Vec<_> = rules.iter().map(balancer).collect();
    homes.dedup();
    assert_eq!(homes.len(), 1, "{service} is on {homes:?}");
    homes.remove(0)
}

fn names(machines: &[&Machine]) -> Vec<String> {
    let mut names: Vec<_> = machines.iter().map(|machine| machine.node_name.clone()).collect();
    names.sort();
    names
}

fn pools(rig: &Rig, balancer: &str) -> Vec<String> {
    let balancer = rig.cloud.get(&format!("loadBalancers/{balancer}"));
    let pools = balancer["properties"]["backendAddressPools"].as_array().unwrap().iter();
    pools.map(|pool| pool["name"].as_str().unwrap().to_owned()).collect()
}

/// The error of a rejected Service, for which nothing may be written.
async fn refusal(rig: &Rig, service: &Service) -> String {
    rig.cloud.tap().forget();
    let error = rig.try_apply(service).await.state.unwrap_err().to_string();
    assert_eq!(rig.cloud.tap().writes(), [], "{error}");
    error
}

mod guarantees {
    use super::*;

    /// The suite's Services and Nodes all end up on the only load balancer that accepts Services.
    async fn rig() -> Rig {
        let closed = json!({ "allowServicePlacement": false });
        rig_with(keys(&[("prod", closed), ("blue", json!({}))])).await
    }

    cloud_conformance::suite!(rig);
}
