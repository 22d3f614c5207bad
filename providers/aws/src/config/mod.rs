//! The cloud config, checked and typed.

mod gcfg;
mod keys;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use cloud_api::{ConfigFile, Error, IpFamily, Result, Setting, Setup};
use regex::Regex;

use self::gcfg::Entry;
pub(crate) use self::keys::{KEYS, settings};
use crate::cluster_tag::ClusterTag;

const MAX_BYTES: usize = 1 << 20;

static DEFAULT_TOPOLOGY_TYPES: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(keys::TOPOLOGY_TYPES).ok());

/// The settings of [`KEYS`]. A blank value counts as none.
#[derive(Clone, Debug, Default)]
pub(crate) struct Config {
    pub region: Option<String>,
    pub vpc: Option<String>,
    pub subnet: Option<String>,
    pub cluster: Option<ClusterTag>,
    pub route_table: Option<String>,
    pub role: Option<Role>,
    pub leave_node_groups: bool,
    pub classic_group: Option<String>,
    /// The port and path of the health check that all `Cluster` Services share.
    pub shared_probe: Option<(u16, String)>,
    pub managed_nlb_groups: bool,
    pub serves_external: bool,
    families: Vec<IpFamily>,
    topology_types: Option<Regex>,
    overrides: Vec<Override>,
}

/// A role to assume.
#[derive(Clone, Debug)]
pub(crate) struct Role {
    pub arn: String,
    pub account: String,
    pub source_arn: Option<String>,
}

/// A custom endpoint for one API.
#[derive(Clone, Debug)]
pub(crate) struct Override {
    service: String,
    region: String,
    pub url: String,
    pub signing_region: String,
    pub signing_name: Option<String>,
}

/// The region that a zone's name starts with: `us-west-2` for `us-west-2-lax-1a`.
pub(crate) fn region_of(zone: &str) -> Option<&str> {
    let (words, rest) = zone.split_at(zone.find(|c: char| c.is_ascii_digit())?);
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphabetic());
    let digits = rest.chars().take_while(char::is_ascii_digit).count();
    zone.get(..words.len() + digits)
        .filter(|_| words.strip_suffix('-').is_some_and(|words| words.split('-').all(is_word)))
}

impl Config {
    /// The config of `setup`, or an empty one.
    pub fn of(setup: &Setup) -> Result<Self> {
        Ok(setup.config.as_ref().map(Self::parse).transpose()?.unwrap_or_default())
    }

    /// Sends EC2's calls to `url`, if there is one and the config has no override of its own.
    pub fn with_ec2_endpoint(mut self, url: Option<&str>, region: &str) -> Self {
        self.overrides.extend(url.map(|url| Override {
            service: "ec2".into(),
            region: region.into(),
            url: url.into(),
            signing_region: region.into(),
            signing_name: None,
        }));
        self
    }

    pub fn parse(file: &ConfigFile) -> Result<Self> {
        let origin = file.origin.as_str();
        if file.text.len() > MAX_BYTES {
            return Err(Error::invalid(format!("{origin}: a cloud config may have 1 MiB at most")));
        }
        let entries = gcfg::parse(&file.text)
            .map_err(|(line, why)| Error::invalid(format!("{origin}: line {line}: {why}")))?;
        let mut global = Section { origin, entries: Vec::new() };
        let mut overrides = BTreeMap::new();
        for entry in &entries {
            if !entry.key.is_empty() && !KEYS.iter().any(|key| is(entry, key)) {
                let Entry { line, section, key, .. } = entry;
                tracing::warn!("{origin}: line {line}: {section}.{key} is unknown and ignored");
            } else if entry.section.eq_ignore_ascii_case("ServiceOverride") {
                let new = || Section { origin, entries: Vec::new() };
                overrides.entry(&entry.subsection).or_insert_with(new).entries.push(entry);
            } else if entry.subsection.is_none() {
                global.entries.push(entry);
            }
        }
        let mut config = global.global()?;
        for section in overrides.values() {
            let new = section.service_override()?;
            let Override { service, region, .. } = &new;
            if config.overrides.iter().any(|o| (&o.service, &o.region) == (service, region)) {
                let why = format!("ServiceOverride: {service} in {region} is overridden twice");
                return Err(section.at_start(Error::invalid(why)));
            }
            config.overrides.push(new);
        }
        Ok(config)
    }

    /// The families of Node addresses, in order.
    pub fn families(&self) -> &[IpFamily] {
        if self.families.is_empty() { &[IpFamily::V4] } else { &self.families }
    }

    /// Whether Nodes of this type must have their topology labels.
    pub fn needs_topology(&self, instance_type: &str) -> bool {
        let pattern = self.topology_types.as_ref().or(DEFAULT_TOPOLOGY_TYPES.as_ref());
        pattern.is_some_and(|pattern| pattern.is_match(instance_type))
    }

    /// The override under the first of `names` that has one, in `region` or else in any.
    pub fn endpoint(&self, names: &[&str], region: Option<&str>) -> Option<&Override> {
        let here = |o: &&Override| region.is_none_or(|region| o.region == region);
        names
            .iter()
            .find_map(|name| self.overrides.iter().filter(here).find(|o| o.service == *name))
    }
}

fn is(entry: &Entry, setting: &Setting) -> bool {
    setting.name.split_once('.').is_some_and(|(section, key)| {
        entry.section.eq_ignore_ascii_case(section) && entry.key.eq_ignore_ascii_case(key)
    })
}

/// The entries of all sections that have one name.
struct Section<'a> {
    origin: &'a str,
    entries: Vec<&'a Entry>,
}

impl<'a> Section<'a> {
    fn global(&self) -> Result<Config> {
        let zone = self.parse(&keys::ZONE, |zone| region_of(zone).map(str::to_owned))?;
        let id = self.text(&keys::CLUSTER_ID)?;
        let legacy = self.text(&keys::CLUSTER_TAG)?;
        let cluster = ClusterTag::from_ids(id.as_deref(), legacy.as_deref()).map_err(|error| {
            self.at_start(error.context("KubernetesClusterID and KubernetesClusterTag"))
        })?;
        let in_header = |arn: &str| arn.chars().all(|c| c.is_ascii_graphic()).then(|| arn.into());
        let source_arn = self.parse(&keys::SOURCE_ARN, in_header)?;
        let role = self.parse(&keys::ROLE, |arn| {
            let account = in_header(arn.strip_prefix("arn:")?.split(':').nth(3)?)?;
            Some(Role { arn: arn.into(), account, source_arn: source_arn.clone() })
        })?;
        let port = self.parse(&keys::PROBE_PORT, |text| match text.strip_prefix("0x") {
            Some(hex) => u16::from_str_radix(hex, 16).ok(),
            None => text.parse().ok(),
        })?;
        let path = self.text(&keys::PROBE_PATH)?.unwrap_or(keys::PROBE_PATH.default.into());
        let mode = self.text(&keys::PROBE_MODE)?.filter(|mode| mode != keys::PROBE_MODE.default);
        if let Some(mode) = mode.as_ref().filter(|mode| *mode != "Shared") {
            tracing::warn!("{}: {}; it is ignored", self.origin, keys::PROBE_MODE.refuse(mode));
        }
        let managed = self.parse(&keys::NLB_GROUPS, |mode| (mode == "Managed").then_some(()))?;
        Ok(Config {
            region: zone.or(self.text(&keys::REGION)?),
            vpc: self.text(&keys::VPC)?,
            subnet: self.text(&keys::SUBNET)?,
            cluster,
            route_table: self.text(&keys::ROUTE_TABLE)?,
            role,
            leave_node_groups: self.boolean(&keys::NO_NODE_RULES)?,
            classic_group: self.text(&keys::ELB_GROUP)?,
            shared_probe: (mode.as_deref() == Some("Shared"))
                .then(|| (port.filter(|&port| port != 0).unwrap_or(10256), path)),
            managed_nlb_groups: managed.is_some(),
            serves_external: self.boolean(&keys::EXTERNAL)?,
            families: self.families(),
            topology_types: self.parse(&keys::TOPOLOGY, |text| Regex::new(text).ok())?,
            overrides: Vec::new(),
        })
    }

    fn service_override(&self) -> Result<Override> {
        let need = |setting: &Setting, value: Option<String>| {
            value.ok_or_else(|| {
                self.at_start(Error::invalid(format!("{} is missing", setting.name)))
            })
        };
        let text = |setting| need(setting, self.text(setting)?);
        let is_web = |url: url::Url| matches!(url.scheme(), "http" | "https");
        let url =
            self.parse(&keys::URL, |url| url.parse().is_ok_and(is_web).then(|| url.into()))?;
        self.text(&keys::SIGNING_METHOD)?;
        Ok(Override {
            service: text(&keys::SERVICE)?,
            region: text(&keys::OVERRIDE_REGION)?,
            url: need(&keys::URL, url)?,
            signing_region: text(&keys::SIGNING_REGION)?,
            signing_name: self.text(&keys::SIGNING_NAME)?,
        })
    }

    fn all(&self, setting: &Setting) -> impl Iterator<Item = &'a Entry> {
        self.entries.iter().copied().filter(move |entry| is(entry, setting))
    }

    fn at(&self, line: usize, error: Error) -> Error {
        error.context(format!("{}: line {line}", self.origin))
    }

    fn at_start(&self, error: Error) -> Error {
        self.at(self.entries.first().map_or(1, |entry| entry.line), error)
    }

    fn parse<T>(&self, setting: &Setting, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let Some(entry) = self.all(setting).last() else { return Ok(None) };
        match entry.value.as_deref().map(str::trim) {
            None => Err(Error::invalid(format!("{} needs \"=\" and a value", setting.name))),
            Some("") => Ok(None),
            Some(text) => parse(text).map(Some).ok_or_else(|| setting.refuse(text)),
        }
        .map_err(|error| self.at(entry.line, error))
    }

    fn text(&self, setting: &Setting) -> Result<Option<String>> {
        self.parse(setting, |text| Some(text.to_owned()))
    }

    fn boolean(&self, setting: &Setting) -> Result<bool> {
        if self.all(setting).last().is_some_and(|entry| entry.value.is_none()) {
            return Ok(true);
        }
        let value = self.parse(setting, |text| match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        });
        value.map(Option::unwrap_or_default)
    }

    fn families(&self) -> Vec<IpFamily> {
        let mut families = Vec::new();
        for entry in self.all(&keys::FAMILIES) {
            match entry.value.as_deref() {
                None => families.clear(),
                Some("ipv4") => families.push(IpFamily::V4),
                Some("ipv6") => families.push(IpFamily::V6),
                Some(other) => {
                    let error = self.at(entry.line, keys::FAMILIES.refuse(other));
                    tracing::warn!("{error}; it is ignored");
                }
            }
        }
        families
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config> {
        Config::parse(&ConfigFile::new("cloud.conf", text))
    }

    #[test]
    fn a_config_as_people_save_it_equals_a_clean_one() {
        let clean = "[Global]\nZone=us-east-1a\nVPC=vpc-1\nDisableSecurityGroupIngress=true\n";
        let messy = "\u{feff}; ours\r\n[global]\r\n  zone = \"us-east-1a\" # main\r\nvpc=old\r\n\
                     Colour=red\r\n[Other]\r\nVPC=no\r\n[GLOBAL]\r\nVpc = vpc-1\r\n\
                     disablesecuritygroupingress";
        assert_eq!(format!("{:?}", parse(messy)), format!("{:?}", parse(clean)));
    }

    #[test]
    fn a_bad_value_names_the_file_the_line_and_the_key() {
        for (key, value) in [
            ("Zone", "nowhere"),
            ("DisableSecurityGroupIngress", "maybe"),
            ("RoleARN", "admin"),
            ("NLBSecurityGroupMode", "managed"),
            ("SupportedTopologyInstanceTypePattern", "("),
            ("ClusterServiceSharedLoadBalancerHealthProbePort", "70000"),
        ] {
            let error = parse(&format!("[Global]\n{key} = {value}")).unwrap_err().to_string();
            assert!(error.starts_with(&format!("cloud.conf: line 2: Global.{key}: ")), "{error}");
        }
    }

    #[test]
    fn an_override_must_be_whole_and_unique() {
        let body = "Service=EC2\nRegion=r\nURL=http://127.0.0.1\n";
        let error = parse(&format!("[ServiceOverride \"1\"]\n{body}")).unwrap_err();
        assert!(error.to_string().ends_with("SigningRegion is missing"), "{error}");
        let section = |n| format!("[ServiceOverride \"{n}\"]\n{body}SigningRegion=r\n");
        assert!(parse(&(section(1) + &section(2))).unwrap_err().to_string().contains("twice"));
        let config = parse(&section(1)).unwrap();
        assert!(config.endpoint(&["EC2"], Some("r")).is_some());
        assert!(config.endpoint(&["EC2"], Some("elsewhere")).is_none());
    }

    #[test]
    fn a_zone_gives_its_region() {
        assert_eq!(region_of("us-gov-west-1a"), Some("us-gov-west-1"));
        assert_eq!(region_of("us-west-2-lax-1a"), Some("us-west-2"));
        assert_eq!(region_of("use1-az1"), None);
    }
}
