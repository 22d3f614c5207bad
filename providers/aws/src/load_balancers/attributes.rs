//! The attributes of load balancers and target groups, as flat maps under AWS's own names.

use std::collections::BTreeMap;

use cloud_api::{Annotations, Change, Error, Result, Service, Tags};

use super::annotations::{self as a, flag, number, pairs};
use super::external;
use super::spec::{Kind, Listener};

pub(super) const CROSS_ZONE: &str = "CrossZoneLoadBalancing.Enabled";
pub(super) const LOG: &str = "AccessLog.Enabled";
pub(super) const LOG_BUCKET: &str = "AccessLog.S3BucketName";
pub(super) const LOG_PREFIX: &str = "AccessLog.S3BucketPrefix";
pub(super) const LOG_INTERVAL: &str = "AccessLog.EmitInterval";
pub(super) const DRAINING: &str = "ConnectionDraining.Enabled";
pub(super) const DRAINING_TIMEOUT: &str = "ConnectionDraining.Timeout";
pub(super) const IDLE_TIMEOUT: &str = "ConnectionSettings.IdleTimeout";

pub(super) const CLIENT_IP: &str = "preserve_client_ip.enabled";
pub(super) const PROXY_V2: &str = "proxy_protocol_v2.enabled";

/// Values by name. What is not named is left as it is.
pub(super) type Attributes = Tags;

/// The load balancer's attributes. Without annotations, they are those of a new one.
pub(super) fn of_balancer(annotations: Annotations, kind: Kind) -> Result<Attributes> {
    let [cross_zone, log, bucket, prefix] = match kind {
        Kind::Classic => [CROSS_ZONE, LOG, LOG_BUCKET, LOG_PREFIX],
        Kind::Network => [
            "load_balancing.cross_zone.enabled",
            "access_logs.s3.enabled",
            "access_logs.s3.bucket",
            "access_logs.s3.prefix",
        ],
    };
    let mut attributes = Attributes::new();
    let mut set =
        |name: &str, value: &dyn ToString| attributes.insert(name.into(), value.to_string());
    let logging = flag(annotations, &a::LOG)?;
    set(cross_zone, &flag(annotations, &a::CROSS_ZONE)?);
    set(log, &logging);
    if logging {
        set(bucket, &annotations.text(&a::LOG_BUCKET).ok_or_else(|| a::LOG_BUCKET.refuse(""))?);
        set(prefix, &annotations.text(&a::LOG_PREFIX).unwrap_or_default());
    }
    if kind == Kind::Classic {
        set(DRAINING, &flag(annotations, &a::DRAINING)?);
        set(IDLE_TIMEOUT, &number(annotations, &a::IDLE_TIMEOUT, 1..=4000)?.unwrap_or(60));
        if let Some(seconds) = number(annotations, &a::DRAINING_TIMEOUT, 1..=3600)? {
            set(DRAINING_TIMEOUT, &seconds);
        }
        let usable = |minutes: &i32| !logging || matches!(minutes, 5 | 60);
        let minutes =
            annotations.parse(&a::LOG_INTERVAL, |text| text.parse().ok().filter(usable))?;
        if let Some(minutes) = minutes.filter(|_| logging) {
            set(LOG_INTERVAL, &minutes);
        }
    }
    Ok(attributes)
}

/// The attributes of a new load balancer, so that they need not be read.
pub(super) fn initial(kind: Kind) -> Attributes {
    of_balancer(Annotations::new(&Tags::new()), kind).unwrap_or_default()
}

pub(super) fn proxies_all_ports(annotations: Annotations) -> Result<bool> {
    Ok(annotations.parse(&a::PROXY, |text| (text == "*").then_some(()))?.is_some())
}

/// The attributes of each listener's target group, by the listener's port.
pub(super) fn of_target_groups(
    service: &Service,
    listeners: &[Listener],
) -> Result<BTreeMap<i32, Attributes>> {
    let is_external = external::is_selected(service);
    let mut all = BTreeMap::new();
    for listener in listeners {
        let mut attributes = pairs(Annotations::new(&service.annotations), &a::TARGET_ATTRIBUTES);
        if is_external {
            external::complete_target_attributes(service, listener.port, &mut attributes)?;
        }
        for (key, value) in &attributes {
            let is_flag = [CLIENT_IP, PROXY_V2].contains(&key.as_str());
            let is_valid = if is_flag { value.parse::<bool>().is_ok() } else { is_external };
            if !is_valid {
                return Err(a::TARGET_ATTRIBUTES.refuse(&format!("{key}={value}")));
            }
            if listener.carries("udp") && key == CLIENT_IP && value == "false" {
                let name = a::TARGET_ATTRIBUTES.name;
                return Err(Error::invalid(format!("{name}: {key} cannot be false for UDP ports")));
            }
        }
        all.extend((!attributes.is_empty()).then_some((listener.port, attributes)));
    }
    Ok(all)
}

/// The entries of `wanted` that differ from `actual`. An absent value equals an empty one.
pub(super) fn differing(wanted: &Attributes, actual: &Attributes) -> Attributes {
    let mut differing = wanted.clone();
    differing.retain(|name, value| actual.get(name).map_or("", String::as_str) != value);
    differing
}

/// Adds a field to `change` for each of `new`.
pub(super) fn describe(change: Change, old: &Tags, new: &Tags) -> Change {
    let old = |name| old.get(name).map_or("", String::as_str);
    new.iter().fold(change, |change, (name, value)| change.field(name, old(name), value))
}
