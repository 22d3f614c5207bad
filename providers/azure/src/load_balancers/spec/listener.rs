//! Which ports get a rule, and how each is probed.

use cloud_api::{Error, Port, Protocol, Result, Setting, TrafficPolicy};

use super::reader::{Key, Reader};
use crate::config::Config;
use crate::load_balancers::annotations as known;

const MAX_PROBE_WINDOW_SECONDS: u32 = 120;

#[derive(Debug)]
pub(crate) struct Listener {
    pub port: Port,
    pub probe: Option<Probe>,
}

#[derive(Clone, Debug)]
pub(crate) struct Probe {
    pub role: ProbeRole,
    /// `Tcp`, `Http` or `Https`.
    pub protocol: &'static str,
    pub port: u16,
    pub path: Option<String>,
    pub interval: u16,
    pub count: u16,
}

/// The scope of a probe, which decides its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeRole {
    Rule,
    Service,
    Cluster,
}

pub(crate) fn node_port(port: &Port) -> Result<u16> {
    port.node_port.ok_or_else(|| {
        Error::invalid(format!(
            "port {} needs a node port: set spec.allocateLoadBalancerNodePorts to true",
            port.port
        ))
    })
}

pub(super) fn read(
    reader: &Reader,
    config: &Config,
    ha_ports: bool,
    proxy_protocol: bool,
) -> Result<Vec<Listener>> {
    let http = |role, port, path: &str, (interval, count)| {
        Some(Probe { role, protocol: "Http", port, path: Some(path.into()), interval, count })
    };
    let common = match (reader.service.traffic_policy, &config.shared_probe) {
        (TrafficPolicy::Local { .. }, _) if proxy_protocol => None,
        (TrafficPolicy::Local { health_check_port: port }, _) => {
            http(ProbeRole::Service, port, "/healthz", timing(reader, port)?)
        }
        (_, Some((port, path))) => http(ProbeRole::Cluster, *port, path, (5, 2)),
        _ => None,
    };
    let ports = &reader.service.ports;
    if ha_ports {
        let tcp = ports.iter().find(|port| port.protocol == Protocol::Tcp);
        let own = tcp.filter(|_| common.is_none()).map(|port| own_probe(reader, port));
        let probe = own.transpose()?.or(common);
        let listener = ports.first().map(|port| Listener { port: port.clone(), probe });
        return Ok(listener.into_iter().collect());
    }
    let listener = |port: &Port| -> Result<Listener> {
        let overridden = reader.text(Key(known::PORT_PROBE_PORT, port.port)).is_some();
        let wants_own = common.as_ref().is_none_or(|c| overridden && c.role == ProbeRole::Service);
        let probe = if reader.switch(Key(known::PORT_NO_PROBE, port.port)) {
            None
        } else if wants_own && port.protocol == Protocol::Tcp {
            Some(own_probe(reader, port)?)
        } else {
            common.clone()
        };
        Ok(Listener { port: port.clone(), probe })
    };
    let mut listeners = Vec::new();
    for port in ports {
        if !reader.strict_switch(Key(known::PORT_NO_RULE, port.port))? {
            listeners.push(listener(port)?);
        }
    }
    Ok(listeners)
}

fn own_probe(reader: &Reader, port: &Port) -> Result<Probe> {
    let named = reader.text(Key(known::PORT_PROBE_PROTOCOL, port.port));
    let asked = named.or(port.app_protocol.as_deref()).or(reader.text(known::PROBE_PROTOCOL));
    let find =
        |asked: &str| ["Tcp", "Http", "Https"].into_iter().find(|p| p.eq_ignore_ascii_case(asked));
    for key in [Key(known::PORT_PROBE_PROTOCOL, port.port), known::PROBE_PROTOCOL.into()] {
        if let Err(error) = reader.parse(key, find) {
            reader.warn("InvalidAnnotation", format!("{error}; it counts as Tcp"));
        }
    }
    let protocol = asked.and_then(find).unwrap_or("Tcp");
    let path =
        reader.text(Key(known::PORT_PROBE_PATH, port.port)).or(reader.text(known::PROBE_PATH));
    let target = reader.parse(Key(known::PORT_PROBE_PORT, port.port), |text| {
        let number = text.parse::<u16>().ok().filter(|&number| number > 0);
        let meant = |p: &&Port| Some(p.port) == number || p.name.eq_ignore_ascii_case(text);
        reader.service.ports.iter().find(meant).map(node_port).or(number.map(Ok))
    })?;
    let (interval, count) = timing(reader, port.port)?;
    Ok(Probe {
        role: ProbeRole::Rule,
        protocol,
        port: target.unwrap_or_else(|| node_port(port))?,
        path: (protocol != "Tcp").then(|| path.unwrap_or("/").to_owned()),
        interval,
        count,
    })
}

fn timing(reader: &Reader, port: u16) -> Result<(u16, u16)> {
    let read = |own: Setting, general: Setting, least: u16| {
        let key = Some(Key(own, port)).filter(|&key| reader.text(key).is_some());
        let number = |text: &str| text.parse().ok().filter(|&number| number >= least);
        Ok::<_, Error>(reader.parse(key.unwrap_or(general.into()), number)?.unwrap_or(least))
    };
    let interval = read(known::PORT_PROBE_INTERVAL, known::PROBE_INTERVAL, 5)?;
    let count = read(known::PORT_PROBE_COUNT, known::PROBE_COUNT, 2)?;
    if u32::from(interval) * u32::from(count) >= MAX_PROBE_WINDOW_SECONDS {
        return Err(Error::invalid(format!(
            "{} times {} must be under {MAX_PROBE_WINDOW_SECONDS}; for port {port} they are \
             {interval} and {count}",
            known::PROBE_INTERVAL.name,
            known::PROBE_COUNT.name
        )));
    }
    Ok((interval, count))
}
