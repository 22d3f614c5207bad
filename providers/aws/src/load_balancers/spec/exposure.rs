//! Who may reach a load balancer. Each annotation counts, whichever controller it was written for.

use cloud_api::{Annotations, Error, IpFamily, IpNet, Result, Service, Warning};

use crate::load_balancers::annotations::{self as a, either, optional_flag};
use crate::load_balancers::external;
use crate::load_balancers::groups::Source;

pub(in crate::load_balancers) const EVERYONE: &str = "0.0.0.0/0";
pub(in crate::load_balancers) const EVERYONE_V6: &str = "::/0";

#[derive(Clone, Debug)]
pub(in crate::load_balancers) struct Exposure {
    /// The scheme of a new load balancer.
    pub internal: bool,
    /// The annotation that asks for the scheme. `None` accepts that of an existing load balancer.
    pub scheme_annotation: Option<&'static str>,
    /// Ranges and prefix lists.
    pub sources: Vec<Source>,
    /// Whether the Service sets source ranges or prefix lists.
    pub names_sources: bool,
    /// Whether the sources exclude anyone.
    pub is_restricted: bool,
    /// The message for a restricting annotation whose name is misspelt.
    pub misspelling: Option<String>,
}

impl Exposure {
    pub(super) fn of(
        service: &Service,
        dual_stack: bool,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let annotations = Annotations::new(&service.annotations);
        let (internal, scheme_annotation) = scheme(annotations, external::is_selected(service))?;
        let lists = annotations.list(&a::PREFIX_LISTS);
        let is_id = |id: &str| id.starts_with("pl-") && !id.contains(char::is_whitespace);
        if let Some(bad) = lists.iter().find(|id| !is_id(id)) {
            return Err(a::PREFIX_LISTS.refuse(bad));
        }
        let ranges = service.allowed_sources()?;
        let is_served = |range: &&IpNet| dual_stack || matches!(range, IpNet::V4(_));
        if !ranges.iter().flatten().all(|range| is_served(&range))
            || (!dual_stack && service.ip_families.contains(&IpFamily::V6))
        {
            let why = format!(
                "the load balancer has IPv4 addresses only, so no IPv6 client reaches it; see {}",
                a::ADDRESS_TYPE.name
            );
            warnings.push(Warning::new("IPv6NotServed", why));
        }
        let everyone = [EVERYONE].into_iter().chain(dual_stack.then_some(EVERYONE_V6));
        let everyone: Vec<_> = everyone.map(|range| Source::Range(range.into())).collect();
        let names_sources = ranges.is_some() || !lists.is_empty();
        let ranges = ranges.iter().flatten().filter(is_served);
        let sources: Vec<_> = if names_sources {
            let lists = lists.into_iter().map(|id| Source::PrefixList(id.into()));
            ranges.map(|range| Source::Range(range.to_string())).chain(lists).collect()
        } else {
            everyone.clone()
        };
        let is_restricted = !everyone.iter().all(|range| sources.contains(range));
        let misspelling = misspelling(annotations, internal);
        Ok(Self { internal, scheme_annotation, sources, names_sources, is_restricted, misspelling })
    }

    /// The sources whose packets can reach a target of this family.
    pub fn sources_of(&self, ipv6: bool) -> Vec<Source> {
        let is_other =
            |source: &Source| matches!(source, Source::Range(it) if it.contains(':') != ipv6);
        self.sources.iter().filter(|source| !is_other(source)).cloned().collect()
    }
}

fn misspelling(annotations: Annotations, is_internal: bool) -> Option<String> {
    let schemes = [a::SCHEME, a::INTERNAL].into_iter().filter(|_| !is_internal);
    let all = schemes.chain([a::SUBNETS, a::GROUPS, a::PREFIX_LISTS]);
    let absent = all.filter(|it| annotations.raw(it).is_none()).map(|it| it.name);
    annotations.misspelt_restriction(absent.chain([Service::SOURCE_RANGES]), |_, value| {
        !matches!(value.trim(), "" | "false" | "internet-facing" | EVERYONE)
    })
}

/// If the two annotations disagree, Go obeys `internal` and aws-load-balancer-controller `scheme`.
fn scheme(annotations: Annotations, is_external: bool) -> Result<(bool, Option<&'static str>)> {
    let new = either(annotations, &a::SCHEME, ["internal", "internet-facing"])?;
    let old = if is_external {
        optional_flag(annotations, &a::INTERNAL)?
    } else {
        annotations.raw(&a::INTERNAL).map(|value| !matches!(value, "" | "false"))
    };
    Ok(match (new, old) {
        (Some(false), Some(true)) if is_external => {
            let new = a::SCHEME.name;
            let old = a::INTERNAL.name;
            return Err(Error::invalid(format!("{new} contradicts {old}; remove one of them")));
        }
        (Some(true), _) => (true, Some(a::SCHEME.name)),
        (_, Some(true)) => (true, Some(a::INTERNAL.name)),
        (Some(false), _) => (false, Some(a::SCHEME.name)),
        (None, None) if is_external => (true, None),
        (None, _) => (false, Some(a::INTERNAL.name)),
    })
}
