//! Both contenders' writes for the same Services and Nodes, compared field by field.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloud_mocks::cloud::Machine;
use cloud_mocks::wire::Request;
use cloud_mocks::world::node_path;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::arena::Contender::{Go, Ours};
use crate::arena::{Arena, BenchCloud, Contender};

/// The values that were sent, by operation and field.
type Fields = BTreeMap<(String, String), BTreeSet<String>>;
type Shared = Arc<Mutex<Fields>>;

/// How many values of one field are printed.
const SHOWN: usize = 4;

fn services(provider: &str, internal: (&str, &str)) -> Vec<(Value, Value)> {
    let ranges = json!({"loadBalancerSourceRanges": ["203.0.113.0/24"]});
    let local = |port: u16| json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": port});
    let udp = json!({"ports": [{"port": 53, "protocol": "UDP", "nodePort": 30053}]});
    let mut all = vec![
        (json!({}), json!({})),
        (json!({}), ranges.clone()),
        (json!({}), local(31000)),
        (json!({internal.0: internal.1}), json!({})),
    ];
    if provider == "aws" {
        let nlb = json!({"service.beta.kubernetes.io/aws-load-balancer-type": "nlb"});
        all.extend([json!({}), ranges, local(31001), udp].map(|spec| (nlb.clone(), spec)));
    } else {
        all.extend([json!({"sessionAffinity": "ClientIP"}), udp].map(|spec| (json!({}), spec)));
    }
    all
}

/// Creates the Services one by one, edits them, changes the Nodes, and deletes them.
async fn record<C: BenchCloud>(contender: Contender, launch: fn(&C) -> Machine, to: &Shared) {
    let arena = Arena::<C>::new(contender).await;
    let (world, heard) = (&arena.world, to.clone());
    let add_node = async || {
        let machine = launch(&world.cloud);
        world.register_initialised(&machine).await;
        machine
    };
    world.cloud.tap().overhear(move |request| note(&mut heard.lock(), request));
    let machines = [add_node().await, add_node().await];
    let _process = arena.start();
    let settle = async || {
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        world.quiet().await;
    };
    let port = |port: usize, n: usize| json!([{"name": "http", "port": port, "nodePort": 30100 + port + n}]);

    let mut made = Vec::new();
    let all = services(world.cloud.provider(), world.cloud.internal_annotation());
    for (n, (annotations, mut spec)) in all.into_iter().enumerate() {
        spec.as_object_mut().unwrap().entry("ports").or_insert(port(80, n));
        let service = json!({"metadata": {"annotations": annotations}, "spec": spec});
        made.push(world.expose(&format!("web-{n}"), service).await);
    }
    for (n, service) in made.iter().enumerate().filter(|(n, _)| n % 4 == 0) {
        world.edit(service, json!({"spec": {"ports": port(443, n)}})).await;
        settle().await;
    }
    add_node().await;
    settle().await;
    // Go 1.25 leaves the interface of a deleted Node in its pools, and then cannot delete them.
    let labels = json!({"node.kubernetes.io/exclude-from-external-load-balancers": "true"});
    world.cluster.patch(&node_path(&machines[0]), &json!({"metadata": {"labels": labels}})).await;
    settle().await;
    world.cloud.terminate(&machines[0]);
    world.cluster.delete(&node_path(&machines[0])).await;
    settle().await;
    // On Azure one Service stays on each load balancer. Go deletes a load balancer before all
    // interfaces have left its pool, which the fake refuses.
    let stays = |n: usize| world.cloud.provider() == "azure" && [0, 3].contains(&n);
    for (_, service) in made.iter().enumerate().filter(|(n, _)| !stays(*n)) {
        world.delete(service).await;
    }
}

/// Once on lone machines, and once on those of a group.
async fn record_all<C: BenchCloud>(contender: Contender) -> Fields {
    let fields = Shared::default();
    for launch in [C::launch, C::launch_in_group] {
        record(contender, launch, &fields).await;
    }
    fields.lock().clone()
}

fn note(fields: &mut Fields, request: &Request) {
    let path = request.uri().path().to_lowercase();
    let mut pairs: Vec<(String, String)> = Vec::new();
    let operation = if path.starts_with("/subscriptions/") {
        if request.method() == "GET" {
            return;
        }
        flatten("", &serde_json::from_slice(request.body()).unwrap_or_default(), &mut pairs);
        pairs.push(("(query)".into(), request.uri().query().unwrap_or_default().into()));
        let conditions = ["if-match", "if-none-match"].into_iter();
        let conditions = conditions.filter(|name| request.headers().contains_key(*name));
        pairs.extend(conditions.map(|name| ("(header)".into(), name.into())));
        let kinds: Vec<_> = path.split('/').skip(7).step_by(2).collect();
        format!("{} {}", request.method(), kinds.join("/"))
    } else {
        let mut form: BTreeMap<_, _> = url::form_urlencoded::parse(request.body()).collect();
        let Some(action) = form.remove("Action").filter(|it| !it.starts_with("Describe")) else {
            return;
        };
        let version = form.remove("Version").unwrap_or_default();
        for (key, value) in form {
            let names: Vec<_> = key.split('.').filter(|part| part.parse::<u8>().is_err()).collect();
            pairs.push((names.join("."), value.into()));
        }
        format!("{action} {version}")
    };
    for (field, value) in pairs {
        fields.entry((operation.clone(), field)).or_default().insert(masked(&value));
    }
}

fn flatten(path: &str, value: &Value, pairs: &mut Vec<(String, String)>) {
    match value {
        Value::Object(map) if !map.is_empty() => {
            map.iter().for_each(|(key, inner)| flatten(&format!("{path}/{key}"), inner, pairs));
        }
        Value::Array(items) if !items.is_empty() => {
            items.iter().for_each(|item| flatten(path, item, pairs));
        }
        Value::String(_) if path.ends_with("/etag") => pairs.push((path.into(), "#".into())),
        // ARM's IDs are the same in any case.
        Value::String(id) if path.ends_with("/id") => {
            let tail = id.split('/').skip(7).collect::<Vec<_>>().join("/");
            pairs.push((path.into(), tail.to_lowercase()));
        }
        Value::String(text) => pairs.push((path.into(), text.clone())),
        other => pairs.push((path.into(), other.to_string())),
    }
}

/// The value with `#` for each long hexadecimal word: UIDs, hashes and IDs differ between runs.
fn masked(value: &str) -> String {
    let words = value.split_inclusive(|c: char| !c.is_ascii_alphanumeric());
    let mask = |word: &str| {
        let bare = word.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
        let is_id = bare.len() >= 8 && bare.chars().all(|c| c.is_ascii_hexdigit());
        if is_id { word.replacen(bare, "#", 1) } else { word.to_owned() }
    };
    words.map(mask).collect()
}

pub async fn compare<C: BenchCloud>() {
    let (ours, go) = (record_all::<C>(Ours).await, record_all::<C>(Go).await);
    let keys: BTreeSet<_> = ours.keys().chain(go.keys()).collect();
    let same = keys.iter().filter(|&&key| ours.get(key) == go.get(key)).count();
    println!("\n{same} of {} fields have the same values. The others:\n", keys.len());
    println!("| Operation | Field | Only ours | Only Go's |\n|---|---|---|---|");
    for key @ (operation, field) in keys.into_iter().filter(|&key| ours.get(key) != go.get(key)) {
        let [ours, go] = [&ours, &go].map(|fields| fields.get(key).cloned().unwrap_or_default());
        let [ours, go] = [&ours - &go, &go - &ours].map(|only| {
            let more = if only.len() > SHOWN { ", ..." } else { "" };
            only.into_iter().take(SHOWN).collect::<Vec<_>>().join(", ") + more
        });
        println!("| {operation} | {field} | {ours} | {go} |");
    }
}
