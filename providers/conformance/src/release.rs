//! Adoption of what an earlier release left in the cloud.

use cloud_api::{Ingress, Mode, RouteRequest, Service, Tags};
use cloud_mocks::cloud::Machine;
use cloud_mocks::inspect::Inspect;

use crate::Rig;

/// Adds the machines' Nodes, with pod CIDRs.
pub fn join(rig: &Rig<impl Inspect>, machines: &[Machine]) {
    for (n, machine) in machines.iter().enumerate() {
        rig.join(machine);
        let range = format!("10.244.{n}.0/24").parse().unwrap();
        rig.edit_node(machine, |node| node.pod_cidrs = vec![range]);
    }
}

/// Syncs the Services one by one, and then the routes and the tags. A release's writes are recorded
/// by running this on an empty fake.
pub async fn settle(rig: &Rig<impl Inspect>, services: &[Service]) {
    for service in services {
        rig.apply(service).await;
    }
    let nodes = rig.cluster().nodes.clone();
    let request = RouteRequest::new(nodes.clone(), vec!["10.244.0.0/16".parse().unwrap()]);
    let report = rig.provider.routes().unwrap().sync(&request).await.unwrap();
    assert!(report.nodes.values().all(Result::is_ok), "{report:?}");
    let tags = Tags::from([("team".into(), "web".into())]);
    let tagged = rig.provider.instance_tags().unwrap().add(&nodes, &tags, Mode::Apply).await;
    assert!(tagged.iter().all(Result::is_ok), "{tagged:?}");
}

/// Checks, once the recorded writes have been replayed, that [`settle`] writes nothing and keeps
/// each address, and that deleting the Services leaves nothing.
pub async fn assert_adopted(rig: &Rig<impl Inspect>, mut services: Vec<Service>) {
    for service in &mut services {
        let ingress =
            |address: String| address.parse().map_or(Ingress::Hostname(address), Ingress::Ip);
        let fronts = rig.cloud.fronts(service.uid.as_str());
        service.ingress = fronts.into_iter().map(|front| ingress(front.address)).collect();
        assert!(!service.ingress.is_empty(), "the recording made nothing for {service}");
        rig.put(service);
    }
    rig.cloud.tap().forget();

    settle(rig, &services).await;

    assert_eq!(rig.cloud.tap().writes(), []);
    for service in &services {
        assert_eq!(rig.cluster().services[&service.uid].ingress, service.ingress, "{service}");
    }
    for service in &services {
        rig.delete(service).await;
    }
    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}
