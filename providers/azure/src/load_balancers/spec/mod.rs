//! What a Service asks of Azure, parsed once from its fields and annotations.

mod access;
mod candidates;
mod exposure;
mod listener;
mod private_link;
mod reader;

use std::net::IpAddr;

use cloud_api::{
    Annotations, Error, IpFamily, Protocol, Result, Service, Setting, Tags, TrafficPolicy, Uid,
    Warning,
};

pub(crate) use self::access::{Access, INTERNET};
use self::candidates::Candidate;
pub(crate) use self::listener::{Listener, ProbeRole, node_port};
pub(crate) use self::private_link::PrivateLink;
use self::reader::Reader;
use super::annotations as known;
use super::plan::names;
use crate::config::Config;
use crate::resource::id::{is_name, segment};
use crate::resource::{Name, tags};

#[derive(Debug)]
pub(crate) struct Spec {
    pub internal: bool,
    pub candidates: Vec<Candidate>,
    /// The Service's UID, if it has pools of its own.
    pub local: Option<Uid>,
    pub subnet: Option<String>,
    pub stacks: Vec<Stack>,
    pub public_ip_group: String,
    /// An empty label clears the one that is set.
    pub dns_label: Option<String>,
    pub public_ip_tags: Tags,
    pub ip_tags: Option<Tags>,
    pub additional_ips: Vec<IpAddr>,
    pub idle_minutes: u8,
    pub tcp_reset: bool,
    pub floating_ip: bool,
    pub ha_ports: bool,
    pub listeners: Vec<Listener>,
    pub access: Access,
    pub private_link: Option<PrivateLink>,
}

/// The part of a Service that is for one IP family.
#[derive(Debug)]
pub(crate) struct Stack {
    pub family: IpFamily,
    /// The suffix of its resources' names.
    pub suffix: &'static str,
    pub pool: Name,
    pub address: Option<IpAddr>,
    pub public_ip_name: Option<String>,
    pub prefix_id: Option<String>,
}

impl Spec {
    pub(crate) fn parse(service: &Service, config: &Config) -> (Result<Self>, Vec<Warning>) {
        let reader = Reader::new(service);
        let spec = Self::read(&reader, config)
            .and_then(|spec| exposure::check(&reader, &spec).map(|()| spec));
        (spec, reader.into_warnings())
    }

    fn read(reader: &Reader, config: &Config) -> Result<Self> {
        let service = reader.service;
        // `True` is rejected: reading it either way could move or expose an existing Service.
        let internal = match reader.raw(known::INTERNAL).unwrap_or_default() {
            "true" => true,
            text if matches!(text.trim().to_lowercase().as_str(), "" | "false") => false,
            text => return Err(known::INTERNAL.refuse(text)),
        };
        reader.warn_ignored(&[known::MODE], "on a Standard load balancer");
        if internal {
            let names = [known::PIP_NAME, known::PIP_NAME_IPV6];
            let prefixes = [known::PIP_PREFIX, known::PIP_PREFIX_IPV6];
            let public = [
                names,
                prefixes,
                [known::DNS_LABEL, known::PIP_GROUP],
                [known::PIP_TAGS, known::IP_TAGS],
            ];
            reader.warn_ignored(public.as_flattened(), "on an internal load balancer");
        } else {
            reader.warn_ignored(&[known::SUBNET, known::HA_PORTS], "on a public load balancer");
        }
        let ha_ports = internal && reader.switch(known::HA_PORTS);
        let floating_ip = !reader.switch(known::NO_FLOATING_IP);
        let private_link = PrivateLink::read(reader)?;
        let proxy_protocol = private_link.as_ref().is_some_and(|link| link.proxy_protocol);
        let listeners = listener::read(reader, config, ha_ports, proxy_protocol)?;
        if !internal && listeners.iter().any(|listener| listener.port.protocol == Protocol::Sctp) {
            return Err(Error::invalid("SCTP needs an internal load balancer"));
        }
        if !ha_ports && (!floating_ip || (internal && service.ip_families.contains(&IpFamily::V6)))
        {
            listeners.iter().try_for_each(|listener| node_port(&listener.port).map(drop))?;
        }
        let linkable = (internal || !floating_ip) && service.ip_families.contains(&IpFamily::V4);
        if private_link.is_some() && !linkable {
            return Err(Error::invalid(format!(
                "{} needs IPv4, and an internal load balancer or {}",
                known::LINK.name,
                known::NO_FLOATING_IP.name
            )));
        }
        let minutes = |text: &str| text.parse().ok().filter(|minutes| (4..=100).contains(minutes));
        let group = if internal { None } else { reader.name(known::PIP_GROUP)? };
        let stacks =
            service.ip_families.iter().map(|&family| stack(reader, config, family, internal));
        let stacks: Vec<_> = stacks.collect::<Result<_>>()?;
        Ok(Self {
            internal,
            candidates: candidates::read(reader, config, stacks.iter().any(Stack::pins_address))?,
            local: has_local_pools(service, config).then(|| service.uid.clone()),
            subnet: if internal { reader.name(known::SUBNET)? } else { None },
            stacks,
            public_ip_group: group.unwrap_or_else(|| config.group.clone()),
            dns_label: reader.raw(known::DNS_LABEL).map(|label| label.trim().to_owned()),
            public_ip_tags: pairs(reader, known::PIP_TAGS).unwrap_or_default(),
            ip_tags: pairs(reader, known::IP_TAGS),
            additional_ips: reader.list(known::ADDITIONAL_IPS, |text| text.parse().ok())?,
            idle_minutes: reader.parse(known::IDLE_TIMEOUT, minutes)?.unwrap_or(4),
            tcp_reset: !reader.switch(known::NO_TCP_RESET),
            floating_ip,
            ha_ports,
            listeners,
            access: Access::read(reader, internal)?,
            private_link,
        })
    }

    /// Whether it requests an address or a public IP, which may already be on a load balancer.
    pub(crate) fn pins_address(&self) -> bool {
        self.stacks.iter().any(Stack::pins_address)
    }
}

impl Stack {
    fn pins_address(&self) -> bool {
        self.address.is_some() || self.public_ip_name.is_some()
    }
}

/// With several load balancers, a `Local` Service's Pods may run on Nodes of another load balancer.
/// So it gets its own backend pools, which contain the Nodes of its endpoints.
pub(crate) fn has_local_pools(service: &Service, config: &Config) -> bool {
    config.has_several_balancers() && service.traffic_policy != TrafficPolicy::Cluster
}

fn pool(service: &Service, config: &Config, family: IpFamily) -> Result<Name> {
    if !has_local_pools(service, config) {
        return Ok(names::pool(&config.cluster, family));
    }
    let name = names::local_pool(service, family);
    let problem = if name.len() > names::LONGEST_POOL {
        format!("is longer than {} characters", names::LONGEST_POOL)
    } else if names::is_shared_pool(&config.cluster, &name) {
        "is that of the pool which the cluster's Services share".into()
    } else {
        return Ok(name);
    };
    Err(Error::invalid(format!(
        "externalTrafficPolicy: Local needs the backend pool {name}, and that name {problem}; \
         rename the Service"
    )))
}

/// The resource group that an annotation names, even on a Service that is otherwise invalid.
pub(crate) fn named_group<'a>(service: &'a Service, setting: &Setting) -> Option<&'a str> {
    Annotations::new(&service.annotations).text(setting).filter(|name| is_name(name))
}

fn pairs(reader: &Reader, setting: Setting) -> Option<Tags> {
    let (tags, malformed) = tags::parse(reader.raw(setting)?);
    for entry in malformed {
        reader.warn("InvalidAnnotation", format!("{}; it is left out", setting.refuse(entry)));
    }
    Some(tags)
}

fn stack(reader: &Reader, config: &Config, family: IpFamily, internal: bool) -> Result<Stack> {
    let v6 = family == IpFamily::V6;
    let dual = reader.service.ip_families.len() > 1;
    // An IPv6-only Service may use the annotations without the suffix.
    let pick = |plain, suffixed| {
        if v6 && (dual || reader.text(suffixed).is_some()) { suffixed } else { plain }
    };
    let of_family = |ip: &IpAddr| IpFamily::of(*ip) == family;
    let annotation = if v6 { known::IPV6 } else { known::IPV4 };
    let mut address = reader.parse(annotation, |text| text.parse().ok().filter(of_family))?;
    let field = reader.service.load_balancer_ip.as_deref().map(str::trim).unwrap_or_default();
    if address.is_none() && !field.is_empty() {
        let wrong =
            |_| Error::invalid(format!("spec.loadBalancerIP: {field:?} is not an IP address"));
        address = Some(field.parse().map_err(wrong)?).filter(of_family);
    }
    let suffix = if v6 && dual { "-IPv6" } else { "" };
    let pool = pool(reader.service, config, family)?;
    let mut stack = Stack { family, suffix, pool, address, public_ip_name: None, prefix_id: None };
    if !internal {
        stack.public_ip_name = reader.name(pick(known::PIP_NAME, known::PIP_NAME_IPV6))?;
        stack.prefix_id = reader.parse(pick(known::PIP_PREFIX, known::PIP_PREFIX_IPV6), |id| {
            let named = !segment(id, "publicIPPrefixes").is_empty();
            (named && id.split('/').skip(1).all(is_name)).then(|| id.to_owned())
        })?;
    }
    Ok(stack)
}
