//! What EC2 reports about instances and the network interfaces of Fargate tasks.

use serde_json::json;

use super::account::{Account, Instance, Interface, ZONES, interface_id, private_name};
use super::query::{Answer, Query, refused, require};

fn interface(instance: &str, nic: &Interface) -> serde_json::Value {
    let ipv4 = nic.ipv4.iter().enumerate();
    let ipv4 = ipv4.map(|(n, ip)| json!({"privateIpAddress": ip, "primary": n == 0}));
    let ipv6 = nic.ipv6.iter().map(|ip| json!({"ipv6Address": ip}));
    json!({"networkInterfaceId": interface_id(instance, nic.device_index),
        "status": nic.status, "attachment": {"deviceIndex": nic.device_index},
        "privateIpAddressesSet": Vec::from_iter(ipv4), "ipv6AddressesSet": Vec::from_iter(ipv6)})
}

impl Account {
    /// The instance whose primary network interface the request names: by the interface's ID, or by
    /// the instance's ID if it has only one interface.
    pub(super) fn owner_of_interface(&self, q: &Query) -> Answer<String> {
        if let Some(nic) = q.get("NetworkInterfaceId") {
            let owner = self.instances.keys().find(|id| interface_id(id, 0) == nic);
            return owner
                .cloned()
                .ok_or_else(|| refused("InvalidNetworkInterfaceID.NotFound", nic));
        }
        let id = q.need("InstanceId")?;
        let instance =
            self.instances.get(&id).ok_or_else(|| refused("InvalidInstanceID.NotFound", &id))?;
        let why = format!(
            "There are multiple interfaces attached to instance '{id}'. Please specify an interface ID for the operation instead."
        );
        require(instance.hardware.interfaces.len() < 2, "InvalidInstanceID", why)?;
        Ok(id)
    }

    pub(super) fn describe_instances(&self, q: &Query) -> Answer {
        let all = self.instances.iter().map(|(id, i)| {
            let groups = Vec::from_iter(i.groups.iter().map(|id| json!({"groupId": id})));
            let public = i.hardware.public_ip;
            let public_name =
                public.map(|ip| format!("ec2-{}.compute-1.amazonaws.com", ip.replace('.', "-")));
            if matches!(i.state, "shutting-down" | "terminated") {
                return json!({"instanceId": id, "instanceType": i.hardware.instance_type,
                    "instanceState": {"name": i.state}, "placement": {"availabilityZone": i.zone},
                    "privateDnsName": "", "dnsName": ""});
            }
            json!({"instanceId": id, "instanceType": i.hardware.instance_type,
                "instanceState": {"name": i.state}, "placement": {"availabilityZone": i.zone},
                "subnetId": "subnet-0001", "privateDnsName": i.name(), "privateIpAddress": i.ip,
                "ipAddress": public, "dnsName": public_name.unwrap_or_default(), "groupSet": groups,
                "sourceDestCheck": i.checks_source, "blockDeviceMapping": self.block_devices(id),
                "networkInterfaceSet": Vec::from_iter(i.hardware.interfaces.iter().map(|nic| interface(id, nic)))})
        });
        let fields = [
            ("instance-id", "/instanceId"),
            ("private-dns-name", "/privateDnsName"),
            ("instance-state-name", "/instanceState/name"),
        ];
        let found = self.select(q, "InstanceId", "InvalidInstanceID.NotFound", all, &fields)?;
        let reservations = found.into_iter().map(|instance| json!({"instancesSet": [instance]}));
        q.page("reservationSet", reservations.collect(), self.page_size)
    }

    pub(super) fn describe_topology(&self, q: &Query) -> Answer {
        let ids = q.list("InstanceId");
        require(ids.len() <= 100, "InvalidParameterValue", "at most 100 instance IDs")?;
        let placed = |(id, i): &(&String, &Instance)| {
            ids.contains(id) && i.state == "running" && !i.hardware.network_nodes.is_empty()
        };
        let found = self.instances.iter().filter(placed);
        let found = found
            .map(|(id, i)| json!({"instanceId": id, "networkNodeSet": i.hardware.network_nodes}));
        q.page("instanceSet", found.collect(), self.page_size.min(20))
    }

    pub(super) fn describe_interfaces(&self, q: &Query) -> Answer {
        let all = self.tasks.iter().enumerate().map(|(n, (ip, &running))| {
            json!({"networkInterfaceId": format!("eni-{n:017x}"), "availabilityZone": ZONES[0],
                "privateIpAddress": ip, "privateDnsName": private_name(ip),
                "attachment": {"status": if running { "attached" } else { "detached" }}})
        });
        let fields = [
            ("network-interface-id", "/networkInterfaceId"),
            ("private-ip-address", "/privateIpAddress"),
            ("attachment.status", "/attachment/status"),
        ];
        let missing = "InvalidNetworkInterfaceID.NotFound";
        let found = self.select(q, "NetworkInterfaceId", missing, all, &fields)?;
        q.page("networkInterfaceSet", found, self.page_size)
    }
}
