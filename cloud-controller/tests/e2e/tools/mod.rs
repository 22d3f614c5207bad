//! The operator's commands.

mod doctor;
mod habits;
mod manifests;
mod orphans;
mod plan;

use cloud_mocks::cloud::MockCloud;
use cloud_mocks::world::World;
use serde_json::Value;

use crate::pod_network::ROUTES;

/// The exit status and JSON output of a command, which must write to neither cloud nor cluster.
async fn run(world: &World<impl MockCloud>, tool: &str, flags: &[&str]) -> (i32, Value) {
    let objects = async || {
        let lists = ["nodes", "services", "events"].map(|kind| format!("/api/v1/{kind}"));
        let all = futures::future::join_all(lists.iter().map(|path| world.cluster.list(path)));
        // The API server's allocators sometimes race with a new Service, and say so in an event.
        let is_its_own = |object: &Value| {
            object["reportingComponent"]
                .as_str()
                .is_some_and(|by| by.ends_with("-repair-controller"))
        };
        Vec::from_iter(all.await.into_iter().flatten().filter(|object| !is_its_own(object)))
    };
    let (before, flags) = (objects().await, [&ROUTES[..], &["-o", "json"], flags].concat());
    world.cloud.tap().forget();

    let (status, output, log) = world.tool(tool, world.command(), &flags).await;

    assert_eq!(world.cloud.tap().writes(), []);
    assert_eq!(objects().await, before);
    (status, serde_json::from_str(&output).unwrap_or_else(|_| panic!("{output}{log}")))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
