//! Warns of annotations that do not do what they seem to.

use cloud_api::{Annotations, Service, Setting, Warning};

use super::{EVERYONE, Kind};
use crate::load_balancers::annotations::{self as a, ANNOTATIONS, stem};
use crate::load_balancers::external;

/// After this many seconds a network load balancer drops an idle connection.
const NLB_IDLE_TIMEOUT: u32 = 350;

/// A warning for each of `settings` that is set but has no effect, because of `why`.
pub(in crate::load_balancers) fn warn_ignored(
    annotations: Annotations,
    settings: &[Setting],
    why: &str,
) -> Vec<Warning> {
    let is_lost =
        |it: &&Setting| annotations.text(it).is_some_and(|text| !is_satisfied_anyway(it, text));
    settings.iter().filter(is_lost).map(|setting| ignored(setting.name, why)).collect()
}

fn ignored(name: &str, why: &str) -> Warning {
    Warning::new("IgnoredAnnotation", format!("{name} has no effect: {why}"))
}

/// Whether the load balancer behaves as the ignored annotation asks anyway.
fn is_satisfied_anyway(setting: &Setting, value: &str) -> bool {
    let same = [
        (a::LOG_INTERVAL, "5"),
        (a::TARGET_TYPE, "instance"),
        (a::ADDRESS_TYPE, "ipv4"),
        (a::MANAGE_RULES, "true"),
        (a::PATH_MTU, "on"),
    ];
    let is_short = || value.parse().is_ok_and(|seconds: u32| seconds <= NLB_IDLE_TIMEOUT);
    same.contains(&(*setting, value)) || (*setting == a::IDLE_TIMEOUT && is_short())
}

pub(super) fn of(service: &Service, kind: Kind) -> Vec<Warning> {
    let annotations = Annotations::new(&service.annotations);
    let is_for_one_port = |name: &str| {
        [a::PORT_ATTRIBUTES, a::LISTENER_ATTRIBUTES].iter().any(|it| name.starts_with(stem(it)))
    };
    let is_ours = |name: &str| name.starts_with(a::PREFIX) && !is_for_one_port(name);
    let mut warnings = annotations.unknown(ANNOTATIONS, is_ours);
    let idle = if kind == Kind::Classic { a::NETWORK_ONLY } else { a::CLASSIC_ONLY };
    let why = format!("this is a {kind}");
    warnings.extend(warn_ignored(annotations, idle, &why));
    let mut usual =
        vec![(a::BACKEND, &["http", "https", "ssl", "tcp"][..], "traffic is passed on as it is")];
    if external::is_selected(service) {
        warnings.extend(warn_ignored(annotations, &[a::EXTRA_GROUPS], &why));
        if service.load_balancer_ip.is_some() {
            warnings.push(ignored("spec.loadBalancerIP", &format!("see {}", a::EIPS.name)));
        }
    } else {
        if kind == Kind::Network {
            warnings.extend(warn_ignored(annotations, &[a::PROXY], &why));
        }
        let why = format!("{} is not external", a::TYPE.name);
        warnings.extend(warn_ignored(annotations, a::EXTERNAL_ONLY, &why));
        let for_one_port = service.annotations.keys().filter(|name| is_for_one_port(name));
        warnings.extend(for_one_port.map(|name| ignored(name, &why)));
        usual.push((a::TYPE, &["nlb"], "this is a classic load balancer"));
        usual.push((a::INTERNAL, &["true", "false", EVERYONE], "it counts as true"));
    }
    for (setting, usual, effect) in usual {
        if let Some(odd) = annotations.raw(&setting).filter(|v| !v.is_empty() && !usual.contains(v))
        {
            warnings
                .push(Warning::new("OddAnnotation", format!("{}; {effect}", setting.refuse(odd))));
        }
    }
    warnings
}
