//! The listeners of network load balancers, with their certificates and attributes.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::account::{Account, LoadBalancer, TargetGroup};
use super::classic::{key_values, settings};
use super::network::{ADDRESS_TYPE, SOURCE_NAT, TARGET, listener_arn};
use super::query::{Answer, Query, refused, require};

const MAX_LISTENERS: usize = 50;
const MAX_CERTIFICATES: usize = 25;
const ALPN: &str = "AlpnPolicy.member.1";
const CERTIFICATE: &str = "Certificates.member.1.CertificateArn";
const IDLE_TIMEOUT: &str = "tcp.idle_timeout.seconds";

/// Each call takes exactly one certificate.
fn check_certificate(q: &Query) -> Answer<String> {
    let arn = q.need(CERTIFICATE)?;
    require(q.structs("Certificates.member").len() == 1, "ValidationError", "one certificate")?;
    require(!arn.contains([',', ' ']), "CertificateNotFound", &arn)?;
    Ok(arn)
}

/// Whether a listener of this protocol can forward to the group.
pub(super) fn check_target(lb: &LoadBalancer, protocol: &str, group: &TargetGroup) -> Answer<()> {
    let behind = group.settings.text("Protocol");
    let fits = behind == protocol
        || matches!((protocol, &*behind), ("TLS", "TCP") | ("TCP" | "UDP", "TCP_UDP"));
    require(fits, "IncompatibleProtocols", format!("{protocol} to {behind}"))?;
    let dual_stack = lb.settings.get(ADDRESS_TYPE).is_some();
    let why = "an IPv6 target group needs a dual-stack load balancer";
    require(dual_stack || !group.is_ipv6(), "InvalidConfigurationRequest", why)?;
    let carries_udp = !dual_stack || (lb.settings.get(SOURCE_NAT).is_some() && group.is_ipv6());
    let why = "dual-stack UDP needs a prefix for source NAT and an IPv6 target group";
    require(carries_udp || !protocol.contains("UDP"), "InvalidConfigurationRequest", why)
}

impl Account {
    pub(super) fn serve_listeners(&mut self, action: &str, q: &Query, now: Instant) -> Answer {
        let limit = self.page_size.min(400);
        match action {
            "DescribeListeners" => {
                let lb = self.by_arn(q)?;
                let all = lb.listeners.keys().map(|&port| show_listener(lb, port));
                q.page("Listeners", all.collect(), limit)
            }
            "DescribeListenerCertificates" => {
                let (lb, port) = self.by_listener_arn(q)?;
                let default = lb.listeners[&port].get(CERTIFICATE);
                let added = lb.certificates.get(&port).into_iter().flatten().map(String::as_str);
                let all = added.filter(|arn| Some(*arn) != default).chain(default);
                let show = |arn| json!({"CertificateArn": arn, "IsDefault": Some(arn) == default});
                q.page("Certificates", all.map(show).collect(), limit)
            }
            "AddListenerCertificates" | "RemoveListenerCertificates" => {
                let (arn, (lb, port)) = (check_certificate(q)?, self.by_listener_arn(q)?);
                let default = lb.listeners[&port].get(CERTIFICATE);
                let default =
                    default.ok_or_else(|| refused("ValidationError", "no TLS listener"))?;
                let added = lb.certificates.entry(port).or_default();
                if action.starts_with("Add") {
                    require(added.len() < MAX_CERTIFICATES, "TooManyCertificates", &arn)?;
                    added.insert(arn);
                } else {
                    require(arn != default, "OperationNotPermitted", "it is the default")?;
                    added.remove(&arn);
                }
                Ok(json!({}))
            }
            "DescribeListenerAttributes" | "ModifyListenerAttributes" => {
                let (lb, port) = self.by_listener_arn(q)?;
                for (key, value) in q.pairs("Attributes.member") {
                    require(key == IDLE_TIMEOUT, "ValidationError", &key)?;
                    let new = settings(&[(IDLE_TIMEOUT, &value)]);
                    new.number(IDLE_TIMEOUT, 60..=6000)?;
                    lb.listener_attributes.insert(port, new);
                }
                let all = lb.listener_attributes.get(&port).cloned();
                Ok(
                    json!({"Attributes": key_values(all.unwrap_or(settings(&[(IDLE_TIMEOUT, "350")])).0)}),
                )
            }
            "CreateListener" | "ModifyListener" | "DeleteListener" => {
                self.edit_listener(action, q, now)
            }
            _ => self.serve_target_groups(action, q, now),
        }
    }

    fn by_listener_arn(&mut self, q: &Query) -> Answer<(&mut LoadBalancer, u16)> {
        let arn = q.need("ListenerArn")?;
        let found = self.network.values_mut().find_map(|lb| {
            let port = *lb.listeners.keys().find(|&&port| listener_arn(lb, port) == arn)?;
            Some((lb, port))
        });
        found.ok_or_else(|| refused("ListenerNotFound", &arn))
    }

    fn edit_listener(&mut self, action: &str, q: &Query, now: Instant) -> Answer {
        let mut listener = q.clone();
        let is_setting = |name: &str| {
            !["Action", "Version"].contains(&name)
                && !name.starts_with("Tags.")
                && !name.ends_with("erArn")
        };
        listener.0.retain(|name, _| is_setting(name));
        let (mut lb, port) = if action == "CreateListener" {
            (self.by_arn(q)?.clone(), q.number("Port", 1..=65535)? as u16)
        } else {
            let (lb, port) = self.by_listener_arn(q)?;
            let turns_to_tls =
                q.get("Protocol") == Some("TLS") && lb.listeners[&port].get("SslPolicy").is_none();
            if turns_to_tls {
                q.need("SslPolicy")?;
            }
            listener.0 = lb.listeners[&port].0.clone().into_iter().chain(listener.0).collect();
            (lb.clone(), port)
        };
        let old = lb.listeners.remove(&port);
        let mut answer = json!({});
        if action != "DeleteListener" {
            require(
                action == "ModifyListener" || old.is_none_or(|old| old == listener),
                "DuplicateListener",
                port,
            )?;
            let target = listener.need(TARGET)?;
            require(self.target_groups.contains_key(&target), "TargetGroupNotFound", &target)?;
            require(
                self.user_of(&target).is_none_or(|user| user == lb.arn),
                "TargetGroupAssociationLimit",
                &target,
            )?;
            if listener.need("Protocol")? == "TLS" {
                check_certificate(&listener)?;
                listener.0.retain(|name, value| name != ALPN || value != "None");
                listener.0.entry("SslPolicy".into()).or_insert("ELBSecurityPolicy-2016-08".into());
            } else {
                require(q.get(ALPN).is_none(), "ALPNPolicyNotFound", "only TLS has ALPN")?;
                let of_tls = ["SslPolicy", "Certificates", ALPN];
                listener.0.retain(|name, _| !of_tls.iter().any(|start| name.starts_with(start)));
                lb.certificates.remove(&port);
            }
            check_target(&lb, &listener.text("Protocol"), &self.target_groups[&target])?;
            require(lb.listeners.len() < MAX_LISTENERS, "TooManyListeners", &lb.arn)?;
            self.attach_group(&target, now);
            lb.listeners.insert(port, listener);
            self.add_tags(&listener_arn(&lb, port), q.pairs("Tags.member"));
            answer = json!({"Listeners": [show_listener(&lb, port)]});
        } else {
            lb.certificates.remove(&port);
            lb.listener_attributes.remove(&port);
        }
        let owner = settings(&[("LoadBalancerArn", &lb.arn)]);
        *self.by_arn(&owner)? = lb;
        Ok(answer)
    }
}

fn show_listener(lb: &LoadBalancer, port: u16) -> Value {
    let listener = &lb.listeners[&port];
    json!({"ListenerArn": listener_arn(lb, port), "LoadBalancerArn": lb.arn, "Port": port,
        "Protocol": listener.get("Protocol"), "SslPolicy": listener.get("SslPolicy"),
        "AlpnPolicy": listener.list("AlpnPolicy.member"),
        "Certificates": Vec::from_iter(listener.structs("Certificates.member").into_iter().map(|c| c.0)),
        "DefaultActions": [{"Type": "forward", "TargetGroupArn": listener.get(TARGET)}]})
}
