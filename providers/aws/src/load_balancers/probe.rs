//! The health check that a Service asks for.

use cloud_api::{Annotations, Error, Result, Service, TrafficPolicy, Warning};

use super::annotations::{self as a, number};
use super::external;
use super::spec::Kind;
use crate::config::Config;

pub(super) const TRAFFIC_PORT: &str = "traffic-port";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Probe {
    /// In upper case.
    pub protocol: String,
    /// `None` is the port that gets the traffic.
    pub port: Option<i32>,
    /// Empty unless the protocol is HTTP or HTTPS.
    pub path: String,
    pub interval: i32,
    /// `None` leaves it to AWS.
    pub timeout: Option<i32>,
    pub healthy: i32,
    pub unhealthy: i32,
    /// The HTTP status codes that pass. Empty leaves them to AWS.
    pub codes: String,
}

impl Probe {
    pub fn of(
        service: &Service,
        kind: Kind,
        config: &Config,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let annotations = Annotations::new(&service.annotations);
        let classic = kind == Kind::Classic;
        let local = match service.traffic_policy {
            _ if external::has_ip_targets(service) => None,
            TrafficPolicy::Local { health_check_port } => Some((health_check_port, "/healthz")),
            _ => None,
        };
        let is_external = external::is_selected(service);
        let shared = config
            .shared_probe
            .as_ref()
            .filter(|_| !is_external)
            .map(|(port, path)| (*port, path.as_str()));
        let backend = annotations.text(&a::BACKEND).map(str::to_lowercase);
        let (protocol, port, path) = match local.or(shared) {
            Some((port, path)) => ("HTTP", Some(port.into()), path),
            None if classic && matches!(backend.as_deref(), Some("https" | "ssl")) => {
                ("SSL", None, "/")
            }
            None => ("TCP", None, "/"),
        };
        let (interval, healthy, unhealthy) = match (classic, local) {
            (true, _) => (10, 2, 6),
            (false, Some(_)) => (10, 2, 2),
            (false, None) if is_external => (10, 3, 3),
            (false, None) => (30, 3, 3),
        };
        // Go never read an NLB's timeout annotation, so an existing Service may have an invalid
        // one.
        let timeout = number(annotations, &a::PROBE_TIMEOUT, 2..=120).or_else(|error| {
            warnings
                .extend((!classic).then(|| Warning::new("IgnoredAnnotation", error.to_string())));
            if classic { Err(error) } else { Ok(None) }
        })?;
        let mut probe = Self {
            protocol: protocol.into(),
            port,
            path: path.into(),
            interval: number(annotations, &a::PROBE_INTERVAL, 5..=300)?.unwrap_or(interval),
            timeout: timeout.or(classic.then_some(5)),
            codes: String::new(),
            healthy: number(annotations, &a::HEALTHY, 2..=10)?.unwrap_or(healthy),
            unhealthy: number(annotations, &a::UNHEALTHY, 2..=10)?.unwrap_or(unhealthy),
        };
        if classic || local.is_some() || shared.is_none() {
            probe.apply_target_annotations(service, classic)?;
            // The application does not serve the shared health check's path.
            if let (None, None, Some((port, _))) = (probe.port, local, shared) {
                let why = "the shared probe keeps its own port";
                warnings.extend(super::spec::warn_ignored(annotations, &[a::PROBE_PORT], why));
                probe.port = Some(port.into());
            }
        } else {
            let aims = [a::PROBE_PROTOCOL, a::PROBE_PORT, a::PROBE_PATH];
            warnings.extend(super::spec::warn_ignored(
                annotations,
                &aims,
                "the shared probe is in use",
            ));
        }
        match probe.timeout {
            Some(timeout) if classic && (timeout > 60 || timeout >= probe.interval) => {
                return Err(a::PROBE_TIMEOUT.refuse(&timeout.to_string()));
            }
            Some(timeout) if timeout > probe.interval => {
                let why = "it is longer than the interval";
                warnings.extend(super::spec::warn_ignored(annotations, &[a::PROBE_TIMEOUT], why));
                probe.timeout = None;
            }
            _ => {}
        }
        if is_external {
            probe.complete_external(annotations, if local.is_some() { 6 } else { 10 })?;
        }
        Ok(probe)
    }

    /// Fills in aws-load-balancer-controller's defaults: it leaves no setting to AWS.
    fn complete_external(&mut self, annotations: Annotations, timeout: i32) -> Result<()> {
        let fitting = if timeout > self.interval { self.interval - 1 } else { timeout };
        self.timeout.get_or_insert(fitting);
        if self.protocol.starts_with("HTTP") {
            let is_code = |code: &str| code.parse().is_ok_and(|n: u16| (200..600).contains(&n));
            let codes = |text| Some(text).filter(|text: &&str| text.split([',', '-']).all(is_code));
            self.codes = annotations.parse(&a::PROBE_CODES, codes)?.unwrap_or("200-399").into();
        }
        Ok(())
    }

    /// Applies the annotations for the health check's protocol, port and path.
    fn apply_target_annotations(&mut self, service: &Service, classic: bool) -> Result<()> {
        let annotations = Annotations::new(&service.annotations);
        let known =
            |p: &String| matches!(&**p, "TCP" | "HTTP" | "HTTPS") || (classic && p == "SSL");
        if let Some(protocol) =
            annotations.parse(&a::PROBE_PROTOCOL, |text| Some(text.to_uppercase()).filter(known))?
        {
            self.protocol = protocol;
        }
        let asked = annotations.text(&a::PROBE_PORT);
        let named = service.ports.iter().find(|port| Some(&*port.name) == asked);
        if asked == Some(TRAFFIC_PORT) {
            self.port = None;
        } else if let Some(port) = named.filter(|_| external::is_selected(service)) {
            let to_pods = external::has_ip_targets(service);
            let number = if to_pods { port.target_port } else { port.node_port };
            let name = a::PROBE_PORT.name;
            let why = || format!("{name}: the port {} has no number on the targets", port.name);
            self.port = Some(number.ok_or_else(|| Error::invalid(why()))?.into());
        } else {
            self.port = number(annotations, &a::PROBE_PORT, 1..=65535)?.or(self.port);
        }
        if !self.protocol.starts_with("HTTP") {
            self.path.clear();
        } else if let Some(path) =
            annotations.parse(&a::PROBE_PATH, |text| text.starts_with('/').then_some(text))?
        {
            self.path = path.into();
        }
        Ok(())
    }

    /// The port in a target group's format.
    pub fn port_text(&self) -> String {
        self.port.map_or_else(|| TRAFFIC_PORT.into(), |port| port.to_string())
    }

    /// Adds to `change` the fields in which `new` differs from `self`.
    pub fn compare(&self, new: &Self, change: cloud_api::Change) -> cloud_api::Change {
        let seconds = |timeout: Option<i32>| timeout.map(|s| s.to_string()).unwrap_or_default();
        let codes = if new.codes.is_empty() { &self.codes } else { &new.codes };
        change
            .field("Matcher", &self.codes, codes)
            .field("Protocol", &self.protocol, &new.protocol)
            .field("Port", self.port_text(), new.port_text())
            .field("Path", &self.path, &new.path)
            .field("Interval", self.interval, new.interval)
            .field("Timeout", seconds(self.timeout), seconds(new.timeout.or(self.timeout)))
            .field("HealthyThreshold", self.healthy, new.healthy)
            .field("UnhealthyThreshold", self.unhealthy, new.unhealthy)
    }
}
