//! The EC2 API.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::account::{Account, Group, REGION, Rule, VPC, ZONES};
use super::query::{Answer, Problem, Query, refused, require};

const RULES_PER_GROUP: usize = 60;
const ROUTES_PER_TABLE: usize = 50;
const OUTPOST: &str = "arn:aws:outposts:us-east-1:123456789012:outpost/op-1";

/// Matches with EC2's wildcards.
pub(super) fn like(pattern: &[u8], text: &[u8]) -> bool {
    match (pattern, text) {
        ([b'*', rest @ ..], _) => (0..=text.len()).any(|n| like(rest, &text[n..])),
        ([b'?', rest @ ..], [_, tail @ ..]) => like(rest, tail),
        ([b'\\', c, rest @ ..] | [c, rest @ ..], [first, tail @ ..]) => {
            c == first && like(rest, tail)
        }
        _ => pattern.is_empty() && text.is_empty(),
    }
}

fn destination_field(cidr: &str) -> &'static str {
    if cidr.contains(':') { "DestinationIpv6CidrBlock" } else { "DestinationCidrBlock" }
}

impl Account {
    pub(super) fn ec2(&mut self, action: &str, q: &Query, now: Instant) -> Answer {
        match action {
            "DescribeInstances" => return self.describe_instances(q),
            "DescribeSecurityGroups" => return self.describe_groups(q),
            "DescribeRouteTables" => return self.describe_tables(q),
            "DescribeInstanceTopology" => return self.describe_topology(q),
            "DescribeNetworkInterfaces" => return self.describe_interfaces(q),
            "DescribeSubnets" => {
                let all = self.subnets.iter().map(|(id, subnet)| {
                    json!({"subnetId": id, "availabilityZone": subnet.zone, "cidrBlock": subnet.cidr,
                        "ipv6CidrBlockAssociationSet": Vec::from_iter((!subnet.ipv6_cidr.is_empty()).then(||
                            json!({"ipv6CidrBlock": subnet.ipv6_cidr,
                                "ipv6CidrBlockState": {"state": "associated"}}))),
                        "state": "available", "availableIpAddressCount": subnet.free_addresses,
                        "outpostArn": subnet.on_outpost.then_some(OUTPOST)})
                });
                let found = self.select(
                    q,
                    "SubnetId",
                    "InvalidSubnetID.NotFound",
                    all,
                    &[("subnet-id", "/subnetId")],
                )?;
                return q.page("subnetSet", found, self.page_size);
            }
            "DescribeVpcs" => {
                let state = json!({"state": "associated"});
                return Ok(json!({"vpcSet": [{"vpcId": VPC,
                    "cidrBlockAssociationSet": [{"cidrBlock": "10.0.0.0/16", "cidrBlockState": state}],
                    "ipv6CidrBlockAssociationSet":
                        [{"ipv6CidrBlock": "2001:db8::/56", "ipv6CidrBlockState": state}]}]}));
            }
            "DescribeAvailabilityZones" => {
                let zone = |(n, name)| {
                    json!({"zoneName": name, "zoneId": format!("use1-az{n}"), "regionName": REGION,
                        "zoneType": "availability-zone"})
                };
                return Ok(
                    json!({"availabilityZoneInfo": Vec::from_iter((1..).zip(ZONES).map(zone))}),
                );
            }
            "CreateSecurityGroup" => {
                let (name, description) = (q.need("GroupName")?, q.need("GroupDescription")?);
                require(q.need("VpcId")? == VPC, "InvalidVpcID.NotFound", q.text("VpcId"))?;
                require(
                    self.groups.values().all(|g| g.name != name),
                    "InvalidGroup.Duplicate",
                    &name,
                )?;
                let id = format!("sg-{:017x}", self.serial());
                self.add_tags(&id, q.pairs("TagSpecification.1.Tag"));
                self.groups.insert(id.clone(), Group { name, description, ..Group::default() });
                return Ok(json!({"groupId": id}));
            }
            "DeleteSecurityGroup" => {
                let id = q.need("GroupId")?;
                let used = self.balancers().any(|(_, lb)| lb.groups.contains(&id))
                    || self.held.get(&id).is_some_and(|&until| until > now)
                    || self.instances.values().any(|instance| instance.groups.contains(&id))
                    || self
                        .groups
                        .iter()
                        .any(|(other, g)| *other != id && g.rules.keys().any(|r| r.3 == id));
                require(!used, "DependencyViolation", format!("{id} has a dependent object"))?;
                self.groups.remove(&id).ok_or_else(|| refused("InvalidGroup.NotFound", &id))?;
            }
            "AuthorizeSecurityGroupIngress"
            | "RevokeSecurityGroupIngress"
            | "UpdateSecurityGroupRuleDescriptionsIngress" => self.edit_rules(action, q)?,
            "CreateTags" | "DeleteTags" => {
                for id in q.list("ResourceId") {
                    let code = if id.starts_with("i-") {
                        "InvalidInstanceID.NotFound"
                    } else {
                        "InvalidID"
                    };
                    require(
                        self.instances.contains_key(&id) || self.groups.contains_key(&id),
                        code,
                        &id,
                    )?;
                }
                for id in q.list("ResourceId") {
                    match action {
                        "CreateTags" => self.add_tags(&id, q.pairs("Tag")),
                        _ => self
                            .tags
                            .entry(id)
                            .or_default()
                            .retain(|tag| !q.pairs("Tag").contains(tag)),
                    }
                }
            }
            "ModifyInstanceAttribute" | "ModifyNetworkInterfaceAttribute" => {
                let id = self.owner_of_interface(q)?;
                let checks_source = q.need("SourceDestCheck.Value")? == "true";
                self.instances.get_mut(&id).unwrap().checks_source = checks_source;
            }
            "CreateRoute" | "DeleteRoute" => {
                let id = q.need("RouteTableId")?;
                let cidr = q.text("DestinationCidrBlock") + &q.text("DestinationIpv6CidrBlock");
                let fits = cidr.parse::<ipnet::IpNet>().is_ok()
                    && q.get(destination_field(&cidr)).is_some();
                require(fits, "InvalidParameterValue", &cidr)?;
                let to =
                    (action == "CreateRoute").then(|| self.owner_of_interface(q)).transpose()?;
                let table = self
                    .routes
                    .get_mut(&id)
                    .ok_or_else(|| refused("InvalidRouteTableID.NotFound", id))?;
                if let Some(to) = to {
                    let runs = self.instances.get(&to).is_some_and(|i| i.state == "running");
                    require(runs, "IncorrectInstanceState", &to)?;
                    require(!table.contains_key(&cidr), "RouteAlreadyExists", &cidr)?;
                    require(table.len() < ROUTES_PER_TABLE, "RouteLimitExceeded", &cidr)?;
                    table.insert(cidr, to);
                } else {
                    table.remove(&cidr).ok_or_else(|| refused("InvalidRoute.NotFound", cidr))?;
                }
            }
            _ => return Err(Problem::Unknown(format!("ec2 {action}"))),
        }
        Ok(json!({"return": true}))
    }

    /// Applies IDs and filters. `fields` maps filter names to JSON pointers, the ID's first.
    pub(super) fn select(
        &self,
        q: &Query,
        id_parameter: &str,
        missing: &'static str,
        all: impl Iterator<Item = Value>,
        fields: &[(&str, &str)],
    ) -> Answer<Vec<Value>> {
        let field = |item: &Value, at: &str| {
            item.pointer(at).and_then(Value::as_str).unwrap_or_default().to_owned()
        };
        let id = |item: &Value| field(item, fields[0].1);
        let (mut all, ids): (Vec<_>, _) = (all.collect(), q.list(id_parameter));
        require(
            ids.is_empty() || q.get("MaxResults").is_none(),
            "InvalidParameterCombination",
            "MaxResults with IDs",
        )?;
        for wanted in &ids {
            require(all.iter().any(|item| id(item) == *wanted), missing, wanted)?;
        }
        all.retain(|item| ids.is_empty() || ids.contains(&id(item)));
        for filter in q.structs("Filter") {
            let (name, patterns) = (filter.text("Name"), filter.list("Value"));
            require(patterns.len() <= 200, "FilterLimitExceeded", &name)?;
            if name == "ip-permission.group-id" {
                all.retain(|item| {
                    self.groups[&id(item)].rules.keys().any(|r| patterns.contains(&r.3))
                });
                continue;
            }
            let (pointer, tag) = (fields.iter().find(|f| f.0 == name), name.strip_prefix("tag:"));
            if pointer.is_none() && tag.is_none() && name != "vpc-id" {
                return Err(Problem::Unknown(format!("the ec2 filter {name}")));
            }
            all.retain(|item| {
                let value = match (pointer, tag) {
                    (Some((_, at)), _) => Some(field(item, at)),
                    (_, Some(key)) => {
                        self.tags_of(&id(item)).into_iter().find(|t| t.0 == key).map(|t| t.1)
                    }
                    _ => Some(VPC.into()),
                };
                value.is_some_and(|value| {
                    patterns.iter().any(|p| like(p.as_bytes(), value.as_bytes()))
                })
            });
        }
        for item in &mut all {
            let tags = self.tags_of(&id(item)).into_iter();
            item["tagSet"] = tags.map(|(key, value)| json!({"key": key, "value": value})).collect();
            item["vpcId"] = VPC.into();
        }
        Ok(all)
    }

    fn describe_groups(&self, q: &Query) -> Answer {
        let all = self.groups.iter().map(|(id, group)| {
            let mut merged = BTreeMap::<_, [Vec<_>; 4]>::new();
            for ((protocol, from, to, source), note) in &group.rules {
                let (list, mut entry) = match &source[..3] {
                    "sg-" => (0, json!({"groupId": source, "userId": "123456789012"})),
                    "pl-" => (1, json!({"prefixListId": source})),
                    _ if source.contains(':') => (2, json!({"cidrIpv6": source})),
                    _ => (3, json!({"cidrIp": source})),
                };
                entry["description"] = json!(note);
                merged.entry((protocol, from, to)).or_default()[list].push(entry);
            }
            let permissions = merged.into_iter().map(|((protocol, from, to), sources)| {
                let [groups, lists, ipv6, ipv4] = sources;
                let port = |port| (protocol != "-1").then_some(port);
                json!({"ipProtocol": protocol, "fromPort": port(from), "toPort": port(to),
                    "groups": groups, "prefixListIds": lists, "ipv6Ranges": ipv6, "ipRanges": ipv4})
            });
            json!({"groupId": id, "ownerId": "123456789012", "groupName": group.name, "groupDescription": group.description,
                "ipPermissions": Vec::from_iter(permissions)})
        });
        let fields = [("group-id", "/groupId"), ("group-name", "/groupName")];
        let found = self.select(q, "GroupId", "InvalidGroup.NotFound", all, &fields)?;
        q.page("securityGroupInfo", found, self.page_size)
    }

    fn describe_tables(&self, q: &Query) -> Answer {
        let all = self.routes.iter().map(|(id, table)| {
            let route = |(cidr, to): (&String, &String)| {
                let state = self.instances[to].state;
                let field = destination_field(cidr).replacen('D', "d", 1);
                json!({field: cidr, "instanceId": (state != "terminated").then_some(to),
                    "state": if state == "running" { "active" } else { "blackhole" }})
            };
            let mut routes =
                vec![json!({"destinationCidrBlock": "10.0.0.0/16", "gatewayId": "local"})];
            routes.extend(table.iter().map(route));
            let mut links = vec![json!({"main": true})];
            if id == "rtb-public" {
                routes.push(json!({"destinationCidrBlock": "0.0.0.0/0", "gatewayId": "igw-0001"}));
                let public = self.subnets.iter().filter(|(_, subnet)| subnet.public);
                links = public.map(|(id, _)| json!({"subnetId": id, "main": false})).collect();
            }
            json!({"routeTableId": id, "routeSet": routes, "associationSet": links})
        });
        let fields = [("route-table-id", "/routeTableId")];
        let found = self.select(q, "RouteTableId", "InvalidRouteTableID.NotFound", all, &fields)?;
        q.page("routeTableSet", found, self.page_size.min(100))
    }

    fn rule_source(&self, source: &Query) -> Answer<String> {
        let from =
            ["GroupId", "PrefixListId", "CidrIpv6", "CidrIp"].map(|it| source.text(it)).concat();
        let (code, is_valid) = if source.get("GroupId").is_some() {
            ("InvalidGroup.NotFound", self.groups.contains_key(&from))
        } else if source.get("PrefixListId").is_some() {
            ("InvalidPrefixListID.NotFound", from.starts_with("pl-"))
        } else {
            let is_of_family =
                |it: ipnet::IpNet| it.addr().is_ipv6() == source.get("CidrIpv6").is_some();
            ("InvalidParameterValue", from.parse().is_ok_and(is_of_family))
        };
        require(is_valid, code, &from).map(|()| from)
    }

    /// Edits a security group's rules atomically: all of them or none.
    fn edit_rules(&mut self, action: &str, q: &Query) -> Answer<()> {
        let id = q.need("GroupId")?;
        let mut group =
            self.groups.get(&id).ok_or_else(|| refused("InvalidGroup.NotFound", &id))?.clone();
        q.need("IpPermissions.1.IpProtocol")?;
        for permission in q.structs("IpPermissions") {
            let protocol = permission.need("IpProtocol")?;
            let port =
                |name| if protocol == "-1" { Ok(-1) } else { permission.number(name, -1..=65535) };
            let lists = ["IpRanges", "Ipv6Ranges", "Groups", "PrefixListIds"];
            for source in lists.map(|list| permission.structs(list)).concat() {
                let from = self.rule_source(&source)?;
                let rule: Rule = (protocol.clone(), port("FromPort")?, port("ToPort")?, from);
                let about = format!("{rule:?}");
                let exists = group.rules.remove(&rule).is_some();
                if action.starts_with("Authorize") {
                    require(!exists, "InvalidPermission.Duplicate", about)?;
                } else {
                    require(exists, "InvalidPermission.NotFound", about)?;
                }
                if !action.starts_with("Revoke") {
                    group.rules.insert(rule, source.get("Description").map(Into::into));
                }
            }
        }
        require(
            group.rules.len() <= RULES_PER_GROUP || self.quotas_raised,
            "RulesPerSecurityGroupLimitExceeded",
            &id,
        )?;
        self.groups.insert(id, group);
        Ok(())
    }
}
