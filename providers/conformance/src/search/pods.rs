//! The Pods of a Service: two that are ready, and the one before them, which is terminating.

use std::net::Ipv4Addr;
use std::sync::Arc;

use cloud_api::{Endpoint, EndpointState, Port, Service};
use cloud_mocks::cloud::Machine;

/// The endpoints after `rolled` Pods have been replaced. Pods are placed round-robin, so they also
/// move when a machine is added or removed. A named target port differs between consecutive Pods.
pub(super) fn endpoints(service: &Service, rolled: u8, machines: &[Machine]) -> Arc<[Endpoint]> {
    let pod = |number: u8| {
        let machine = machines.get(usize::from(number).checked_rem(machines.len())?)?;
        let [.., host] = machine.ip.parse::<Ipv4Addr>().ok()?.octets();
        let of_service = service.name.bytes().next().unwrap_or_default() % 8;
        let address = Ipv4Addr::new(10, 0, host % 64, 4 + of_service * 30 + number % 30);
        let named = 9000 + u16::from(number % 2);
        let port = |port: &Port| (port.name.clone(), port.target_port.unwrap_or(named));
        let ports = Arc::new(service.ports.iter().map(port).collect());
        let mut endpoint = Endpoint::new(address.into(), ports);
        endpoint.node = Some(machine.node_name.clone());
        endpoint.pod = Some(format!("{}-{number}", service.name));
        if number < rolled {
            endpoint.state = EndpointState::Terminating;
        }
        Some(endpoint)
    };
    let mut all: Vec<_> = (rolled.saturating_sub(1)..rolled + 2).filter_map(pod).collect();
    all.sort();
    all.into()
}
